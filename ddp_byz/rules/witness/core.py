"""The core: a majority of workers who agree with one another equally, as honest ones do.

Trying every subset would take exponential time. So a few likely ones are improved in turn, by the
concentration steps of Rousseeuw and Van Driessen 1999 (FAST-MCD).
"""

from typing import NamedTuple

import numpy as np

from ddp_byz.rules.witness.agreement import typical

MOST_STARTS = 24  # even if half of the workers attack, some start from an honest one
IMPROVEMENTS = 2


class Core(NamedTuple):
    members: np.ndarray  # a mask
    mean: np.ndarray  # in each table, over its pairs
    spread: np.ndarray  # their standard deviation


def find_core(
    tables: np.ndarray, noise: np.ndarray, size: int, barred: np.ndarray, lot: np.random.Generator
) -> Core:
    """The `size` workers whose pairs vary least, over all tables at once.

    Varying less than a table's `noise` gains nothing. The `barred` join only if too few are left.
    """
    n, pairs, squares = tables.shape[1], size * (size - 1), tables**2

    if size == 2:  # one pair cannot vary, so take the one that agrees most
        sums = np.where(np.eye(n), -np.inf, tables.sum(axis=0))
        i, j = np.unravel_index(sums.argmax(), sums.shape)
        return Core(np.isin(range(n), [i, j]), tables[:, i, j], np.zeros_like(noise))

    def best(costs: np.ndarray) -> np.ndarray:
        return (np.where(barred, np.inf, costs).argsort(kind="stable").argsort() < size).astype(
            np.float32
        )

    # A subset starts as one worker, and those with whom its agreement is nearest the usual.
    starts = np.arange(n) if n <= MOST_STARTS else lot.choice(n, MOST_STARTS, replace=False)
    scales = typical(squares.transpose(1, 2, 0)) + noise**2
    subsets = best(np.log1p(squares[:, starts] / scales[:, None, None]).sum(axis=0))
    for improvement in range(IMPROVEMENTS + 1):
        # By table, subset and worker: the sums over the worker's pairs with the subset.
        sums, sums_of_squares = subsets @ tables, subsets @ squares
        mean = (sums * subsets).sum(axis=2, keepdims=True) / pairs
        variance = (sums_of_squares * subsets).sum(axis=2, keepdims=True) / pairs - mean**2
        looseness = np.maximum(variance, 0) + noise[:, None, None] ** 2
        if improvement < IMPROVEMENTS:
            misfit = (sums_of_squares - 2 * mean * sums) / (size - subsets) + mean**2
            subsets = best((misfit / looseness).sum(axis=0))
    chosen = np.log(looseness).sum(axis=0).argmin()
    spread = np.sqrt(np.maximum(variance[:, chosen, 0], 0))
    return Core(subsets[chosen] > 0, mean[:, chosen, 0], spread)
