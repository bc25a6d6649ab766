"""The server side of hierarchical mode: cohorts, their detector, and the removal of clients."""

from ddp_byz.cohorts.calibration import calibrated
from ddp_byz.cohorts.defense import Defense, Population
from ddp_byz.cohorts.detector import DETECTORS, Detector, Scorer, find_detector, make_detector
from ddp_byz.cohorts.rounds import CleanRun, Findings, Round
from ddp_byz.cohorts.server import DEFENSES, Server, Verdict, make_defense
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
