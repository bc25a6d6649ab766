"""The attacks of "A Seesaw Model Attack Algorithm for Distributed Learning".

The norm attack is from El Mhamdi, Guerraoui and Rouault 2018.
"""

from dataclasses import dataclass
from typing import Literal

from ddp_byz.attacks.base import Attack
from ddp_byz.attacks.lines import AgainstKrum
from ddp_byz.common.ranges import Finite, Natural, NonNegative
from ddp_byz.errors import InputError
from ddp_byz.rules.medians import geometric_median, medoid
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class Norm(AgainstKrum):
    """The honest mean, moved along one coordinate as far as Krum allows, or by `gamma`."""

    coordinate: Natural = 0
    gamma: Finite | None = None

    def is_searched(self) -> bool:
        return self.gamma is None

    def forge(self, honest: Updates, f: int) -> Updates:
        if self.coordinate >= honest.d:
            raise InputError(f"norm:coordinate must be below d = {honest.d}.")
        mean, axis = honest.mean(), honest.indicator([self.coordinate])
        gamma = self.farthest(honest, f, mean, axis) if self.gamma is None else self.gamma
        return mean + gamma * axis


@dataclass(kw_only=True)
class Seesaw(Attack):
    """The honest median row, each attacker adding noise of a small share of its norm."""

    reference: Literal["medoid", "geometric", "coordinate"] = "medoid"
    noise: NonNegative = 0.001

    def forge(self, honest: Updates, f: int) -> Updates:
        if self.reference == "medoid":
            median = honest[medoid(honest)]
        else:
            median = geometric_median(honest) if self.reference == "geometric" else honest.median()
        size, noise = self.noise * median.norms(), honest.noise(self.seeds())
        return median + size / noise.norms() * noise


@dataclass(kw_only=True)
class SeesawReverse(AgainstKrum):
    """(1 - scale) times the honest geometric median; by default, 0.99 of what Krum allows."""

    scale: Finite | None = None

    def is_searched(self) -> bool:
        return self.scale is None

    def forge(self, honest: Updates, f: int) -> Updates:
        median = geometric_median(honest)
        scale = self.scale
        if scale is None:
            scale = 0.99 * self.farthest(honest, f, median, -median)
        return (1 - scale) * median
