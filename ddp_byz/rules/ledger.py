"""The one record of who misbehaves."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

MEMORY = 0.98  # a rejection counts half after 34 more steps


class Removal(NamedTuple):
    place: int
    worker: int  # the lasting id
    step: int
    evidence: str


class Ledger:
    """What is known against the workers. It holds evidence, and never the truth.

    Evidence comes from rows of one worker, which a rule rejects, or from rows of many: cohorts.
    """

    def __init__(self, workers: int) -> None:
        self.ids = np.arange(workers)  # the lasting id in each place
        self.suspicion = np.zeros(workers)  # of the worker in each place, from 0 to 1
        self.removals: list[Removal] = []
        self._steps = 0.0  # behind the suspicion, each counted less as it ages
        # One entry for each remembered cohort, oldest first. Members are ids, padded with -1.
        self.members = np.zeros((0, 0), dtype=int)
        self.rounds = np.zeros(0, dtype=int)
        self.readings: dict[str, np.ndarray] = {}

    def note_rejections(self, rejected: np.ndarray) -> None:
        """Keep each worker's suspicion at the share of recent steps that rejected it."""
        if not rejected.all():  # an overflow on every rank says nothing about any
            self._steps = MEMORY * self._steps + 1
            self.suspicion = self.suspicion + (rejected - self.suspicion) / self._steps

    def note_cohorts(self, cohorts: list[np.ndarray], memory: int, **readings: np.ndarray) -> None:
        """Remember a round's cohorts and a number or more for each: about `memory` per worker."""
        old, width = self.members.shape
        members = np.full((old + len(cohorts), max(width, *map(len, cohorts))), -1)
        members[:old, :width] = self.members
        for row, cohort in zip(members[old:], cohorts, strict=True):
            row[: len(cohort)] = self.ids[cohort]
        kept = np.cumsum((members >= 0).sum(1)[::-1])[::-1] <= memory * len(self.ids)
        now = np.full(len(cohorts), self.rounds.max(initial=-1) + 1)
        self.members, self.rounds = members[kept], np.append(self.rounds, now)[kept]
        for name, values in readings.items():
            self.readings[name] = np.append(self.readings.get(name, []), values)[kept]

    def remove(self, place: int, step: int, evidence: str) -> None:
        """The place goes to a new worker. The old id stays with its cohorts, to explain them."""
        self.removals.append(Removal(int(place), int(self.ids[place]), step, evidence))
        self.ids = self.ids.copy()  # the step's context keeps the old ones
        self.ids[place] += len(self.ids)
        self.suspicion[place] = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "suspicion": self.suspicion.tolist(),
            "steps": self._steps,
            "removals": [[r.place, r.step, r.evidence] for r in self.removals],
            "members": self.members.tolist(),
            "rounds": self.rounds.tolist(),
            "readings": {name: values.tolist() for name, values in self.readings.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Entries that the state lacks start empty. So does a ledger of other workers."""
        Ledger.__init__(self, len(self.ids))
        if len(state.get("suspicion", ())) != len(self.ids):
            return
        for removal in state.get("removals", []):
            self.remove(*removal)
        self.suspicion, self._steps = np.array(state["suspicion"]), state.get("steps", 0.0)
        if state.get("members"):
            self.members, self.rounds = np.array(state["members"]), np.array(state["rounds"])
            self.readings = {name: np.array(values) for name, values in state["readings"].items()}
