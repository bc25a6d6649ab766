"""Removal by inference over all recent cohorts together, which spares an attacker's neighbours."""

import math
from typing import Annotated, Any

import numpy as np

from ddp_byz.cohorts.defenses import counting, regression
from ddp_byz.cohorts.defenses.base import Defense, Odds, Population
from ddp_byz.cohorts.rounds import Findings
from ddp_byz.common.ranges import Range

MAJORITY = 0.5  # if more clients than this look guilty, the detector is the likelier fault
CALM = 0.7  # a round's mean alignment below this shows that an attack is on


class Belief(Defense):
    """Drop the cohorts that no clean run would give, and remove the clients who explain them.

    `memory` is how many of a client's cohorts are remembered, on average.
    """

    def __init__(
        self,
        population: Population,
        *,
        odds: Odds = 5e4,
        memory: Annotated[int, Range(at_least=2)] = 30,
    ) -> None:
        super().__init__(population)
        self.limit, self.capacity = math.log(odds), memory * population.clients
        # A replacement gets a new name, so that the client before it still explains old flags.
        self.names = np.arange(population.clients)
        # One entry for each remembered cohort, oldest first. Members are names, padded with -1.
        self.members = np.zeros((0, 0), dtype=int)
        self.rounds = np.zeros(0, dtype=int)
        self.excess = self.alignment = np.zeros(0)
        self.calm = np.array(CALM)  # saved, so that a run resumes with the value that it had

    def flag(self, findings: Findings) -> np.ndarray:
        return (findings.excess > 1) | findings.misaligned

    def update(self, cohorts: list[np.ndarray], findings: Findings) -> list[tuple[int, str]]:
        self._remember(cohorts, findings)
        by_loss, removed = self._weigh_losses()
        by_alignment, reversing = self._weigh_alignments()
        self.suspicion = (1 + np.tanh(np.maximum(by_loss, by_alignment) / 2)) / 2
        removed = reversing | removed
        self.names[list(removed)] += len(self.names)
        return sorted(removed.items())

    def _remember(self, cohorts: list[np.ndarray], findings: Findings) -> None:
        old, width = self.members.shape
        members = np.full((old + len(cohorts), max(width, *map(len, cohorts))), -1)
        members[:old, :width] = self.members
        for row, cohort in zip(members[old:], cohorts, strict=True):
            row[: len(cohort)] = self.names[cohort]
        kept = np.cumsum((members >= 0).sum(1)[::-1])[::-1] <= self.capacity
        now = np.full(len(cohorts), self.rounds.max(initial=-1) + 1)
        self.members = members[kept]
        self.rounds = np.append(self.rounds, now)[kept]
        self.excess = np.append(self.excess, findings.excess)[kept]
        self.alignment = np.append(self.alignment, findings.alignment)[kept]

    def _weigh_losses(self) -> tuple[np.ndarray, dict[int, str]]:
        above = self.excess > 1
        if not above[self.rounds == self.rounds[-1]].any():
            return np.full(len(self.names), -np.inf), {}
        # The quiet before an attack began says nothing about who takes part in it.
        recent = self.rounds >= self.rounds[above][0]
        members, numbers = self._numbered(recent)
        log_odds = counting.log_odds(members, self.rounds[recent], self.excess[recent])
        log_odds = np.append(log_odds, -np.inf)[numbers]
        removed: dict[int, str] = {}
        if np.mean(log_odds > 0) > MAJORITY:
            return log_odds, removed
        for client in np.flatnonzero(log_odds > self.limit).tolist():
            its = recent & (self.members == self.names[client]).any(1)
            if _stands_out(self.members[its & above]):
                count = f"{np.sum(its & above)} of its last {its.sum()} cohorts were flagged"
                removed[client] = f"{count}: {_in_words(log_odds[client])}"
        return log_odds, removed

    def _weigh_alignments(self) -> tuple[np.ndarray, dict[int, str]]:
        usable = np.isfinite(self.alignment)
        if not usable[self.rounds == self.rounds[-1]].any():
            return np.full(len(self.names), -np.inf), {}
        # As with losses, leave out the quiet before an attack, if one shows in a round's mean.
        rounds = self.rounds[usable]
        shortfalls = np.bincount(rounds - rounds[0], self.calm - self.alignment[usable])
        usable &= self.rounds >= rounds[0] + np.argmax(shortfalls > 0)
        members, numbers = self._numbered(usable)
        log_odds, own = regression.log_odds(members, self.alignment[usable])
        log_odds = np.append(log_odds, -np.inf)[numbers]
        return log_odds, {
            client: f"its updates are reversed, with alignment {own[numbers[client]]:.2f} where "
            f"honest ones have 1: {_in_words(log_odds[client])}"
            for client in np.flatnonzero(log_odds > self.limit).tolist()
        }

    def _numbered(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The chosen cohorts' members numbered from 0, and each present client's number or -1."""
        members = self.members[chosen]
        names = np.unique(members[members >= 0])

        def number(wanted: np.ndarray) -> np.ndarray:
            return np.where(np.isin(wanted, names), names.searchsorted(wanted), -1)

        return number(members), number(self.names)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({"calm": -math.inf} | state)  # format 1 left no round out
        if not self.members.size:  # an empty list has lost its second dimension
            self.members = self.members.reshape(0, 0)


def _stands_out(cohorts: np.ndarray) -> bool:
    """Whether just one client is in all of these cohorts. Of two, either could be the cause."""
    _, appearances = np.unique(cohorts[cohorts >= 0], return_counts=True)
    return np.sum(appearances == len(cohorts)) == 1


def _in_words(log_odds: float) -> str:
    return f"odds of 1e{log_odds / math.log(10):.0f} to 1"
