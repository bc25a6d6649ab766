"""Who shares a cohort with whom in a round."""

import re
from typing import NamedTuple, Self

import numpy as np

from ddp_byz.errors import InputError


class CohortSizes(NamedTuple):
    """The fewest and the most clients in a cohort."""

    low: int
    high: int

    @classmethod
    def parse(cls, text: str, clients: int) -> Self:
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(text))
        if not match:
            raise InputError(f"--cohort-size must be a number or a range like 2-6, not {text!r}.")
        low, high = int(match[1]), int(match[2] or match[1])
        if not 1 <= low <= high <= clients:
            raise InputError(
                f"--cohort-size {text} must lie between 1 and --workers {clients}, smaller first."
            )
        return cls(low, high)


def draw_cohorts(
    clients: int, sizes: CohortSizes, fraction: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Shuffle every client into a cohort, and select a share of the cohorts (at least one).

    Clients too few to make a last cohort join the smallest ones. These can then exceed
    `sizes.high`, but no cohort falls below `sizes.low`, which is what hides a client's update.
    """
    counts: list[int] = []
    left = clients
    while left >= sizes.low:
        counts.append(min(left, int(rng.integers(sizes.low, sizes.high, endpoint=True))))
        left -= counts[-1]
    for _ in range(left):
        counts[np.argmin(counts)] += 1
    cohorts = np.split(rng.permutation(clients), np.cumsum(counts[:-1], dtype=int))
    selected = rng.permutation(len(cohorts))[: max(1, round(fraction * len(cohorts)))]
    return [np.sort(cohorts[index]) for index in selected]
