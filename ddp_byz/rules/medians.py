"""Medians in space.

Pillutla, Kakade and Harchaoui 2022 (smoothed Weiszfeld); "A Seesaw Model Attack Algorithm for
Distributed Learning" (the cosine variant, which it names and we define).
"""

from dataclasses import dataclass

import numpy as np

from ddp_byz.common.ranges import Count, NonNegative
from ddp_byz.rules.base import TINY, Rule, lowest
from ddp_byz.rules.weiszfeld import median_weights
from ddp_byz.updates import Updates


def medoid(updates: Updates) -> int:
    """The row with the least sum of distances."""
    return _about_medoid(updates)[0]


def _about_medoid(updates: Updates) -> tuple[int, np.ndarray]:
    """The medoid, and the inner products about it.

    Each sum is taken less that of a central row, since one enormous term would hide the rest.
    """
    distances = updates.distances()
    radii = np.sort(distances)[:, len(distances) // 2]
    centre = int(radii.argmin())
    products = updates.inner_products(about=centre)
    squares_less_centres = products.diagonal()[:, None] - 2.0 * products
    sums = (squares_less_centres / (distances + distances[centre] + TINY)).sum(axis=1)
    best = int((sums <= sums.min() + 1e-12 * radii[centre]).argmax())
    return best, products if best == centre else updates.inner_products(about=best)


def geometric_median(updates: Updates, nu: float = 0.0) -> Updates:
    """The point z of least sum(|x_i - z|), with distances counted as at least `nu`."""
    start, products = _about_medoid(updates)
    weights = median_weights(products, nu)
    return updates[start] if weights is None else weights @ updates


class Medoid(Rule):
    """The row with the least sum of distances to the others."""

    uses_f = False

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates[medoid(updates)]


@dataclass(kw_only=True)
class GeometricMedian(Rule):
    """The point of least summed distance; with `iterations`, that many steps from zero.

    Weiszfeld's step is z = sum(b_i x_i) / sum(b_i), with b_i = 1 / max(nu, |x_i - z|).
    """

    iterations: Count | None = None
    nu: NonNegative = 0.0  # distances count as at least this
    uses_f = False

    def __post_init__(self) -> None:
        self.depends_on_scale = self.nu > 0

    def aggregate(self, updates: Updates, f: int) -> Updates:
        if self.iterations is None:
            return geometric_median(updates, self.nu)
        point = updates.zeros()
        for _ in range(self.iterations):
            point = updates.mean(1 / np.maximum(updates.distances_to(point), self.nu or 1e-150))
        return point


class CosineMedian(Rule):
    """The geometric median of the n - f rows most aligned with the geometric median."""

    drops_giants = True

    def aggregate(self, updates: Updates, f: int) -> Updates:
        alignment = updates.cosines(geometric_median(updates))
        return geometric_median(updates[lowest(-alignment, len(updates) - f)])
