"""A sweep's plan: which runs it has, and where each is kept."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ddp_byz import tasks
from ddp_byz.common.files import atomic_write
from ddp_byz.config import format_1
from ddp_byz.config.files import read_settings
from ddp_byz.config.identity import Digests
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.rules.earlier_defaults import as_in_format_1
from ddp_byz.runs.digests import check_same_data, read_digests
from ddp_byz.runs.folder import CONFIG
from ddp_byz.studies.grid import Cell
from ddp_byz.studies.names import format_1_name, run_name
from ddp_byz.studies.outcome import DamagedRun, read_outcome

PLAN, RUNS = "sweep.json", "runs"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class PlannedRun:
    """A cell of the grid, in its folder, with the digests of its data and code."""

    config: Config
    folder: Path
    refusal: str | None = None
    digests: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def failure(self) -> Path:
        return self.folder.parents[1] / f"failed-{self.folder.name}.txt"

    def record_failure(self, cause: str, details: str = "") -> None:
        with atomic_write(self.failure) as file:
            file.write(f"{' '.join(cause.split())}\n\n{details}".encode(errors="replace"))

    def cause_of_failure(self) -> str | None:
        if not self.failure.exists():
            return None
        return self.failure.read_text("utf-8", errors="replace").partition("\n")[0]

    def is_done(self) -> bool:
        try:
            return read_outcome(self.folder) is not None
        except DamagedRun:
            return False


class Plan(NamedTuple):
    runs: list[PlannedRun]
    # Rules that ran here in format 1. They keep its defaults, so that added seeds are comparable.
    format_1_rules: Sequence[str] = ()


class UnreadablePlan(InputError):
    """The plan is missing or damaged, and the next sweep writes it again."""


def make_plan(cells: Sequence[Cell], out: Path) -> Plan:
    """Give each cell its folder in `out`. This loads every dataset, and writes nothing."""
    folder = out.resolve() / RUNS
    earlier = {c.config: path for c in cells if (path := folder / format_1_name(c.config)).exists()}
    rules = {config.gar for config in earlier}
    with suppress(UnreadablePlan):
        rules.update(read_plan(out).format_1_rules)
    tasks.load_dataset.cache_clear()  # its files may have changed
    digests, runs = Digests(), {}
    for config, refusal in cells:
        place, as_stored = earlier.get(config), Config(**format_1.migrate(vars(config)))
        if place and not _is_current(place, as_stored, digests):
            place = None
        if config.gar in rules:
            config = as_stored if place else replace(config, gar=as_stored.gar)
        name = run_name(config, digests.of(config))
        if place or name not in runs:  # a rule may be there with its earlier default written out
            runs[name] = PlannedRun(config, place or folder / name, refusal, digests.of(config))
    tasks.load_dataset.cache_clear()  # only the jobs need the data
    return Plan(list(runs.values()), sorted(gar for gar in rules if as_in_format_1(gar) != gar))


def _is_current(folder: Path, config: Config, digests: Digests) -> bool:
    """Whether a run of format 1, whose name covers its settings alone, had this data and code."""
    try:
        if recorded := read_digests(folder):
            return recorded == digests.of(config)
        check_same_data(folder, Config.of(**read_settings(folder / CONFIG)), config, digests)
        return True
    except InputError:  # or it is damaged; either way the run is made again under a new name
        return False


def write_plan(plan: Plan, out: Path) -> None:
    shared = vars(plan.runs[0].config)
    cells = [
        {
            "name": run.folder.name,
            "settings": {k: v for k, v in vars(run.config).items() if v != shared[k]},
            "refusal": run.refusal,
            "digests": run.digests,
        }
        for run in plan.runs
    ]
    contents = {"format_version": FORMAT_VERSION, "format_1_rules": plan.format_1_rules}
    with atomic_write(out / PLAN) as file:
        file.write(json.dumps(contents | {"shared": shared, "cells": cells}).encode())


def read_plan(out: Path) -> Plan:
    try:
        plan = json.loads((out / PLAN).read_bytes())
        if (version := plan["format_version"]) <= FORMAT_VERSION:
            runs, rules = [], plan.get("format_1_rules", [])
            for cell in plan["cells"]:
                settings, folder = plan["shared"] | cell["settings"], out / RUNS / cell["name"]
                if version == 1:
                    rules.append(settings["gar"])
                    settings = format_1.migrate(settings)
                digests = cell.get("digests", {})
                runs.append(PlannedRun(Config(**settings), folder, cell["refusal"], digests))
            return Plan(runs, rules)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UnreadablePlan(f"{out / PLAN} is damaged. Sweep again to restore it.") from error
    raise InputError(f"{out / PLAN} has format version {version}: upgrade ddp_byz to open it.")
