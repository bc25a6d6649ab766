"""Steps before a rule. Each is a small matrix of weights, so none copies the rows.

Allouah et al. 2023 (NNM); Karimireddy, He and Jaggi 2022 (bucketing); Allouah et al. 2025 (ARC).
"""

from dataclasses import dataclass

import numpy as np

from ddp_byz.common.ranges import Count, Positive
from ddp_byz.rules.base import PreAggregator, clipping, lowest, median_length, sample_counts
from ddp_byz.updates import Updates


class NNM(PreAggregator):
    """Each row becomes the mean of its n - f nearest, itself included."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, distances = len(updates), updates.squared_distances()
        mix = np.zeros((n, n))
        mix[np.arange(n)[:, None], lowest(distances, n - f)] = 1 / (n - f)
        return (mix @ updates).stands_for(updates)


@dataclass(kw_only=True)
class Bucketing(PreAggregator):
    """Shuffle the rows, and average groups of `size`."""

    size: Count = 2
    uses_f = False

    def fewest_rows(self, f: int) -> int:
        return 1

    def rows_after(self, n: int) -> int:
        return -(-n // self.size)

    def aggregate(self, updates: Updates, f: int) -> Updates:
        buckets = self.generator("Bucketing").permutation(len(updates)) // self.size
        holds = buckets == np.arange(self.rows_after(len(updates)))[:, None]
        if (counts := sample_counts(updates, self.context)) is None:
            return holds / holds.sum(axis=1, keepdims=True) @ updates
        members = updates.members or []
        joined = [np.concatenate([members[i] for i in np.flatnonzero(its)]) for its in holds]
        return (holds * counts / (holds @ counts)[:, None] @ updates).sent_by(joined)


@dataclass(kw_only=True)
class Clip(PreAggregator):
    """Shrink each row to a norm of at most `radius`; unset, the median norm."""

    radius: Positive | None = None
    uses_f = False
    depends_on_scale = True

    def fewest_rows(self, f: int) -> int:
        return 1

    def aggregate(self, updates: Updates, f: int) -> Updates:
        norms = updates.norms()
        return updates * clipping(norms, self.radius or median_length(norms))


class ARC(PreAggregator):
    """Shrink the k largest rows to the next one's norm, with k = floor(2 (f / n) (n - f))."""

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, norms = len(updates), updates.norms()
        return updates * clipping(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n])
