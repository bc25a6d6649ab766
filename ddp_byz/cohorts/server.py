"""The server's judgement of a round. It sees cohort means and memberships, and nothing else."""

from typing import Any, NamedTuple

import numpy as np

from ddp_byz.cohorts.defenses.base import Defense
from ddp_byz.cohorts.detectors.detector import Detector
from ddp_byz.cohorts.rounds import Round


class Verdict(NamedTuple):
    keep: np.ndarray  # for each cohort: not flagged, over a limit or held back
    flagged: np.ndarray  # for each cohort
    losses: np.ndarray  # for each cohort: infinite if it is not finite, 0 without a detector
    gate: dict[str, float]  # empty without a detector
    suspicion: np.ndarray  # for each client, from 0 to 1, before this round's removals
    removed: list[tuple[int, str]]  # clients, each with the evidence against it


class Server:
    def __init__(self, detector: Detector | None, defense: Defense) -> None:
        if detector is None and defense.needs_detector:
            raise ValueError(f"{type(defense).__name__} needs a detector.")
        self.detector, self.defense = detector, defense

    def judge(self, round: Round) -> Verdict:
        if self.detector is None:
            keep = np.ones(len(round.cohorts), dtype=bool)
            return Verdict(keep, ~keep, np.zeros(len(keep)), {}, self.defense.suspicion.copy(), [])
        findings = self.detector.examine(round)
        flagged = self.defense.flag(findings) | np.isinf(findings.losses)
        # Where most cohorts are attacked, many of them lie below the mean that Algorithm 2 uses.
        keep = ~flagged & (findings.excess <= 1)
        removed = self.defense.update(round.cohorts, findings)
        keep &= ~self.defense.holds_back(round.cohorts)
        suspicion = self.defense.suspicion.copy()
        return Verdict(keep, flagged, findings.losses, findings.gate, suspicion, removed)

    def state_dict(self) -> dict[str, Any]:
        detector = self.detector.state_dict() if self.detector else None
        return {"detector": detector, "defense": self.defense.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.detector:
            self.detector.load_state_dict(state["detector"])
        self.defense.load_state_dict(state["defense"])
