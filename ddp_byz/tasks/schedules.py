"""Learning-rate schedules: a factor on --lr for each step, with no state to checkpoint."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from ddp_byz.common import specs
from ddp_byz.common.ranges import Count, Fraction, Natural, Range


def constant(step: int, steps: int, warmup: Natural = 0) -> float:
    """No decay. Every schedule first rises in a line for `warmup` steps."""
    return min(1.0, (step + 1) / max(warmup, 1))


def cosine(step: int, steps: int, warmup: Natural = 0, final: Fraction = 0.0) -> float:
    """Half a cosine wave, down to `final` times the rate."""
    left = (1 + math.cos(math.pi * _progress(step, steps, warmup))) / 2
    return constant(step, steps, warmup) * (final + (1 - final) * left)


def linear(step: int, steps: int, warmup: Natural = 0, final: Fraction = 0.0) -> float:
    """A line, down to `final` times the rate."""
    left = 1 - _progress(step, steps, warmup)
    return constant(step, steps, warmup) * (final + (1 - final) * left)


def stairs(
    step: int,
    steps: int,
    warmup: Natural = 0,
    every: Count = 250,
    factor: Annotated[float, Range(above=0, at_most=1)] = 0.1,
) -> float:
    """Multiply the rate by `factor` after each `every` steps of the run."""
    return constant(step, steps, warmup) * factor ** (step // every)


def _progress(step: int, steps: int, warmup: int) -> float:
    return min(1.0, max(step - warmup, 0) / max(steps - warmup, 1))


SCHEDULES: dict[str, Any] = {
    "constant": constant,
    "cosine": cosine,
    "linear": linear,
    "step": stairs,
}


def find_schedule(spec: str) -> partial[Any]:
    return specs.resolve(spec, SCHEDULES, "schedule", given=["step", "steps"])


def make_schedule(spec: str, steps: int) -> Callable[[int], float]:
    """The factor on the learning rate at each step of a run, counted from 0."""
    return specs.bind_accepted(find_schedule(spec), steps=steps)
