"""Finding the geometric median's weights from the rows' inner products alone.

Weiszfeld's step moves a point z to the mean of the rows, weighted by 1 / |x_i - z|. It crawls when
the minimum is on or near a row, and that row can only be the medoid. So the medoid is taken as the
origin, and each step minimises its distance exactly, and only the others' by Weiszfeld's bound.
"""

import math

import numpy as np

from ddp_byz.rules.base import TINY

MOST_ITERATIONS = 10_000
TOLERANCE = 1e-9  # on the weights, relative to each


def median_weights(products: np.ndarray, nu: float) -> np.ndarray | None:
    """Each row's weight in the geometric median, or None if that is the medoid itself.

    `products` are the inner products about the medoid. Distances count as at least `nu`.
    """
    squares = np.maximum(products.diagonal(), 0.0)
    is_other = np.sign(squares)  # 0 for the medoid and its copies
    copies = len(squares) - int(np.count_nonzero(is_other))

    # The medoid is the minimum if the others, each pulling with strength 1, cannot move its copies.
    pulls = is_other / np.sqrt(squares + TINY)
    holds = not nu and pulls.dot(products).dot(pulls) < (1 - TOLERANCE) * copies**2
    if holds or copies == len(squares):
        return None

    typical = np.sort(squares)[len(squares) // 2]
    least_square = max(nu**2, 1e-24 * typical, TINY)
    # The point is z = step * sum(pulls[i] * x_i). It starts at the mean of the nearer rows.
    pulls = 1.0 * (squares <= typical)
    total = float(np.count_nonzero(pulls))
    step, along = 1 / total, products.dot(pulls)
    force = math.sqrt(max(pulls.dot(along), TINY))
    for _ in range(MOST_ITERATIONS):
        to_point = squares - 2 * step * along + (step * force) ** 2  # |x_i - z|^2
        earlier_pulls, pulls = pulls, is_other / np.sqrt(np.maximum(to_point, least_square))
        earlier_total, total = total, float(pulls.dot(is_other))
        along = products.dot(pulls)
        force = math.sqrt(max(pulls.dot(along), TINY))  # the length of sum(pulls[i] * x_i)
        # Weiszfeld's own step is 1 / total. The copies hold it back, and less so within nu.
        step = max((1 - copies / force) / total, nu / (nu * total + copies))
        if abs(total - earlier_total) <= TOLERANCE * total and not np.count_nonzero(
            np.abs(pulls - earlier_pulls) > TOLERANCE * pulls
        ):
            break
    weights = step * pulls
    weights[is_other == 0] = (1 - weights.sum()) / copies
    return weights
