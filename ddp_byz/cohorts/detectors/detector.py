"""The detector: a scorer of cohorts, the gate on its losses, and the alignment score."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from ddp_byz.cohorts.detectors.alignment import Alignment
from ddp_byz.cohorts.detectors.gate import Gate
from ddp_byz.cohorts.detectors.vae import VAE
from ddp_byz.cohorts.rounds import CleanRun, Findings, Round
from ddp_byz.common import specs
from ddp_byz.errors import InputError

DETECTORS: specs.Table = {"vae": VAE}
FORMAT_VERSION = 1  # of a calibration: a change to what one holds or means needs a migration


class Scorer(Protocol):
    """What a user writes. It is built as `Scorer(model, **options)`.

    One that learns also has `fit(clean_run)`, `state_dict()` and `load_state_dict(state)`.
    """

    def score(self, round: Round) -> Any:
        """A loss of 0 or more for each cohort, as a tensor or array. Higher is more suspect."""


class Detector:
    def __init__(self, scorer: Scorer, spec: str, model: nn.Module, file: str | None = None):
        self.scorer, self.spec, self.file = scorer, spec, file
        self.layers = {n: list(p.shape) for n, p in model.named_parameters() if p.requires_grad}
        self.alignment = Alignment()
        self.gate: Gate | None = None

    def calibrate(self, clean_run: CleanRun) -> None:
        """Learn from runs 1, 2, ..., and set the thresholds on run 0, which nothing learns from."""

        def lessons(index: int) -> Iterator[Round]:
            for round in _finite(clean_run(index + 1)):
                self.alignment.learn(round)
                yield round

        self.alignment = Alignment()
        if fit := getattr(self.scorer, "fit", None):
            fit(lessons)
        if not self.alignment.direction.ndim:  # the scorer asked for no rounds
            for _ in lessons(0):
                pass
        losses, readings = [], []
        for round in _finite(clean_run(0)):
            losses.append(self._losses(round))
            readings.append(self.alignment.read(round))
        if not np.isfinite(np.concatenate(losses)).all():
            raise InputError(f"--detector {self.spec} gave a clean cohort a non-finite loss.")
        self.gate = Gate.fit(losses)
        self.alignment.tabulate(readings)

    def examine(self, round: Round) -> Findings:
        losses = self._losses(round)
        flagged, excess, gate = self._calibrated_gate().judge(losses)
        alignment, misaligned = self.alignment.score(round)
        alignment[excess > 1] = np.nan
        return Findings(losses, flagged, excess, alignment, misaligned, gate)

    @torch.no_grad()
    def _losses(self, round: Round) -> np.ndarray:
        losses = torch.as_tensor(self.scorer.score(round)).cpu().double().numpy()
        if losses.shape != (len(round.cohorts),) or (losses < 0).any():
            raise InputError(
                f"--detector {self.spec} must give a loss of 0 or more to each of the "
                f"{len(round.cohorts)} cohorts, not {np.array2string(losses, threshold=6)}."
            )
        finite = round.means.sum(1).isfinite().cpu().numpy() & np.isfinite(losses)
        return np.where(finite, losses, np.inf)

    def _calibrated_gate(self) -> Gate:
        if self.gate is None:
            raise RuntimeError("Call calibrate() or load_state_dict() on the detector first.")
        return self.gate

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "spec": self.spec,
            "layers": self.layers,
            "scorer": getattr(self.scorer, "state_dict", dict)(),
            "gate": dataclasses.asdict(self._calibrated_gate()),
            "alignment": self.alignment.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        way_out = "Leave out calibration= to make a new one."
        if state.get("format_version") != FORMAT_VERSION:
            raise InputError(f"This is not a calibration of format {FORMAT_VERSION}. {way_out}")
        if state["spec"] != self.spec:
            raise InputError(
                f"The calibration is for --detector {state['spec']}, not {self.spec}. {way_out}"
            )
        for name in self.layers | state["layers"]:
            theirs, ours = (layers.get(name, "absent") for layers in (state["layers"], self.layers))
            if theirs != ours:
                raise InputError(
                    f"The calibration was made for another --model: its layer {name} is {theirs}, "
                    f"and this model's is {ours}. {way_out}"
                )
        if load := getattr(self.scorer, "load_state_dict", None):
            load(state["scorer"])
        self.gate = Gate(**state["gate"])
        self.alignment.load_state_dict(state["alignment"])


def find_detector(spec: str) -> Callable[[nn.Module], Detector]:
    """Check a spec without a model. Any detector takes `calibration=PATH`, a saved calibration."""
    name, options = specs.parse(spec)
    file = options.pop("calibration", None)
    spec = specs.canonical(str(specs.Spec(name, options)))
    build = specs.resolve(spec, DETECTORS, "detector", given=["model"])
    learns = hasattr(build.func, "fit")
    for method in ("score", "state_dict", "load_state_dict") if learns else ("score",):
        if not hasattr(build.func, method):
            raise InputError(f"The detector {name} must be a class with a method {method}.")
    return lambda model: Detector(build(model), spec, model, file)


def make_detector(spec: str, model: nn.Module) -> Detector:
    return find_detector(spec)(model)


def _finite(rounds: Iterator[Round]) -> Iterator[Round]:
    for round in rounds:
        if not round.means.square().sum().isfinite():
            raise InputError(
                f"Training diverged in round {round.step} of the attack-free run that calibrates "
                "the detector. Lower --lr."
            )
        yield round
