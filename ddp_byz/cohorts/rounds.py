"""What the server receives in a round, and what its detector makes of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ddp_byz.rules.context import Context


class Round(NamedTuple):
    """All that the server sees. An update is the global model minus a local one, flattened."""

    step: int
    means: Tensor  # (cohorts, d): each cohort's mean update, valid until the next round
    cohorts: list[np.ndarray]  # each cohort's clients
    weights: Tensor  # (d,): the global model before the round
    lr: float
    # The schedule's factor on the rate at which the clients trained. 1 if they send gradients.
    local_lr_factor: float = 1.0
    step_size: float = 1.0  # the model moves by about this times a mean: `lr` if they are gradients

    @classmethod
    def of(cls, means: Tensor, context: Context) -> "Round":
        assert context.model is not None
        scales = (context.lr_factor, 1.0) if context.local_training else (1.0, context.lr)
        return cls(context.step, means, list(context.cohorts), context.model, context.lr, *scales)


# Attack-free runs from the same initial weights, each index with its own split and shuffles.
CleanRun = Callable[[int], Iterator[Round]]
ODD_RUN = -1  # the index of a short one, in which one honest client has unusual data


class Findings(NamedTuple):
    """A detector's view of a round. Each array has one entry for each cohort."""

    losses: np.ndarray  # infinite where the mean or its loss is not finite
    flagged: np.ndarray  # Algorithm 2: the gate is open and the loss is above the round's mean
    excess: np.ndarray  # above 1 if the loss is above the ceiling, or the mean is too long
    alignment: np.ndarray  # near 1 if honest, -1 if reversed, NaN where it cannot be trusted
    misaligned: np.ndarray  # whether it is far lower than a clean cohort's
    gate: dict[str, float]
    # These two are None where the server holds no samples of its own.
    harmful: np.ndarray | None = None  # whether the round does better on them without it
    mild: np.ndarray | None = None  # over a limit, but only as a client with unusual data can be

    @property
    def unfit(self) -> np.ndarray:
        """Whether it is over a limit, misaligned or harmful."""
        unfit = (self.excess > 1) | self.misaligned
        return unfit if self.harmful is None else unfit | self.harmful
