"""Optimisers. The built-in ones are torch's, with their fused kernels."""

from functools import partial
from typing import Any

from torch import Tensor, optim

from ddp_byz.common import specs
from ddp_byz.common.ranges import Fraction, NonNegative, Positive
from ddp_byz.errors import InputError


def sgd(
    params: list[Tensor],
    lr: float,
    momentum: Fraction = 0.0,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
) -> optim.Optimizer:
    """Stochastic gradient descent."""
    return optim.SGD(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)


def adam(
    params: list[Tensor],
    lr: float,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
) -> optim.Optimizer:
    """Adam (Kingma and Ba 2015)."""
    return optim.Adam(params, lr, (beta1, beta2), eps, weight_decay, amsgrad, fused=True)


def adamw(
    params: list[Tensor],
    lr: float,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: bool = False,
) -> optim.Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""
    return optim.AdamW(params, lr, (beta1, beta2), eps, weight_decay, amsgrad, fused=True)


OPTIMIZERS: dict[str, Any] = {"sgd": sgd, "adam": adam, "adamw": adamw}


def find_optimizer(spec: str) -> partial[Any]:
    build = specs.resolve(spec, OPTIMIZERS, "optimizer", given=["params", "parameters", "lr"])
    if build.func is sgd and build.keywords.get("nesterov") and not build.keywords.get("momentum"):
        raise InputError("sgd:nesterov needs momentum. Write sgd:momentum=0.9,nesterov=true.")
    step = getattr(build.func, "step", None)
    if step and any(p.default is p.empty for p in specs.parameters(step, ["self"]).values()):
        raise InputError(f"The optimizer {spec} needs a closure, but a step has one gradient only.")
    return build


def make_optimizer(spec: str, parameters: list[Tensor], lr: float) -> optim.Optimizer:
    build = find_optimizer(spec)
    try:
        return build(parameters, lr=lr)
    except (TypeError, ValueError) as error:  # how torch's optimisers refuse their options
        raise InputError(f"Cannot make the optimizer {spec}. {error}") from error
