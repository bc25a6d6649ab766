"""The attack-free runs that calibrate the detector, made by all ranks as the server asks."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ddp_byz import cohorts
from ddp_byz.common import seeds, specs
from ddp_byz.config.schema import SPECS, Config
from ddp_byz.errors import InputError
from ddp_byz.training.modes import Hierarchical
from ddp_byz.training.task import Task
from ddp_byz.training.trainer import Trainer

ROUNDS = 100
# None of these may shape a calibration, so runs that differ only in them share one.
CLEAN = {"attack": "none", "byzantine": 0, "tolerate": None, "gar": "mean", "defense": "none"}
CLEAN |= {"steps": ROUNDS, "epochs": 1, "schedule": "constant", "log_every": 1, "eval_every": None}


def calibrate(trainer: Trainer, on_round: Callable[[], None] = lambda: None) -> None:
    detector, ranks = trainer.mode.detector, trainer.ranks
    if detector is None:
        return
    config: Config = dataclasses.replace(trainer.config, **CLEAN)  # type: ignore[arg-type]
    runs: dict[int, Trainer] = {}

    def propose(index: int, step: int) -> cohorts.Round | None:
        if step == 0:
            # The same initial weights, but another split, other batches and other shuffles.
            seed = seeds.derive(config.seed, "calibration", index)
            runs[index] = Trainer(
                dataclasses.replace(config, seed=seed), ranks, Task(config, ranks.device)
            )
        else:
            runs[index].apply()
        runs[index].propose(step)
        mode = (runs.pop(index) if step == ROUNDS - 1 else runs[index]).mode
        assert isinstance(mode, Hierarchical)
        return mode.round

    def clean_run(index: int) -> Iterator[cohorts.Round]:
        for step in range(ROUNDS):
            round = propose(*ranks.share((index, step)))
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
        propose(*request)
    ranks.on_root(lead)


def _causes(config: Config) -> dict[str, Any]:
    """What clean runs depend on: the settings, and users' modules, which change under one name."""
    causes = config.decisive()
    for key in SPECS:
        module = specs.parse(causes[key]).name.rpartition(".")[0]
        if file := getattr(sys.modules.get(module), "__file__", None):
            causes[f"{key} source"] = Path(file).read_bytes()
    return causes
