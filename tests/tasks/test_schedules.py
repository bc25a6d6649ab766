import pytest

from ddp_byz.tasks import make_schedule


def inverse(step, power: float = 1.0):
    return (step + 1) ** -power


@pytest.mark.parametrize(
    ("spec", "factors"),
    [
        ("constant", [1, 1, 1]),
        ("constant:warmup=4", [0.25, 0.5, 0.75, 1, 1]),
        ("cosine", [1, 0.75, 0.25]),
        ("cosine:warmup=2,final=0.2", [0.5, 1, 1, 0.8, 0.4]),
        ("cosine:warmup=10", [0.1, 0.2]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("linear:warmup=2,final=0.5", [0.5, 1, 1, 0.75]),
        ("step:every=2,factor=0.5", [1, 1, 0.5, 0.5, 0.25]),
        (f"{__name__}.inverse:power=2", [1, 1 / 4, 1 / 9]),
    ],
)
def test_factors(spec, factors):
    schedule = make_schedule(spec, len(factors))
    assert [schedule(step) for step in range(len(factors))] == pytest.approx(factors)
