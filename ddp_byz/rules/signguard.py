"""Xu, Huang, Song and Lan 2022, "Byzantine-robust Federated Learning through Collaborative
Malicious Gradient Filtering"."""

import statistics

import numpy as np
import torch

from ddp_byz.rules.base import Rule, clipping
from ddp_byz.updates import Updates


class SignGuard(Rule):
    """The clipped mean of the rows of usual norm in the largest cluster of sign shares."""

    uses_f = False

    def aggregate(self, updates: Updates, f: int) -> Updates:
        norms = updates.norms()
        median = statistics.median(norms.tolist())
        width = -(-updates.d // 10)
        start = int(self.generator("SignGuard").integers(updates.d - width + 1))
        net, signed = updates.columns(range(start, start + width)).sum_columns(_count_signs)
        shares = np.array([(signed + net) / 2, (signed - net) / 2, width - signed]).T / width
        keep = (0.1 * median <= norms) & (norms <= 3 * median) & _largest_cluster(shares)
        return (keep * clipping(norms, median) / max(1, keep.sum())) @ updates


def _count_signs(values: torch.Tensor) -> torch.Tensor:
    """For each row, its positive values less its negative ones, and both together."""
    signs = values.sign().float()
    return torch.stack([signs.sum(dim=1), signs.abs_().sum(dim=1)])


def _largest_cluster(points: np.ndarray) -> np.ndarray:
    """Mean shift with a flat kernel, as wide as half of the points lie from one, on average."""
    from scipy.spatial.distance import cdist

    bandwidth = np.sort(cdist(points, points))[:, len(points) // 2].mean() + 1e-12
    modes, near = points, np.zeros(0)
    for _ in range(100):
        near, before = cdist(modes, points) <= bandwidth, near
        if near.tobytes() == before.tobytes():
            break
        modes = near @ points / near.sum(axis=1, keepdims=True)
    densest = modes[near.sum(axis=1).argmax()]
    return cdist(densest[None], modes)[0] <= bandwidth
