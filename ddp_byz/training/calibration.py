"""The attack-free runs that calibrate the detector, made by all ranks as the server asks."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ddp_byz import cohorts
from ddp_byz.cohorts.detectors.cache import LENGTH_SETTINGS
from ddp_byz.common import seeds
from ddp_byz.config.identity import Digests, identity
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.training.assembly import task_of
from ddp_byz.training.trainer import Step, Trainer

ROUNDS = 100
# None of these may shape a calibration, so runs that differ only in them share one.
CLEAN = {"attack": "none", "byzantine": 0, "tolerate": None, "gar": "mean", "defense": "none"}
CLEAN |= {"steps": ROUNDS, "epochs": 1, "schedule": "constant", "log_every": 1, "eval_every": None}
CLEAN |= {"audit": 0, "removed": "replace"}
# The package's code that shapes one.
SOURCES = ("cohorts/detectors/*.py", "cohorts/shuffle.py", "tasks/*.py", "training/*.py")


def calibrate(trainer: Trainer, on_round: Callable[[], None] = lambda: None) -> None:
    """Make the trainer's detector ready, if it has one. Every rank must call it."""
    detector, ranks = trainer.detector, trainer.ranks
    if detector is None:
        return
    config: Config = dataclasses.replace(trainer.config, **CLEAN)  # type: ignore[arg-type]
    runs: dict[int, tuple[Trainer, Step]] = {}

    def decide(index: int, number: int) -> cohorts.Round | None:
        """The round before is applied only now, since the server has been looking at its model."""
        if number == 0:
            # The same initial weights, but another split, other batches and other shuffles.
            other = dataclasses.replace(
                config, seed=seeds.derive(config.seed, "calibration", index)
            )
            run = Trainer(other, ranks, task_of(config, ranks.device))
        else:
            run, before = runs.pop(index)
            run.apply(before)
        step = run.decide(number)
        if number < ROUNDS - 1:
            runs[index] = run, step
        return step.decision.round

    def clean_run(index: int) -> Iterator[cohorts.Round]:
        for number in range(ROUNDS):
            round = decide(*ranks.share((index, number)))
            assert round is not None
            on_round()
            yield round

    def lead() -> None:
        try:
            cohorts.calibrated(detector, _causes(config) | {"device": ranks.device.type}, clean_run)
        except InputError:
            ranks.share(None)
            raise
        ranks.share(None)

    while not ranks.is_root and (request := ranks.share(None)) is not None:
        decide(*request)
    ranks.on_root(lead)


def _causes(config: Config) -> dict[str, Any]:
    """What clean runs depend on: the settings, the data's content, users' code and our own."""
    files = sorted(file for pattern in SOURCES for file in Path(__file__).parents[1].glob(pattern))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    lengths = {name: getattr(config, name) for name in LENGTH_SETTINGS}
    return identity(config) | lengths | {"digests": Digests().of(config), "code": code}
