"""Krum and the rules built on it.

Blanchard, El Mhamdi, Guerraoui and Stainer 2017 (Krum, Multi-Krum); El Mhamdi, Guerraoui and
Rouault 2018 (Bulyan); "A Seesaw Model Attack Algorithm for Distributed Learning" (clustering).
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ddp_byz.common.ranges import Count, Range
from ddp_byz.errors import BoundError
from ddp_byz.rules.base import Rule, lowest
from ddp_byz.updates import Updates


def krum_scores(squared_distances: np.ndarray, f: int) -> np.ndarray:
    """Each row's sum of squared distances to its n - f - 2 nearest others, and at least one."""
    neighbours = max(1, len(squared_distances) - f - 2)
    return np.sort(squared_distances)[:, 1 : neighbours + 1].sum(axis=1)


class Krum(Rule):
    """The row with the least sum of squared distances to its n - f - 2 nearest others."""

    def fewest_rows(self, f: int) -> int:
        return 2 * f + 3

    def aggregate(self, updates: Updates, f: int) -> Updates:
        return updates[krum_scores(updates.squared_distances(), f).argmin()]


@dataclass(kw_only=True)
class MultiKrum(Krum):
    """The mean of the m (n - f) rows of lowest Krum score."""

    m: Count | None = None

    def check(self, n: int, f: int) -> None:
        if self.m is not None and self.m > n - f:
            raise BoundError(f"multi_krum:m must be at most n - f = {n - f}, not {self.m}.")

    def aggregate(self, updates: Updates, f: int) -> Updates:
        scores = krum_scores(updates.squared_distances(), f)
        return updates[lowest(scores, self.m or len(updates) - f)].mean()


class Bulyan(Rule):
    """Of n - 2f successive Krum winners, the n - 4f values nearest each coordinate's median."""

    def fewest_rows(self, f: int) -> int:
        return 4 * f + 3

    def aggregate(self, updates: Updates, f: int) -> Updates:
        n, distances = len(updates), updates.squared_distances()
        picked = np.zeros(n, dtype=bool)
        for _ in range(n - 2 * f):
            left = (~picked).nonzero()[0]
            picked[left[krum_scores(distances[left[:, None], left], f).argmin()]] = True
        return updates[picked].mean_nearest_median(n - 4 * f)


@dataclass(kw_only=True)
class ClusteringKrum(Rule):
    """Krum over the means of average-linkage clusters. It carries no guarantee."""

    clusters: Annotated[int, Range(at_least=3)] = 5

    def fewest_rows(self, f: int) -> int:
        return max(self.clusters, f + 1)

    def aggregate(self, updates: Updates, f: int) -> Updates:
        members = _average_linkage(updates.distances(), self.clusters)
        means = members / members.sum(axis=1, keepdims=True) @ updates
        scores = krum_scores(means.squared_distances(), min(f, (self.clusters - 3) // 2))
        return means[scores.argmin()]


def _average_linkage(distances: np.ndarray, clusters: int) -> np.ndarray:
    """For each cluster, in the order of their first rows, which rows it holds."""
    from scipy.cluster.hierarchy import linkage

    n = len(distances)
    labels = np.arange(n)
    if n > clusters:
        merges = linkage(distances[labels[:, None] < labels], "average")[: n - clusters, :2]
        for label, (left, right) in enumerate(merges, start=n):
            labels[(labels == left) | (labels == right)] = label
    return labels == np.array(list(dict.fromkeys(labels)))[:, None]
