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
SATURATION = 2.0  # local steps settle, so a far lower rate leaves updates this much longer per step


class Reading(NamedTuple):
    position: float  # how far training has come along the direction
    scores: np.ndarray
    lengths: np.ndarray  # norms times the root of the size, which makes cohorts of all sizes alike
    sizes: np.ndarray
    lr_factor: float

    @property
    def shrinkage(self) -> float:
        """How long honest updates can be under the schedule, against those at the full rate."""
        return min(1.0, SATURATION * self.lr_factor)


class Alignment:
    def __init__(self) -> None:
        self.direction = self._iterate = torch.zeros(())
        # Rows: a position, and there an honest score, its deviation, and the longest length.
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
        lengths = np.where(np.isnan(norms), np.inf, norms * np.sqrt(sizes))
        return Reading(position, scores, lengths, sizes, max(round.local_lr_factor, 1e-30))

    def tabulate(self, clean: Sequence[Reading]) -> None:
        """The score fades as the model converges. The table ends where it stops being clear."""
        clean = [reading for reading in clean if len(reading.scores) > 1]
        if not clean:
            return
        level = np.median(_nearby([r.scores.mean() for r in clean]), 1)
        variance = [r.sizes @ (r.scores - r.scores.mean()) ** 2 / (len(r.sizes) - 1) for r in clean]
        deviation = np.sqrt(_nearby(variance).mean(1))
        longest = _nearby([r.lengths.max() for r in clean]).max(1)
        position = np.maximum.accumulate([r.position for r in clean])
        clear = np.logical_and.accumulate(level > MIN_CLARITY * deviation)
        self.table = np.stack([position, level, deviation, longest], 1)[clear]

    def score(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Each cohort's alignment, NaN if it is not to be trusted, and whether it is too low."""
        position, scores, lengths, sizes, lr_factor = reading
        if not len(self.table):
            return np.full(len(sizes), np.nan), np.zeros(len(sizes), dtype=bool)
        positions, *columns = self.table.T
        level, deviation, longest = (
            np.interp(position, positions, column, right=np.nan) for column in columns
        )
        level *= lr_factor
        slack = DEVIATIONS * reading.shrinkage * deviation / np.sqrt(sizes)
        trusted = lengths <= NORM_MARGIN * longest
        peers = scores[trusted | (lengths == lengths.min())]
        # Honest scores fall too in a model that has left the clean path. So a score must also lag
        # far behind its round's or be clearly negative, and the best stays, or training would stop.
        best = peers.max()
        lagging = np.minimum(np.median(peers), best - slack).clip(-slack / 2, best)
        low = scores < np.minimum(level - slack, lagging)
        return np.where(trusted, scores / level, np.nan), low

    def state_dict(self) -> dict[str, Any]:
        return {"direction": self.direction.cpu(), "table": self.table.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.direction, self.table = state["direction"], np.array(state["table"]).reshape(-1, 4)


def _nearby(values: list[Any]) -> np.ndarray:
    """Each round's value beside those of its neighbours."""
    padded = np.pad(values, SMOOTHING // 2, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, SMOOTHING)
