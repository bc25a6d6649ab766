"""Xu, Huang, Song and Lan 2022, "Byzantine-robust Federated Learning through Collaborative
Malicious Gradient Filtering"."""

import numpy as np
import torch

from ddp_byz.rules.base import Rule, clipping
from ddp_byz.updates import Updates


class SignGuard(Rule):
    """The clipped mean of the rows of usual norm in the largest cluster of sign shares."""

    uses_f = False

    def aggregate(self, updates: Updates, f: int) -> Updates:
        norms = updates.norms()
        median = float(np.median(norms))
        width = -(-updates.d // 10)
        start = int(self.generator().integers(updates.d - width + 1))
        signs = updates.columns(range(start, start + width)).sum_columns(_count_signs) / width
        shares = np.stack([*signs, 1 - signs.sum(axis=0)], axis=1)
        keep = (0.1 * median <= norms) & (norms <= 3 * median) & _largest_cluster(shares)
        return (keep * clipping(norms, median) / max(1, keep.sum())) @ updates


def _count_signs(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([(values > 0).count_nonzero(dim=1), (values < 0).count_nonzero(dim=1)])


def _largest_cluster(points: np.ndarray) -> np.ndarray:
    """Mean shift with a flat kernel, as wide as half of the points lie from one, on average."""

    def apart(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.linalg.norm(a[:, None] - b, axis=2)

    bandwidth = np.sort(apart(points, points))[:, len(points) // 2].mean() + 1e-12
    modes, near = points, np.zeros(0)
    for _ in range(100):
        near, before = apart(modes, points) <= bandwidth, near
        if np.array_equal(near, before):
            break
        modes = near @ points / near.sum(axis=1, keepdims=True)
    densest = modes[near.sum(axis=1).argmax()]
    return apart(densest[None], modes)[0] <= bandwidth
