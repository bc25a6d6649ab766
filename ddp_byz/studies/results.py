"""What became of each run in a folder."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ddp_byz.config.files import read_settings
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.runs.folder import CONFIG, METRICS, SUMMARY
from ddp_byz.studies.plan import PLAN, Cell, read_json, read_plan

Status = Literal["finished", "diverged", "failed", "unfinished", "missing", "not applicable"]
CURVES = ("accuracy", "backdoor_success", "attackers_removed", "honest_removed")
AVERAGED = ("accuracy", "backdoor_success")


@dataclass(frozen=True)
class Run:
    name: str
    config: Config
    status: Status
    cause: str = ""
    summary: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric, then step

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "diverged")


def read_runs(folder: Path, last: int = 1) -> list[Run]:
    """The runs of a sweep's plan or, where there is no plan, all the runs under the folder.

    A finished run's accuracy and backdoor success are the means of its `last` evaluations.
    """
    if (folder / PLAN).exists():
        return [_read_cell(cell, folder, last) for cell in read_plan(folder)]
    runs = [
        _read_run(str(path.parent.relative_to(folder)), _read_config(path), path.parent, last)
        for path in sorted(folder.rglob(CONFIG))
    ]
    if not runs:
        raise InputError(f"There are no runs in {folder}. Give the --out of a sweep or of a run.")
    return runs


def _read_config(path: Path) -> Config:
    return Config.of(**read_settings(path))


def _read_cell(cell: Cell, out: Path, last: int) -> Run:
    if cell.refusal:
        return Run(cell.name, cell.config, "not applicable", cell.refusal)
    if not cell.finished(out) and (cause := cell.cause_of_failure(out)):
        return Run(cell.name, cell.config, "failed", cause)
    return _read_run(cell.name, cell.config, cell.folder(out), last)


def _read_run(name: str, config: Config, folder: Path, last: int) -> Run:
    if not (folder / SUMMARY).exists():
        return Run(name, config, "unfinished" if folder.exists() else "missing")
    summary = read_json(folder / SUMMARY)
    curves = _read_curves(folder / METRICS)
    if last > 1 and summary["status"] == "finished":
        if (count := len(curves["accuracy"])) < last:
            raise InputError(f"--last {last} is more than the {count} evaluations of {folder}.")
        for metric in filter(curves.get, AVERAGED):
            summary[metric] = statistics.fmean([*curves[metric].values()][-last:])
    return Run(name, config, summary["status"], summary=summary, curves=curves)


def _read_curves(path: Path) -> dict[str, dict[int, float]]:
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}. {error}") from error
    return {
        metric: {line["step"]: line[metric] for line in lines if line.get(metric) is not None}
        for metric in CURVES
    }
