import pytest
import torch

from ddp_byz.errors import InputError
from ddp_byz.tasks import make_optimizer

ADAM = {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2, "amsgrad": True}
ADAM_OPTIONS = "beta1=0.5,beta2=0.6,eps=0.1,weight_decay=0.2,amsgrad=true"


def descend(make):
    weights = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    optimizer = make([weights])
    for _ in range(4):
        weights.grad = weights.detach() ** 3 / 10
        optimizer.step()
    return weights


@pytest.mark.parametrize(
    ("spec", "name", "options"),
    [
        ("sgd", "SGD", {}),
        (
            "SGD:momentum=0.9,nesterov=true,weight-decay=1e-1",
            "SGD",
            {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        ),
        ("adam", "Adam", {}),
        (f"adam:{ADAM_OPTIONS}", "Adam", ADAM),
        ("adamw", "AdamW", {}),
        (f"adamw:{ADAM_OPTIONS}", "AdamW", ADAM),
        (
            "torch.optim.RMSprop:alpha=0.5,centered=true",
            "RMSprop",
            {"alpha": 0.5, "centered": True},
        ),
        ("torch.optim.NAdam:betas=(0.5,0.6),eps=0.1", "NAdam", {"betas": (0.5, 0.6), "eps": 0.1}),
    ],
)
def test_steps_equal_torchs_plain_optimiser(spec, name, options):
    ours = descend(lambda weights: make_optimizer(spec, weights, 0.3))
    plain = descend(lambda weights: getattr(torch.optim, name)(weights, lr=0.3, **options))
    torch.testing.assert_close(ours, plain)


def test_torchs_own_refusal_names_the_spec():
    with pytest.raises(InputError, match=r"RMSprop:alpha=-1\. Invalid alpha"):
        make_optimizer("torch.optim.RMSprop:alpha=-1", [torch.zeros(1)], 0.1)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(InputError, match="needs a closure"):
        make_optimizer("torch.optim.LBFGS", [torch.zeros(1, requires_grad=True)], 0.1)
