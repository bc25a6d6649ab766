"""Which rank hosts which workers."""

import numpy as np

from ddp_byz.errors import InputError


class Placement:
    """Each rank hosts a run of one or more workers, in order."""

    def __init__(self, counts: list[int]) -> None:
        self.counts, self.workers = counts, sum(counts)
        self.starts = np.cumsum([0, *counts])
        self.hosts = np.repeat(np.arange(len(counts)), counts)

    def of(self, rank: int) -> np.ndarray:
        return np.arange(self.starts[rank], self.starts[rank + 1])


def place(workers: int, attackers: int, attackers_compute: bool, ranks: int) -> Placement:
    """Balance the workers that compute; keep attackers together, and off rank 0."""
    if ranks > workers:
        raise InputError(
            f"There are {ranks} ranks for {workers} workers, and each rank needs one. "
            "Start fewer ranks or raise --workers."
        )
    honest = workers - attackers
    if ranks == 1:
        return Placement([workers])
    if attackers_compute:
        first = min(workers // ranks, honest)
        return Placement([first, *_even(workers - first, ranks - 1)[::-1]])
    if ranks > honest:
        return Placement([1] * honest + _even(attackers, ranks - honest))
    counts = _even(honest, ranks)
    counts[-1] += attackers
    return Placement(counts)


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def as_slice(places: np.ndarray) -> slice | np.ndarray:
    """Consecutive places as a slice, which gives a view where an array would give a copy."""
    if len(places) and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return places
