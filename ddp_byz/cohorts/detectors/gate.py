"""From losses to flags (the thesis's Algorithm 2), with thresholds set by a clean run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

MARGIN = 1.5  # how far above the clean maximum a loss or a distance must be: Algorithm 2's ">>"
DRIFT_RATE = 0.02  # a round


@dataclass
class Gate:
    sigma: float  # sigma_t: the largest standard deviation of a clean round's losses
    distance: float  # D: the largest distance from a clean round's mean to a loss above it
    largest: float  # the largest clean loss
    typical: float  # the median clean loss
    drift: float = 1.0  # clean losses now, over those at calibration

    @classmethod
    def fit(cls, rounds: Sequence[np.ndarray]) -> Self:
        sigma, distance = np.max([_spread(losses) for losses in rounds], 0).tolist()
        typical, largest = np.quantile(np.concatenate(rounds), [0.5, 1]).clip(1e-30).tolist()
        return cls(sigma, distance, largest, typical)

    def judge(
        self, losses: np.ndarray, quiet: bool = True
    ) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
        """Each cohort's flag and its loss over the ceiling, and the gate's readings.

        `quiet` is false if the round shows an attack in some other way than by its losses.
        """
        finite = np.isfinite(losses)
        valid = losses[finite] if finite.any() else np.zeros(1)
        sigma, distance = _spread(valid)
        scale = max(1.0, self.drift)
        sigma_threshold, distance_threshold = scale * self.sigma, scale * MARGIN * self.distance
        ceiling = scale * MARGIN * self.largest
        is_open = sigma > sigma_threshold and distance > distance_threshold
        if quiet and (losses <= ceiling).all():
            # A run that outlasts its calibration slowly grows unlike it. Only quiet rounds count.
            self.drift += DRIFT_RATE * (float(np.median(losses)) / self.typical - self.drift)
        readings = {
            "open": float(is_open),
            "sigma": sigma,
            "sigma_threshold": sigma_threshold,
            "distance": distance,
            "distance_threshold": distance_threshold,
            "ceiling": ceiling,
        }
        return ~finite | (is_open & (losses > valid.mean())), losses / ceiling, readings


def _spread(losses: np.ndarray) -> tuple[float, float]:
    return float(losses.std()), float(losses.max() - losses.mean())
