"""Rules that drop f rows by a score, and average the rest.

Xia, Tao, Hao and Li 2019 (FABA); Gupta, Liu and Vaidya 2021 (CGE); Farhadkhani et al. 2023
(MoNNA); Boussetta et al. 2021 (AKSEL).
"""

from dataclasses import dataclass

import numpy as np

from ddp_byz.common.ranges import Natural
from ddp_byz.errors import BoundError
from ddp_byz.rules.base import Rule, lowest
from ddp_byz.updates import Updates


class FABA(Rule):
    """f times, drop the row farthest from the mean of those left; average the rest."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        distances, left = updates.squared_distances(), np.ones(len(updates))
        for _ in range(f):
            # The row farthest from the mean has the greatest sum of squared distances.
            left[np.where(left, distances @ left, -1).argmax()] = 0
        return updates.mean(left)


class CGE(Rule):
    """The mean of the n - f rows of least norm."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates[lowest(updates.norms(), len(updates) - f)].mean()


@dataclass(kw_only=True)
class MoNNA(Rule):
    """The mean of the n - f rows nearest a trusted one, itself included."""

    trusted: Natural = 0

    def check(self, n: int, f: int) -> None:
        if self.trusted >= n:
            raise BoundError(f"monna:trusted must be below n = {n}, not {self.trusted}.")

    def aggregate(self, updates: Updates, f: int) -> Updates:
        workers = np.arange(len(updates)) if updates.workers is None else updates.workers
        trusted = updates[(workers >= self.trusted).argmax()]  # the next, if it was dropped
        return updates[lowest(updates.distances_to(trusted), len(updates) - f)].mean()


class Aksel(Rule):
    """The mean of the n - f rows nearest the coordinate median."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates[lowest(updates.distances_to(updates.median()), len(updates) - f)].mean()
