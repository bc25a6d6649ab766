"""A signed score that is linear in a cohort's mean: near 1 for honest updates, -1 for reversed.

A reversed update has the energy of an honest one, so no spectrum shows it. The score is the inner
product with a direction v that is fitted so that <v, update> = 1 on clean cohorts. Unlike the mean
update, v ignores the directions in which honest clients differ, such as the classes that they hold.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddp_byz.cohorts.rounds import Round

RIDGE = 10.0  # against a cohort's squared norm
MIN_CLARITY = 1.5  # honest clients' mean score over its standard deviation, for it to be trusted
SMOOTHING = 5  # rounds


class Alignment:
    def __init__(self) -> None:
        self.direction = self._iterate = torch.zeros(())
        self.positions = self.levels = np.zeros(0)

    def learn(self, round: Round) -> None:
        """One step of block Kaczmarz on <v, mean> = 1. The direction is the sum of the iterates."""
        means = round.means.float()
        iterate = self._iterate.to(means.device).expand(means.shape[1])
        gram = (means @ means.T).double()
        gram.diagonal().add_(RIDGE * gram.diag().mean() + 1e-30)
        step = torch.linalg.solve(gram, (1 - means @ iterate).double())
        self._iterate = iterate + step.float() @ means
        self.direction = self.direction + self._iterate

    def measure(self, round: Round) -> tuple[float, np.ndarray]:
        """How far training has come along the direction, and each cohort's raw score."""
        self.direction = self.direction.to(round.means.device)
        position = -float(round.weights.to(self.direction) @ self.direction)
        return position, _array(round.means.float() @ self.direction)

    def set_levels(self, measured: Iterable[tuple[float, np.ndarray, np.ndarray]]) -> None:
        """From a clean run's positions, scores and cohort sizes: the honest score at each position.

        The score fades as the model converges. The table ends where it stops being clear.
        """
        positions, scores, sizes = zip(*measured, strict=True)
        levels = _smooth([score.mean() for score in scores])
        variances = [
            np.mean(size * (score - level) ** 2)
            for score, size, level in zip(scores, sizes, levels, strict=True)
        ]
        clear = np.logical_and.accumulate(levels > MIN_CLARITY * np.sqrt(_smooth(variances)))
        self.positions, self.levels = np.maximum.accumulate(positions)[clear], levels[clear]

    def score(self, round: Round) -> np.ndarray:
        """NaN once training has left the stretch in which the score is clear."""
        if not len(self.levels):
            return np.full(len(round.cohorts), np.nan)
        position, scores = self.measure(round)
        return scores / np.interp(position, self.positions, self.levels, right=np.nan)

    def state_dict(self) -> dict[str, Any]:
        table = {"positions": self.positions.tolist(), "levels": self.levels.tolist()}
        return table | {"direction": self.direction.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.direction = state["direction"]
        self.positions, self.levels = np.array(state["positions"]), np.array(state["levels"])


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()


def _smooth(values: list[Any]) -> np.ndarray:
    padded = np.pad(values, SMOOTHING // 2, mode="edge")
    return np.convolve(padded, np.full(SMOOTHING, 1 / SMOOTHING), mode="valid")
