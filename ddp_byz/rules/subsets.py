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
from ddp_byz.rules.base import TINY, Rule, scatter
from ddp_byz.updates import Updates

BATCH_VALUES = 1 << 18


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
        subsets = _subsets(n, f)
        floors, tops = _floors(distances, subsets, f + 1), np.full(len(subsets), np.inf)
        # Try the likeliest subsets first, and none that cannot beat or equal the best so far.
        waiting, batch = floors.argsort(), 1
        while len(waiting):
            tried, waiting = waiting[:batch], waiting[batch:]
            rows = subsets[tried].nonzero()[1].reshape(-1, n - f)
            products = scatter(distances[rows[:, :, None], rows[:, None]])
            tops[tried] = np.linalg.eigvalsh(products)[:, -1]
            waiting = waiting[floors[waiting] <= (1 + 1e-9) * tops.min()]
            batch = min(8 * batch, max(1, BATCH_VALUES // n**2))
        ties = tops <= tops.min() + 1e-12 * abs(tops.min())  # rounding must not decide among them
        return updates[subsets[ties.argmax()]].mean()


def _floors(distances: np.ndarray, subsets: np.ndarray, count: int) -> np.ndarray:
    """A lower bound on each subset's top eigenvalue, from the top eigenvectors of all the rows.

    For weights u that sum to zero on a subset, the Rayleigh quotient is -u'Du / 2u'u.
    """
    vectors = np.linalg.eigh(scatter(distances))[1].T[-count:, None]
    floors = []
    for part in np.array_split(subsets, -(-count * subsets.size // BATCH_VALUES)):
        keeps = part.astype(float)
        u, shares = vectors * keeps, keeps / np.count_nonzero(subsets[0])
        for _ in range(2):  # the first may leave nothing but its rounding
            u -= np.einsum("vsi->vs", u)[..., None] * shares
        lengths = np.einsum("vsi,vsi->vs", u, u)
        floors.append((np.einsum("vsi,vsi->vs", u @ distances, u) / (-2 * lengths - TINY)).max(0))
    return np.concatenate(floors)
