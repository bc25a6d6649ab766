"""The thesis's two ways to remove clients. Both blame every member of a flagged cohort."""

import math
from typing import Annotated

import numpy as np

from ddp_byz.cohorts.defenses.base import Defense, Odds, Population
from ddp_byz.cohorts.rounds import Findings
from ddp_byz.common.ranges import Count, Natural, Range

Chance = Annotated[float, Range(above=0, below=1)]
FALLBACK_THRESHOLD = 10  # the thesis's value for pairs


class Scoring(Defense):
    """Algorithm 3: +1 in a flagged cohort, -1 in any other, and removal at a threshold."""

    def __init__(
        self, population: Population, *, threshold: Count | None = None, mistake: Chance = 0.01
    ) -> None:
        super().__init__(population)
        self.threshold = threshold or score_threshold(population, mistake)
        self.scores = np.zeros(population.clients, dtype=int)

    def update(self, cohorts: list[np.ndarray], findings: Findings) -> list[tuple[int, str]]:
        if not findings.flagged.any():  # a closed gate skips detection
            return []
        for cohort, flagged in zip(cohorts, findings.flagged, strict=True):
            self.scores[cohort] += 1 if flagged else -1
        self.suspicion = self.scores.clip(0) / self.threshold
        removed = np.flatnonzero(self.scores >= self.threshold)
        self.scores[removed] = 0
        return [(int(client), f"its score reached {self.threshold}") for client in removed]


def score_threshold(population: Population, mistake: float) -> int:
    """t_s = ceil(ln p_m / ln p(c)), where p(c), attackers over cohorts, is a probability."""
    clients, attackers, sizes = population
    share = attackers * (sizes.low + sizes.high) / 2 / clients
    return math.ceil(math.log(mistake, share)) if 0 < share < 1 else FALLBACK_THRESHOLD


class Bayesian(Defense):
    """Algorithm 4: each flag multiplies a client's odds of attacking; removal above a ratio."""

    def __init__(
        self,
        population: Population,
        *,
        precision: Chance = 0.9,
        specificity: Chance = 0.9,
        ratio: Odds = 100.0,
        warmup: Natural = 0,
    ) -> None:
        super().__init__(population)
        self.if_flagged = math.log(precision / (1 - specificity))
        self.if_passed = math.log((1 - precision) / specificity)
        self.limit, self.warmup = math.log(ratio), warmup
        # Half a client keeps the prior off 0 and 1, which no evidence could move.
        attackers = min(max(population.expected_attackers, 0.5), population.clients - 0.5)
        self.prior = math.log(attackers / (population.clients - attackers))
        self.log_odds = np.full(population.clients, self.prior)
        self.rounds = np.array(0)

    def update(self, cohorts: list[np.ndarray], findings: Findings) -> list[tuple[int, str]]:
        self.rounds += 1
        if self.rounds <= self.warmup or not findings.flagged.any():
            return []
        for cohort, flagged in zip(cohorts, findings.flagged, strict=True):
            self.log_odds[cohort] += self.if_flagged if flagged else self.if_passed
        self.suspicion = (1 + np.tanh(self.log_odds / 2)) / 2
        removed = np.flatnonzero(self.log_odds > self.limit)
        evidence = [f"odds of {odds:,.0f} to 1" for odds in np.exp(self.log_odds[removed])]
        self.log_odds[removed] = self.prior
        return list(zip(removed.tolist(), evidence, strict=True))
