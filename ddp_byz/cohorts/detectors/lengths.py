"""A limit on the length of a cohort's mean, and so on how far one cohort can move the model.

A loss need not see length: the VAE is taught to overlook it. So the limit stands beside every
detector. It rests on the clean run, since most of a round's cohorts may hold an attacker.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ddp_byz.cohorts.detectors.alignment import Reading
from ddp_byz.cohorts.detectors.gate import DRIFT_RATE, MARGIN

SHORT = 0.1  # the quantile of a round's lengths that is likeliest to be an honest cohort's


@dataclass
class LengthLimit:
    positions: list[float]  # how far training had come in each clean round
    longest: list[float]  # the longest clean length about there or later
    spread: float  # the most by which a clean round's longest cohort exceeded its short ones
    recent: float = 0.0  # the longest honest length that this run's quiet rounds suggest

    @classmethod
    def fit(cls, clean: Sequence[Reading]) -> Self:
        peaks = np.array([reading.lengths.max() for reading in clean]).clip(1e-30)
        short = np.array([np.quantile(reading.lengths, SHORT) for reading in clean])
        # A run may be ahead of the clean one, so look from half as many rounds on.
        longest = [float(peaks[step // 2 :].max()) for step in range(len(clean))]
        positions = np.maximum.accumulate([reading.position for reading in clean])
        return cls(positions.tolist(), longest, float((peaks / short.clip(1e-30)).max()))

    def judge(self, reading: Reading) -> tuple[np.ndarray, float]:
        """Each cohort's excess, 0 within the limit and above 1 beyond it, and the limit."""
        expected = np.interp(reading.position, self.positions, self.longest) * reading.shrinkage
        # A damaged model has longer honest updates. A round that shows so raises the limit, but
        # all its cohorts may be attacked, so only to what clean or quiet rounds have shown.
        suggested = self.spread * np.quantile(reading.lengths, SHORT, method="lower")
        limit = MARGIN * float(np.clip(suggested, expected, max(self.longest[0], self.recent)))
        ratio = reading.lengths / limit
        if (ratio <= 1).all():
            self.recent += DRIFT_RATE * (float(suggested) - self.recent)
        # Like the VAE's loss, it grows as the square of a logarithm, which `belief` counts on.
        return np.where(ratio > 1, (1 + np.log(ratio.clip(1))) ** 2, 0), limit
