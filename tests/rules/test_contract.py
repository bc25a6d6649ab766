"""Every chain equals its definition, on every back end, however the rows are given."""

import io

import numpy as np
import pytest
import torch

from ddp_byz import aggregate, make_rule
from tests import definitions
from tests.rules.contract import (
    CHAINS,
    assert_close,
    case,
    expected,
    known,
    run,
    sample,
    tolerated,
)

every_chain = pytest.mark.parametrize("spec", CHAINS)


@every_chain
@pytest.mark.parametrize(("n", "d", "most"), [(11, 1031, 2), (16, 67, 3), (131, 203, 25)])
def test_equals_its_definition(spec, n, d, most, device):
    x, f, right = case(spec, n, d, most)
    assert_close(run(spec, x, f, device), right, 1e-6)


@every_chain
def test_keeps_float64_precision(spec, device):
    x, f, right = case(spec, 11, 1031, 2)
    iterated = spec.endswith(("geometric_median", "cosine_median"))
    assert_close(run(spec, x, f, device, torch.float64), right, 1e-7 if iterated else 1e-12)


@every_chain
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(spec, dtype, device):
    x, f = torch.tensor(sample(11, 67)).to(dtype).double().numpy(), tolerated(spec, 11, 2)
    assert_close(run(spec, x, f, device, dtype), expected(spec, x, f), torch.finfo(dtype).eps / 2)


FORMS = {
    "transposed": lambda x: x.T.contiguous().T,
    "every other row": lambda x: x.repeat_interleave(2, dim=0)[::2],
    "unaligned columns": lambda x: torch.cat([x[:, :1], x], dim=1)[:, 1:],
    "list": lambda x: [row.clone() for row in x],
    "list of strided rows": lambda x: list(x.T.contiguous().T),
    "requires_grad": lambda x: x.clone().requires_grad_(),
}


@every_chain
def test_any_layout_gives_the_same_and_is_left_unchanged(spec, device):
    x, f, right = case(spec, 11, 1031, 2)
    x = torch.tensor(x, dtype=torch.float32, device=device)
    for name, form in FORMS.items():
        rows = form(x)
        result = aggregate(rows, spec, f, **known(spec, x[0]))
        assert_close(result.cpu().numpy(), right, 1e-6)
        result.zero_()
        assert torch.equal(torch.stack(list(rows)), x), name


@every_chain
def test_state_survives_a_checkpoint(spec, device):
    f = tolerated(spec, 11, 2)
    steps = [torch.tensor(sample(11, 67, seed), device=device).float() for seed in range(4)]
    first, second, file = make_rule(spec, f, seed=3), make_rule(spec, f, seed=3), io.BytesIO()
    for x in steps[:2]:
        first(x, **known(spec, x[0])).zero_()  # the caller may do as it likes with a result
    state = first.state_dict()
    results = [first(x, **known(spec, x[0])) for x in steps[2:]]
    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    for _ in range(2):  # and running must not write to what was loaded
        second.load_state_dict(loaded)
        for x, result in zip(steps[2:], results, strict=True):
            assert torch.equal(second(x, **known(spec, x[0])), result)


@pytest.mark.parametrize("n", [11, 16])
def test_centered_clipping_starts_from_its_last_result(n, device):
    rule, centre = make_rule("centered_clipping:tau=2"), 0.0
    for seed in range(4):
        x = sample(n, 67, seed)
        centre = definitions.centered_clipping(x, tau=2, start=centre)
        result = rule(torch.tensor(x, device=device).float())
        assert_close(result.cpu().numpy(), centre, 1e-6)
        result.zero_()


@pytest.mark.parametrize("n", [11, 16])
def test_foolsgold_compares_summed_histories(n, device):
    rule, history = make_rule("foolsgold"), 0.0
    for seed in range(4):
        x = sample(n, 1031, seed)
        result = rule(torch.tensor(x, device=device).float())
        assert_close(result.cpu().numpy(), definitions.foolsgold(x, history=history), 1e-5)
        history = history + x


def test_foolsgold_keeps_the_history_of_a_worker_that_it_drops(device):
    rule, history = make_rule("foolsgold"), np.zeros((11, 67))
    for seed, dropped in enumerate([[10], [], [3], [10], []]):
        x, kept = sample(11, 67, seed), np.delete(np.arange(11), dropped)
        x[dropped] = np.nan
        right = definitions.foolsgold(x[kept], history=history[kept])
        assert_close(rule(torch.tensor(x, device=device)).cpu().numpy(), right, 1e-12)
        history[kept] += x[kept]


@pytest.mark.parametrize("spec", ["bucketing+krum", "dnc:coordinates=40", "signguard"])
def test_random_rules_draw_anew_at_each_step(spec, device):
    rule, x = make_rule(spec, 3), sample(19, 203)
    results = [rule(torch.tensor(x, device=device).float()).cpu().numpy() for _ in range(6)]
    for step, result in enumerate(results):
        assert_close(result, expected(spec, x, 3, step), 1e-6)
    assert len(np.unique(results, axis=0)) > 1
