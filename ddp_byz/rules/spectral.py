"""Rules that look along the direction of greatest variance.

Allouah, Guerraoui and Stephan 2025 (CAF); Shejwalkar and Houmansadr 2021 (DnC).
"""

from dataclasses import dataclass

import numpy as np

from ddp_byz.common.ranges import Count
from ddp_byz.rules.base import Rule, lowest, scatter
from ddp_byz.updates import Updates


def top_variance(products: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """From `scatter`: the weighted covariance's top eigenvalue, and a multiple of each centred
    row's squared projection on its eigenvector. n x n has the same eigenvalues as d x d."""
    from scipy.linalg.lapack import dsyevr

    n, roots = len(weights), np.sqrt(weights)
    (value, *_), vector, *_ = dsyevr(roots[:, None] * products * roots, range="I", il=n, iu=n)
    return value, (products @ (roots * vector[:, 0]) / (value if value > 0 else 1)) ** 2


class CAF(Rule):
    """Down-weight rows along the top eigenvector; return the mean of least variance."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, distances = len(updates), updates.squared_distances()
        weights = np.ones(n)
        best, least = weights.copy(), np.inf
        while weights.sum() > n - 2 * f:
            left = weights.nonzero()[0]
            shares = weights[left] / weights.sum()
            variance, offsets = top_variance(
                scatter(distances[left[:, None], left], shares), shares
            )
            if variance < least:
                best, least = weights.copy(), variance
            if not offsets.any():
                break
            weights[left] *= 1 - offsets / offsets.max()
        return updates.mean(best)


@dataclass(kw_only=True)
class DnC(Rule):
    """The mean of the n - f rows least spread along the direction of greatest variance.

    The paper finds that direction on some random `coordinates`. Unset, all are used.
    """

    coordinates: Count | None = None
    drops_giants = True

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, sample = len(updates), updates
        if self.coordinates and updates.d > self.coordinates:
            drawn = self.generator("DnC").choice(updates.d, self.coordinates, replace=False)
            sample = updates.columns(np.sort(drawn))
        _, offsets = top_variance(scatter(sample.squared_distances()), np.full(n, 1 / n))
        return updates[lowest(offsets, n - f)].mean()
