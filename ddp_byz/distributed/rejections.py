"""Which workers a rule keeps rejecting."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ddp_byz.distributed.exchange import Decision
from ddp_byz.updates import Updates
from ddp_byz.updates.geometry import NonFinite

FAR = 3  # times the median distance from the result
SLIGHT = 0.1  # of the median weight
MEMORY = 0.98  # a step counts half after 34 more


def rejected(decision: Decision) -> np.ndarray:
    """Rows that are not finite, lie far from the result, or got almost none of the usual weight.

    Weights alone would not do: the median has none, and Krum gives none to all rows but one.
    """
    distances = distances_from(decision.result, decision.updates)
    verdicts = np.isinf(distances) | (distances > FAR * np.sort(distances)[len(distances) // 2])
    if (weights := decision.weights()) is not None:
        verdicts |= weights < SLIGHT * np.sort(weights)[len(weights) // 2]
    return verdicts


def distances_from(point: Updates, updates: Updates) -> np.ndarray:
    """Infinite for rows that are not finite; zero for the others, if the point is not."""
    try:
        return updates.distances_to(point)
    except NonFinite as error:
        spoilt = updates.spoilt_by(error)
        distances = np.where(spoilt, np.inf, 0)
        if spoilt.any() and not spoilt.all():
            distances[~spoilt] = distances_from(point, updates[~spoilt])
        return distances


class Rejections:
    def __init__(self, workers: int) -> None:
        self._counts, self._steps = np.zeros(workers), 0.0

    def add(self, verdicts: np.ndarray) -> None:
        if not verdicts.all():  # an overflow on every rank says nothing about any
            self._counts = MEMORY * self._counts + verdicts
            self._steps = MEMORY * self._steps + 1

    def shares(self) -> np.ndarray:
        return self._counts / max(self._steps, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts.tolist(), "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["counts"]) == len(self._counts):  # other ranks have other records
            self._counts, self._steps = np.array(state["counts"]), state["steps"]
