"""Searches along a line, `start + gamma * direction`, that need the rows' geometry alone."""

from typing import NamedTuple

import numpy as np
import torch

from ddp_byz.attacks.base import Attack
from ddp_byz.errors import BoundError
from ddp_byz.updates import Updates

GRID, REFINEMENTS = np.linspace(0, 1, 33), 4
MARGIN = 0.001  # short of the edge, so that rounding the forged row does not carry it over


class Line(NamedTuple):
    """The squared distance to honest row i is `a * gamma**2 + 2 * b[i] * gamma + c[i]`."""

    a: float
    b: np.ndarray
    c: np.ndarray

    @classmethod
    def of(cls, honest: Updates, start: Updates, direction: Updates) -> "Line":
        products = (honest - start).stack(direction).inner_products()
        return cls(products[-1, -1], -products[-1, :-1], products.diagonal()[:-1])

    def summed(self) -> "Line":
        return Line(self.a * len(self.b), self.b.sum(keepdims=True), self.c.sum(keepdims=True))

    def exits(self, squared_radius: float) -> np.ndarray:
        """For each honest row, the gamma past which the line is farther from it than a radius."""
        if self.a <= 0:
            return np.zeros_like(self.b)
        root = np.sqrt(np.maximum(self.b**2 - self.a * (self.c - squared_radius), 0))
        return np.maximum((root - self.b) / self.a, 0)


class AgainstKrum(Attack):
    """An attack that goes as far as Krum allows, whatever the run's rule."""

    def is_searched(self) -> bool:
        return True

    def check(self, n: int, f: int) -> None:
        if f and self.is_searched() and n < 2 * f + 2:
            raise BoundError(
                f"This attack searches against Krum, which {f} attackers of {n} always win. "
                f"Use n >= {2 * f + 2} workers or fewer attackers."
            )

    def farthest(self, honest: Updates, f: int, start: Updates, direction: Updates) -> float:
        """The largest gamma at which Krum picks one of f equal rows; else the nearest miss."""
        f = min(f, len(honest) - 1)  # a run may have removed honest workers since `check`
        line, n = Line.of(honest, start, direction), len(honest) + f
        told = max(f, self.rule.f) if self.rule else f
        neighbours = max(n - told - 2, f)
        # An honest row's neighbours are some of the attackers, and its nearest honest rows.
        nearest_sums = np.sort(honest.squared_distances()).cumsum(axis=1)
        taken = np.arange(f + 1)

        def lead(gammas: np.ndarray) -> np.ndarray:
            gammas = gammas[:, None]
            apart = line.a * gammas**2 + 2 * line.b * gammas + line.c
            own_score = np.sort(apart)[:, : neighbours - f + 1].sum(axis=1)
            scores = nearest_sums[:, neighbours - taken] + apart[:, :, None] * taken
            return scores.min(axis=(1, 2)) - own_score

        low, high = 0.0, line.exits(nearest_sums[:, neighbours].min() / (neighbours - f + 1)).max()
        for _ in range(REFINEMENTS):
            gammas = low + (high - low) * GRID
            leads = lead(gammas)
            best = np.flatnonzero(leads > 0)[-1] if leads.max() > 0 else leads.argmax()
            low, high = gammas[best], gammas[min(best + 1, len(GRID) - 1)]
        return float(low * (1 - max(MARGIN, torch.finfo(honest.dtype).eps)))
