"""The detector: a scorer of cohorts, the gate on its losses, a length limit, and alignment."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from ddp_byz.cohorts.detectors.alignment import Alignment
from ddp_byz.cohorts.detectors.formats import FORMAT_VERSION, upgraded
from ddp_byz.cohorts.detectors.gate import Gate
from ddp_byz.cohorts.detectors.lengths import LengthLimit
from ddp_byz.cohorts.detectors.vae import VAE
from ddp_byz.cohorts.rounds import CleanRun, Findings, Round
from ddp_byz.common import specs
from ddp_byz.errors import InputError

DETECTORS: specs.Table = {"vae": VAE}


class Scorer(Protocol):
    """What a user writes. It is built as `Scorer(model, **options)`.

    One that learns also has `fit(clean_run)`, `state_dict()` and `load_state_dict(state)`.
    """

    def score(self, round: Round) -> Any:
        """A loss of 0 or more for each cohort, as a tensor or array. Higher is more suspect."""


class Detector:
    """A scorer, with the thresholds around it. Calibrate or load it before it examines a round."""

    gate: Gate
    length_limit: LengthLimit

    def __init__(self, scorer: Scorer, spec: str, model: nn.Module, file: str | None = None):
        self.scorer, self.spec, self.file = scorer, spec, file
        self.layers = {n: list(p.shape) for n, p in model.named_parameters() if p.requires_grad}
        self.alignment = Alignment()
        self.settings: dict[str, Any] = {}  # those of its clean runs that set an update's length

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
        self.gate, self.length_limit = Gate.fit(losses), LengthLimit.fit(readings)
        self.alignment.tabulate(readings)

    def examine(self, round: Round) -> Findings:
        losses, reading = self._losses(round), self.alignment.read(round)
        by_length, limit = self.length_limit.judge(reading)
        flagged, by_loss, gate = self.gate.judge(losses, quiet=not by_length.any())
        excess, gate["length_limit"] = np.maximum(by_loss, by_length), limit
        alignment, misaligned = self.alignment.score(reading)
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

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "spec": self.spec,
            "layers": self.layers,
            "settings": self.settings,
            "scorer": getattr(self.scorer, "state_dict", dict)(),
            "gate": dataclasses.asdict(self.gate),
            "length_limit": dataclasses.asdict(self.length_limit),
            "alignment": self.alignment.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state, way_out = upgraded(state), "Leave out calibration= to make a new one."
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
        for name in self.settings.keys() & state["settings"].keys():
            if (theirs := state["settings"][name]) != self.settings[name]:
                raise InputError(
                    f"The calibration was made with --{name.replace('_', '-')} {theirs}, and this "
                    f"run has {self.settings[name]}, so its updates have other lengths. {way_out}"
                )
        if load := getattr(self.scorer, "load_state_dict", None):
            load(state["scorer"])
        self.gate, self.length_limit = Gate(**state["gate"]), LengthLimit(**state["length_limit"])
        self.settings = state["settings"]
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
