"""A limit on the length of a cohort's mean, and so on how far one cohort can move the model.

A loss need not see length: the VAE is taught to overlook it. So the limit stands beside every
detector. It rests on the clean run, since most of a round's cohorts may hold an attacker.

An honest mean is mostly its clients' differences, which cancel over a round. A mean of that length
that all points backwards undoes many rounds, so that direction has a limit of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ddp_byz.cohorts.detectors.alignment import TINY, Reading
from ddp_byz.cohorts.detectors.gate import DRIFT_RATE, MARGIN


@dataclass
class LengthLimit:
    """What a clean run's cohorts reached, at each position along the direction."""

    positions: list[float]  # how far training had come in each clean round
    longest: list[float]  # the longest clean length about there or later
    reach: list[float]  # likewise, the limit on going back: the furthest forward that any went
    spread: float  # the most by which a clean round's longest cohort exceeded its short ones
    recent: float = 0.0  # the longest honest length that this run's quiet rounds suggest

    @classmethod
    def fit(cls, clean: Sequence[Reading]) -> Self:
        return cls(
            np.maximum.accumulate([r.position for r in clean]).tolist(),
            highest_ahead([r.lengths.max() for r in clean]),
            highest_ahead([max(r.scores.max(), -MARGIN * r.scores.min()) for r in clean]),
            float(max(r.lengths.max() / _short(r.lengths) for r in clean)),
        )

    def judge(self, reading: Reading) -> tuple[np.ndarray, float]:
        """Each cohort's excess, 0 within the limits and above 1 beyond, and the limit on length."""
        longest, reach = (
            float(np.interp(reading.position, self.positions, clean))
            for clean in (self.longest, self.reach)
        )
        # A damaged model has longer honest updates. A round that shows so raises the limits, but
        # all its cohorts may be attacked, so only to what clean or quiet rounds have shown.
        suggested, most = self.spread * _short(reading.lengths), max(self.longest[0], self.recent)
        scale = min(max(suggested / longest, reading.shrinkage), most / longest)
        limit = MARGIN * scale * longest
        ratio = np.fmax(reading.lengths / limit, -reading.scores / (scale * reach))
        if (ratio <= 1).all():
            self.recent += DRIFT_RATE * (suggested - self.recent)
        # Like the VAE's loss, it grows as the square of a logarithm, which `belief` counts on.
        return np.where(ratio > 1, (1 + np.log(ratio.clip(1))) ** 2, 0), limit


def _short(lengths: np.ndarray) -> float:
    """The length that is likeliest to be honest: low, but a few cohorts may have been shrunk."""
    return max(float(np.quantile(lengths, 0.1, method="lower")), TINY)


def highest_ahead(peaks: list[float]) -> list[float]:
    """A run may lag behind the clean one, so each round looks from half as many rounds on."""
    return [float(max(TINY, *peaks[step // 2 :])) for step in range(len(peaks))]
