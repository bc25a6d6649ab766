"""Medians in space.

Pillutla, Kakade and Harchaoui 2022 (smoothed Weiszfeld); "A Seesaw Model Attack Algorithm for
Distributed Learning" (the cosine variant, which it names and we define).
"""

import math
from dataclasses import dataclass

import numpy as np

from ddp_byz.errors import check_range
from ddp_byz.rules.base import TINY, Rule, lowest
from ddp_byz.updates import Updates

MOST_ITERATIONS = 10_000
TOLERANCE = 1e-9  # on the weights, relative to each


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
    """Weiszfeld's iteration to convergence, on the rows' weights alone.

    It crawls when the minimum is on or near a row, which can only be the medoid. So each step
    bounds the other distances by squares, as Weiszfeld does, but keeps the medoid's exact.
    """
    start, products = _about_medoid(updates)
    squares = np.maximum(products.diagonal(), 0.0)
    apart = np.sign(squares)
    copies = len(apart) - int(np.count_nonzero(apart))
    pulls = apart / np.sqrt(squares + TINY)
    holds = not nu and pulls.dot(products).dot(pulls) < (1 - TOLERANCE) * copies**2
    if holds or copies == len(apart):
        return updates[start]
    radius = np.sort(squares)[len(squares) // 2]
    floor = np.full_like(squares, max(nu**2, 1e-24 * radius, TINY))
    # The point is the medoid plus `step * pulls` on the rows' offsets from it.
    pulls = 1.0 * (squares <= radius)
    _, along, _ = terms = np.array([squares, products.dot(pulls), apart])
    total = float(np.count_nonzero(pulls))
    step, force = 1 / total, math.sqrt(max(pulls.dot(along), TINY))
    for _ in range(MOST_ITERATIONS):
        gaps = np.dot((1.0, -2 * step, (step * force) ** 2), terms)  # squared, to the point
        before, pulls = pulls, apart / np.sqrt(np.maximum(gaps, floor))
        total_before, total = total, float(pulls.dot(apart))
        products.dot(pulls, out=along)  # which is a row of `terms`
        force = math.sqrt(max(pulls.dot(along), TINY))
        step = max((1 - copies / force) / total, nu / (nu * total + copies))
        moves = abs(total - total_before) > TOLERANCE * total  # mostly settles it, and is quick
        if not (moves or np.count_nonzero(np.abs(pulls - before) > TOLERANCE * pulls)):
            break
    weights = step * pulls
    weights[apart == 0] = (1 - weights.sum()) / copies
    return weights @ updates


class Medoid(Rule):
    """The row with the least sum of distances to the others."""

    uses_f = False

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates[medoid(updates)]


@dataclass(kw_only=True)
class GeometricMedian(Rule):
    """The point of least summed distance; with `iterations`, that many steps from zero."""

    iterations: int | None = None
    nu: float = 0.0  # distances count as at least this
    uses_f = False

    def __post_init__(self) -> None:
        check_range("geometric_median:iterations", self.iterations, at_least=1)
        check_range("geometric_median:nu", self.nu, at_least=0)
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
