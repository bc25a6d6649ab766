"""Attacks made of the honest mean and deviation.

Baruch, Baruch and Goldberg 2019 (ALIE); Xie, Koyejo and Gupta 2019 (IPM); Allouah et al. 2023
(their optimal forms); Shejwalkar and Houmansadr 2021 (Min-Max, Min-Sum).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ddp_byz.attacks.base import Attack
from ddp_byz.attacks.lines import Line
from ddp_byz.common.ranges import Finite
from ddp_byz.updates import Updates


@dataclass(kw_only=True)
class ALIE(Attack):
    """The honest mean, less z deviations in every coordinate."""

    z: Finite = 1.5

    def forge(self, honest: Updates, f: int) -> Updates:
        mean, std = honest.mean_and_std()
        return mean - self.z * std


@dataclass(kw_only=True)
class IPM(Attack):
    """The honest mean, times minus epsilon."""

    epsilon: Finite = 2.0

    def forge(self, honest: Updates, f: int) -> Updates:
        return -self.epsilon * honest.mean()


class MinMax(Attack):
    """ALIE, as far out as leaves it no farther from an honest row than two of those are."""

    def forge(self, honest: Updates, f: int) -> Updates:
        mean, std = honest.mean_and_std()
        line = Line.of(honest, mean, -std)
        return mean - line.exits(honest.squared_distances().max()).min() * std


class MinSum(Attack):
    """ALIE, as far out as leaves its sum of squared distances within an honest row's."""

    def forge(self, honest: Updates, f: int) -> Updates:
        mean, std = honest.mean_and_std()
        line = Line.of(honest, mean, -std).summed()
        return mean - line.exits(honest.squared_distances().sum(axis=1).max()) * std


class Optimal(Attack):
    searches_rule = True
    trials = 20

    def most_harmful(
        self, honest: Updates, mean: Updates, start: Updates, step: Updates
    ) -> Updates:
        """`start + factor * step`, with the factor that takes the rule farthest from the mean."""
        rule, f = self.rule, len(self.attackers)
        assert rule is not None and honest.workers is not None
        workers = np.concatenate([honest.workers, self.attackers])
        order = workers.argsort()
        fixed = honest.stack(start.repeat(f), mean)[order].sent_by(workers[order])
        moving = honest.zeros().repeat(len(honest)).stack(step.repeat(f))[order]
        fixed, moving = fixed.aligned_with(moving)

        @cache
        def harm(exponent: float) -> float:
            return rule.trial(fixed + 2**exponent * moving).distances_to(mean)[0]

        best, stride = float(max(range(-4, 7), key=harm)), 0.5
        while harm.cache_info().currsize < self.trials:
            # Harm mostly climbs up to a cliff, so look above first.
            best = next((e for e in (best + stride, best - stride) if harm(e) > harm(best)), best)
            stride /= 2
        return start + 2**best * step


class OptimalALIE(Optimal):
    """ALIE, with z searched at each step to push the run's rule farthest from the honest mean."""

    def forge(self, honest: Updates, f: int) -> Updates:
        mean, std = honest.mean_and_std()
        return self.most_harmful(honest, mean, mean, -std)


class OptimalIPM(Optimal):
    """IPM, with epsilon searched at each step to push the run's rule farthest from the mean."""

    def forge(self, honest: Updates, f: int) -> Updates:
        mean = honest.mean().stored()
        return self.most_harmful(honest, mean, mean.zeros(), -mean)
