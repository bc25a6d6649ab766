"""What a defence is, and the two that remove no one."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ddp_byz.cohorts.rounds import Findings
from ddp_byz.cohorts.shuffle import CohortSizes
from ddp_byz.common.ranges import Range
from ddp_byz.rules.ledger import Ledger

Odds = Annotated[float, Range(above=1)]  # at which a client is removed


class Population(NamedTuple):
    clients: int
    expected_attackers: int
    sizes: CohortSizes


class Defense:
    """Drop flagged cohorts, and remove no one (the thesis's "old method").

    The base of every defence. What it holds against clients goes into its `ledger`.
    """

    needs_detector = True

    def __init__(self, population: Population) -> None:
        self.ledger = Ledger(population.clients)

    @property
    def suspicion(self) -> np.ndarray:
        """From 0 to 1 for each client."""
        return self.ledger.suspicion

    @suspicion.setter
    def suspicion(self, values: np.ndarray) -> None:
        self.ledger.suspicion = values

    def flag(self, findings: Findings) -> np.ndarray:
        """Which cohorts to leave out of this round."""
        return findings.flagged

    def update(self, cohorts: list[np.ndarray], findings: Findings) -> list[tuple[int, str]]:
        """Learn from a round. Returns the clients to remove, each with the evidence in words.

        From the next round on, a removed client's number belongs to a new client.
        """
        return []

    def holds_back(self, cohorts: list[np.ndarray]) -> np.ndarray:
        """Which cohorts to leave out for their members' past, whatever their means are like."""
        return np.zeros(len(cohorts), dtype=bool)

    def state_dict(self) -> dict[str, Any]:
        """Every attribute that is an array, as lists."""
        return {k: v.tolist() for k, v in vars(self).items() if isinstance(v, np.ndarray)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, values in state.items():
            setattr(self, name, np.array(values, dtype=getattr(self, name).dtype))


class NoDefense(Defense):
    """Keep every cohort."""

    needs_detector = False
