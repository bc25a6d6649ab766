"""A signed score that is linear in a cohort's mean: near 1 for honest updates, -1 for reversed.

A reversed update has the energy of an honest one, so no spectrum shows it. The score is the inner
product with a direction v that is fitted so that <v, update> = 1 on clean cohorts. Unlike the mean
update, v ignores the directions in which honest clients differ, such as the classes they hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_byz.cohorts.rounds import Round

RIDGE = 10.0  # against a cohort's squared norm
MIN_CLARITY = 1.5  # honest clients' mean score over its standard deviation, for it to be trusted
DEVIATIONS = 3.5  # below 1, at which a cohort is misaligned
NORM_MARGIN = 1.3  # over the longest clean update, beyond which the fit says nothing
SMOOTHING = 5  # rounds


class Reading(NamedTuple):
    position: float  # how far training has come along the direction
    scores: np.ndarray
    norms: np.ndarray  # times the root of the size, which makes cohorts of all sizes alike
    sizes: np.ndarray


class Alignment:
    def __init__(self) -> None:
        self.direction = self._iterate = torch.zeros(())
        # Rows: a position, and there an honest client's score, its deviation, and the longest norm.
        self.table = np.zeros((0, 4))

    def learn(self, round: Round) -> None:
        """A step of block Kaczmarz on <v, mean> = 1. The direction is the sum of the iterates."""
        means = round.means.float()
        iterate = self._iterate.to(means.device).expand(means.shape[1])
        gram = (means @ means.T).double()
        gram.diagonal().add_(RIDGE * gram.diag().mean() + 1e-30)
        step = torch.linalg.solve(gram, (1 - means @ iterate).double())
        self._iterate = iterate + step.float() @ means
        self.direction = self.direction + self._iterate

    def read(self, round: Round) -> Reading:
        means = round.means.float()
        self.direction = self.direction.to(means.device)
        position = -float(round.weights.to(self.direction) @ self.direction)
        both = torch.stack([means @ self.direction, torch.linalg.vector_norm(means, dim=1)])
        scores, norms = both.cpu().double().numpy()
        sizes = np.array([len(cohort) for cohort in round.cohorts])
        return Reading(position, scores, norms * np.sqrt(sizes), sizes)

    def tabulate(self, clean: Sequence[Reading]) -> None:
        """The score fades as the model converges. The table ends where it stops being clear."""
        clean = [reading for reading in clean if len(reading.scores) > 1]
        if not clean:
            return
        level = np.median(_nearby([r.scores.mean() for r in clean]), 1)
        variance = [r.sizes @ (r.scores - r.scores.mean()) ** 2 / (len(r.sizes) - 1) for r in clean]
        deviation = np.sqrt(_nearby(variance).mean(1))
        longest = _nearby([r.norms.max() for r in clean]).max(1)
        position = np.maximum.accumulate([r.position for r in clean])
        clear = np.logical_and.accumulate(level > MIN_CLARITY * deviation)
        self.table = np.stack([position, level, deviation, longest], 1)[clear]

    def score(self, round: Round) -> tuple[np.ndarray, np.ndarray]:
        """Each cohort's alignment, NaN if it is not to be trusted, and whether it is too low."""
        if not len(self.table):
            return np.full(len(round.cohorts), np.nan), np.zeros(len(round.cohorts), dtype=bool)
        position, scores, norms, sizes = self.read(round)
        positions, *columns = self.table.T
        level, deviation, longest = (
            np.interp(position, positions, column, right=np.nan) for column in columns
        )
        trusted = norms <= NORM_MARGIN * longest
        # Never the better half, or a model that has left the clean path would stop for good.
        middle = np.median(scores[trusted]) if trusted.any() else np.nan
        low = scores < np.minimum(middle, level - DEVIATIONS * deviation / np.sqrt(sizes))
        return np.where(trusted, scores / level, np.nan), low

    def state_dict(self) -> dict[str, Any]:
        return {"direction": self.direction.cpu(), "table": self.table.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.direction, self.table = state["direction"], np.array(state["table"]).reshape(-1, 4)


def _nearby(values: list[Any]) -> np.ndarray:
    """Each round's value beside those of its neighbours."""
    padded = np.pad(values, SMOOTHING // 2, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, SMOOTHING)
