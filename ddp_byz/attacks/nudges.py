"""Attackers who add a push to their own honest update, and so have honest noise."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch

from ddp_byz.attacks.base import Attack
from ddp_byz.common.ranges import NonNegative, Positive, Range
from ddp_byz.updates import Updates

Push = Literal["alie", "ipm", "sign"]
SIZES = 2.0**-7, 2.0**5  # between which `patient` searches
TRIALS = 7


def push_of(kind: Push, honest: Updates) -> Updates:
    """Against the honest deviation, the honest mean, or its signs at the deviation's RMS."""
    mean, std = honest.mean_and_std()
    if kind == "sign":
        return -std.norms()[0] / honest.d**0.5 * mean.map_columns(torch.sign)
    return -std if kind == "alie" else -mean


@dataclass(kw_only=True)
class Nudge(Attack):
    """Its own update, plus `size` times a push that all attackers share."""

    push: Push = "alie"
    size: NonNegative = 0.5
    reads_own = True

    def forge(self, honest: Updates, f: int) -> Updates:
        return self.own + self.size * push_of(self.push, honest)


@dataclass(kw_only=True)
class Patient(Attack):
    """`nudge`, with the largest size that costs no attacker any weight in the run's rule.

    Where there is a detector, it is instead the largest that gets no attacker's cohort dropped.
    Against a rule that remembers, it pays to use only a `share` of that size, and to `stretch` the
    whole row, which gives it more pull and leaves every cosine as it is.
    """

    push: Push = "alie"
    share: Annotated[float, Range(above=0, at_most=1)] = 1.0
    stretch: Positive = 1.0
    reads_own = searches_rule = searches_detector = True

    def forge(self, honest: Updates, f: int) -> Updates:
        push = push_of(self.push, honest)
        return self.stretch * (self.own + self.share * self._largest_free(honest, push) * push)

    def _largest_free(self, honest: Updates, push: Updates) -> float:
        """By bisection. Attackers with no weight to lose lie low, until they have some again."""
        rule = self.rule
        assert rule is not None

        def weights(size: float) -> np.ndarray:
            forged = self.stretch * (self.own + size * push)
            if self.detector:
                return self.detector.trial(forged).passes
            found = rule.trial(honest.stack(forged)).weights_on(self.own)
            return np.ones(len(self.own)) if found is None else found[0]  # a median has none

        if not (unpushed := weights(0)).any():
            return 0.0
        free, (low, high) = 0.0, SIZES
        for _ in range(TRIALS):
            size = (low * high) ** 0.5
            if (weights(size) >= 0.99 * unpushed).all():
                free = low = size
            else:
                high = size
        return free
