"""Rules that try every subset of n - f rows.

El Mhamdi, Guerraoui and Rouault 2018 (MDA); Allouah, Guerraoui, Gupta, Pinot and Stephan 2023
(SMEA).
"""

import itertools
import math
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ddp_byz.errors import BoundError
from ddp_byz.rules.base import Rule, scatter
from ddp_byz.updates import Updates


@lru_cache(maxsize=2)
def _subsets(n: int, f: int) -> np.ndarray:
    """Which rows each subset of n - f keeps, with those that keep the first rows first."""
    dropped = np.array(list(itertools.combinations(range(n), f))[::-1], dtype=int)
    keeps = np.ones((len(dropped), n), dtype=bool)
    np.put_along_axis(keeps, dropped, False, axis=1)
    return keeps


class SubsetRule(Rule):
    most_subsets: ClassVar[int]

    def check(self, n: int, f: int) -> None:
        # Past 32 rows, each subset's own n x n work would make the same count take hours.
        limit = self.most_subsets * 32**2 // max(n, 32) ** 2
        if math.comb(n, f) > limit:
            raise BoundError(
                f"{type(self).__name__.lower()} with n = {n} and f = {f} must try more subsets "
                f"than its limit of {limit:,}. Use caf, which scales."
            )


class MDA(SubsetRule):
    """The mean of the n - f rows of least diameter."""

    most_subsets = 1_000_000

    def aggregate(self, updates: Updates, f: int) -> Updates:
        distances = np.triu(updates.squared_distances()).ravel()
        best = left = _subsets(len(updates), f)
        diameter = np.inf
        # Strike out the subsets that hold the widest pair, until that would leave none.
        for pair in np.argsort(-distances):
            if distances[pair] < diameter:
                best, diameter = left, distances[pair]
            i, j = divmod(pair, len(updates))
            left = left[~(left[:, i] & left[:, j])]
            if not len(left):
                break
        return updates[best[0]].mean()


class SMEA(SubsetRule):
    """The mean of the n - f rows whose covariance has the least top eigenvalue."""

    most_subsets = 200_000

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, distances = len(updates), updates.squared_distances()
        subsets, batch = _subsets(n, f), max(1, (1 << 20) // n**2)
        tops = []
        for start in range(0, len(subsets), batch):
            rows = subsets[start : start + batch].nonzero()[1].reshape(-1, n - f)
            tops.append(
                np.linalg.eigvalsh(scatter(distances[rows[:, :, None], rows[:, None]]))[:, -1]
            )
        return updates[subsets[np.concatenate(tops).argmin()]].mean()
