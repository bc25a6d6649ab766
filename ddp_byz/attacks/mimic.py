"""Karimireddy, He and Jaggi 2022, "Byzantine-Robust Learning on Heterogeneous Datasets via
Bucketing"."""

from dataclasses import dataclass

import numpy as np

from ddp_byz.attacks.base import Attack
from ddp_byz.common.ranges import Count, Natural
from ddp_byz.errors import BoundError
from ddp_byz.rules.base import scatter
from ddp_byz.rules.spectral import top_variance
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class Mimic(Attack):
    """A copy of the honest worker farthest along the warm-up's direction of greatest variance."""

    target: Natural | None = None
    warmup: Count = 10

    def check(self, n: int, f: int) -> None:
        if self.target is not None and self.target >= n - f:
            raise BoundError(f"mimic:target must be an honest worker, below {n - f}.")

    def forge(self, honest: Updates, f: int) -> Updates:
        workers = honest.workers
        assert workers is not None
        if self.target is not None:
            # The next, if it was removed.
            return honest[np.where(workers >= self.target, workers, np.inf).argmin()]
        if (seen := self.state.get("seen", 0)) < self.warmup:
            # The sum is the scatter of the workers' updates laid end to end.
            past = self.state.get("scatter", np.zeros((0, 0)))
            n = max(len(past), workers.max() + 1)
            summed = np.zeros((n, n))
            summed[workers[:, None], workers] = scatter(honest.squared_distances())
            summed[: len(past), : len(past)] += past
            _, offsets = top_variance(summed, np.full(n, 1 / n))
            # Workers not seen in the warm-up share a last place.
            self.state = {"seen": seen + 1, "scatter": summed, "offsets": np.append(offsets, -1)}
        return honest[self.state["offsets"].take(workers, mode="clip").argmax()]
