"""The server side of hierarchical mode: cohorts, their detector, and the removal of clients."""

from ddp_byz.cohorts.defenses import DEFENSES, make_defense
from ddp_byz.cohorts.defenses.base import Defense, Population
from ddp_byz.cohorts.detectors.cache import calibrated
from ddp_byz.cohorts.detectors.detector import (
    DETECTORS,
    Detector,
    Scorer,
    find_detector,
    make_detector,
)
from ddp_byz.cohorts.detectors.harm import Rehearsal
from ddp_byz.cohorts.rounds import CleanRun, Findings, Round
from ddp_byz.cohorts.server import Server, Verdict
from ddp_byz.cohorts.shuffle import CohortSizes, draw_cohorts

__all__ = [
    "DEFENSES",
    "DETECTORS",
    "CleanRun",
    "CohortSizes",
    "Defense",
    "Detector",
    "Findings",
    "Population",
    "Rehearsal",
    "Round",
    "Scorer",
    "Server",
    "Verdict",
    "calibrated",
    "draw_cohorts",
    "find_detector",
    "make_defense",
    "make_detector",
]
