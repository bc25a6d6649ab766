"""A signed score that is linear in a cohort's mean: near 1 for honest updates, -1 for reversed.

A reversed update has the energy of an honest one, so no spectrum shows it. The score is the inner
product with a direction v that is fitted so that <v, update> = 1 on clean cohorts. Unlike the mean
update, v ignores the directions in which honest clients differ, such as the classes they hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ddp_byz.cohorts.rounds import Round

RIDGE = 10.0  # against a cohort's squared norm
MIN_CLARITY = 1.5  # honest clients' mean score over its standard deviation, for it to be trusted
DEVIATIONS = 3.5  # below 1, at which a cohort is misaligned
NORM_MARGIN = 1.3  # over the longest clean update, beyond which the fit says nothing
SMOOTHING = 5  # rounds
SATURATION = 2.0  # local steps settle, so a far lower rate leaves updates this much longer per step
TINY = 1e-30


class Direction:
    """The direction v, while it is learnt from clean rounds."""

    def __init__(self) -> None:
        self.vector = self._iterate = torch.zeros(())

    def learn(self, round: Round) -> None:
        """A step of block Kaczmarz on <v, mean> = 1. The vector is the sum of the iterates."""
        means = round.means.float()
        iterate = self._iterate.to(means.device).expand(means.shape[1])
        gram = (means @ means.T).double()
        gram.diagonal().add_(RIDGE * gram.diag().mean() + TINY)
        step = torch.linalg.solve(gram, (1 - means @ iterate).double())
        self._iterate = iterate + step.float() @ means
        self.vector = self.vector + self._iterate


class Reading(NamedTuple):
    """A round, measured against the direction. Each array has one entry for each cohort."""

    position: float  # how far training has come along the direction
    scores: np.ndarray  # inner products with the direction
    lengths: np.ndarray  # norms times the root of the size, which makes cohorts of all sizes alike
    sizes: np.ndarray
    lr_factor: float

    @classmethod
    def of(cls, round: Round, direction: Tensor) -> Self:
        means = round.means.float()
        position = -float(round.weights.to(direction) @ direction)
        both = torch.stack([means @ direction, torch.linalg.vector_norm(means, dim=1)])
        scores, norms = both.cpu().double().numpy()
        sizes = np.array([len(cohort) for cohort in round.cohorts])
        lengths = np.where(np.isnan(norms), np.inf, norms * np.sqrt(sizes))
        return cls(position, scores, lengths, sizes, max(round.local_lr_factor, TINY))

    @property
    def shrinkage(self) -> float:
        """How long honest updates can be under the schedule, against those at the full rate."""
        return min(1.0, SATURATION * self.lr_factor)


@dataclass
class Alignment:
    """What a clean run scored at each position, for as long as the score stayed clear."""

    # Rows: a position, and there an honest score, its deviation, and the longest length.
    table: list[list[float]]

    @classmethod
    def fit(cls, clean: Sequence[Reading]) -> Self:
        clean = [reading for reading in clean if len(reading.scores) > 1]
        if not clean:
            return cls([])
        level = np.median(_nearby([r.scores.mean() for r in clean]), 1)
        variance = [r.sizes @ (r.scores - r.scores.mean()) ** 2 / (len(r.sizes) - 1) for r in clean]
        deviation = np.sqrt(_nearby(variance).mean(1))
        longest = _nearby([r.lengths.max() for r in clean]).max(1)
        position = np.maximum.accumulate([r.position for r in clean])
        clear = np.logical_and.accumulate(level > MIN_CLARITY * deviation)
        return cls(np.stack([position, level, deviation, longest], 1)[clear].tolist())

    def judge(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Each cohort's alignment, NaN if it is not to be trusted, and whether it is too low."""
        position, scores, lengths, sizes, lr_factor = reading
        if not self.table:
            return np.full(len(sizes), np.nan), np.zeros(len(sizes), dtype=bool)
        positions, *columns = np.transpose(self.table)
        level, deviation, longest = (
            np.interp(position, positions, column, right=np.nan) for column in columns
        )
        level *= lr_factor
        slack = DEVIATIONS * reading.shrinkage * deviation / np.sqrt(sizes)
        trusted = lengths <= NORM_MARGIN * longest
        low = scores < np.minimum(level - slack, self.lagging(scores[trusted], slack))
        return np.where(trusted, scores / level, np.nan), low

    def lagging(self, trusted: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """The score under which a cohort is far behind its round, or else clearly negative.

        All honest scores fall in a model that has left the clean path, and it must not stall.
        """
        behind = np.minimum(np.median(trusted), trusted.max() - slack) if len(trusted) else -np.inf
        return np.maximum(behind, -slack / 2)


def _nearby(values: list[Any]) -> np.ndarray:
    """Each round's value beside those of its neighbours."""
    padded = np.pad(values, SMOOTHING // 2, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, SMOOTHING)
