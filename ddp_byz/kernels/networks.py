"""Sorting networks: Batcher's merge exchange (Knuth, TAOCP 3, algorithm 5.2.2 M)."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np


def _merge_exchange(n: int) -> Iterator[tuple[int, int]]:
    top = 1 << (n - 1).bit_length() >> 1
    p = top
    while p:
        q, phase, gap = top, 0, p
        while gap:
            yield from ((i, i + gap) for i in range(n - gap) if i & p == phase)
            q, phase, gap = q >> 1, p, q - p
        p >>= 1


@lru_cache(maxsize=64)
def network(n: int, window: range | None = None) -> np.ndarray:
    """The pairs to compare and swap, to sort n values or only to group them by rank.

    The groups lie below `window`, in it and above it, each in any order.
    """
    pairs = list(_merge_exchange(n))
    if window is not None:
        # Seen from the end, a swap within one group changes nothing,
        # unless a later swap that does matter reads one of its two wires.
        group: list[int | None] = [(i >= window.start) + (i >= window.stop) for i in range(n)]
        needed = []
        for i, j in reversed(pairs):
            if group[i] is None or group[i] != group[j]:
                group[i] = group[j] = None
                needed.append((i, j))
        pairs = needed[::-1]
    return np.array(pairs, dtype=np.int32).reshape(-1, 2)
