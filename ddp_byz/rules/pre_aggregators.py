"""Steps before a rule. Each is a small matrix of weights, so none copies the rows.

Allouah et al. 2023 (NNM); Karimireddy, He and Jaggi 2022 (bucketing); Allouah et al. 2025 (ARC).
"""

from dataclasses import dataclass

import numpy as np

from ddp_byz.errors import check_range
from ddp_byz.rules.base import PreAggregator, clipping, lowest
from ddp_byz.updates import Updates


class NNM(PreAggregator):
    """Each row becomes the mean of its n - f nearest, itself included."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, distances = len(updates), updates.squared_distances()
        mix = np.zeros((n, n))
        mix[np.arange(n)[:, None], lowest(distances, n - f)] = 1 / (n - f)
        return (mix @ updates).sent_by(updates.workers)


@dataclass(kw_only=True)
class Bucketing(PreAggregator):
    """Shuffle the rows, and average groups of `size`."""

    size: int = 2
    uses_f = False

    def __post_init__(self) -> None:
        check_range("bucketing:size", self.size, at_least=1)

    def fewest_rows(self, f: int) -> int:
        return 1

    def rows_after(self, n: int) -> int:
        return -(-n // self.size)

    def aggregate(self, updates: Updates, f: int) -> Updates:
        buckets = self.generator().permutation(len(updates)) // self.size
        members = buckets == np.arange(self.rows_after(len(updates)))[:, None]
        return members / members.sum(axis=1, keepdims=True) @ updates


@dataclass(kw_only=True)
class Clip(PreAggregator):
    """Shrink each row to a norm of at most `radius`."""

    radius: float = 1.0
    uses_f = False
    depends_on_scale = True

    def __post_init__(self) -> None:
        check_range("clip:radius", self.radius, above=0)

    def fewest_rows(self, f: int) -> int:
        return 1

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates * clipping(updates.norms(), self.radius)


class ARC(PreAggregator):
    """Shrink the k largest rows to the next one's norm, with k = floor(2 (f / n) (n - f))."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, norms = len(updates), updates.norms()
        return updates * clipping(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n])
