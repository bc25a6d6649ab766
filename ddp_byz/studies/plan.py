"""A sweep's plan, and where each of its runs is kept."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.runs.folder import SUMMARY

PLAN = "sweep.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Cell:
    """One run of a grid. `refusal` is the bound that it breaks, if it is not applicable."""

    config: Config
    name: str
    refusal: str | None = None

    def folder(self, out: Path) -> Path:
        return out / "runs" / self.name

    def failure(self, out: Path) -> Path:
        return out / f"failed-{self.name}.txt"

    def record_failure(self, out: Path, cause: str, details: str = "") -> None:
        self.failure(out).write_text(f"{' '.join(cause.split())}\n\n{details}", encoding="utf-8")

    def cause_of_failure(self, out: Path) -> str | None:
        path = self.failure(out)
        return path.read_text(encoding="utf-8").partition("\n")[0] if path.exists() else None

    def finished(self, out: Path) -> bool:
        return (self.folder(out) / SUMMARY).exists()


def run_name(config: Config) -> str:
    """The digest covers all that decides the result, so a stale run is never reused."""
    settings = json.dumps(config.decisive(), sort_keys=True)
    digest = hashlib.blake2b(settings.encode(), digest_size=6).hexdigest()
    rule = config.defense if config.mode == "hierarchical" else config.gar
    return f"{slug(rule)}-{slug(config.attack)}-seed{config.seed}-{digest}"


def varying(configs: Iterable[Config]) -> list[str]:
    """The decisive settings in which some of the configs differ."""
    first, *others = map(Config.decisive, configs)
    return [key for key in first if any(other[key] != first[key] for other in others)]


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[:48].strip("_")


def write_plan(cells: Sequence[Cell], out: Path) -> None:
    shared = vars(cells[0].config)
    entries = [
        {
            "name": cell.name,
            "settings": {k: v for k, v in vars(cell.config).items() if v != shared[k]},
            "refusal": cell.refusal,
        }
        for cell in cells
    ]
    plan = {"format_version": FORMAT_VERSION, "shared": shared, "cells": entries}
    draft = out / f"{PLAN}.tmp"
    draft.write_text(json.dumps(plan), encoding="utf-8")
    draft.replace(out / PLAN)


def read_plan(out: Path) -> list[Cell]:
    plan = read_json(out / PLAN)
    if plan.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{out / PLAN} is not a plan of format {FORMAT_VERSION}. Sweep again.")
    return [
        Cell(Config(**plan["shared"] | entry["settings"]), entry["name"], entry["refusal"])
        for entry in plan["cells"]
    ]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}. {error}") from error
