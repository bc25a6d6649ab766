"""From a grid file to the checked cells of a sweep."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ddp_byz.config.files import TYPES, check_settings, layered, read_settings, typed
from ddp_byz.config.schema import LOGISTICS, Config
from ddp_byz.errors import BoundError, InputError
from ddp_byz.runs.loop import check
from ddp_byz.studies.plan import Cell, run_name

MAX_RUNS = 100_000


def read_grid(path: Path, overrides: Mapping[str, Any] | None = None) -> list[Cell]:
    """Each distinct run of the file, once. `overrides` win over its settings and its grid."""
    base = read_settings(path, extra=["grid"])
    grid = base.pop("grid", None)
    overrides = overrides or {}
    grids = [
        _axes(part, path, overrides)
        for part in (grid if isinstance(grid, list) and grid else [grid])
    ]
    size = sum(math.prod(map(len, axes.values())) for axes in grids)
    if size > MAX_RUNS:
        raise InputError(
            f"{path}: the grid has {size:,} runs, and {MAX_RUNS:,} is the limit. Split it."
        )

    refusal = cache(_refusal)
    cells: dict[str, Cell] = {}
    for axes in grids:
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            try:
                config = Config.of(**layered(base | point, overrides))
                cell = Cell(config, run_name(config), refusal(replace(config, seed=0)))
            except InputError as error:
                place = ", ".join(f"{key} {value}" for key, value in point.items())
                raise InputError(f"{path}: in the run with {place}: {error}") from error
            cells.setdefault(cell.name, cell)
    if all(cell.refusal for cell in cells.values()):
        raise InputError(f"{path}: no run of the grid is applicable. {cell.refusal}")
    return list(cells.values())


def _axes(grid: Any, path: Path, overrides: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grid, dict) or not grid:
        raise InputError(
            f"{path}: the grid is missing or empty. Under `grid:`, map settings to lists, "
            "as in `gar: [mean, krum]`."
        )
    axes = {}
    for name, values in check_settings(grid, f"{path}: grid", extra=TYPES).items():
        if values in (None, []):
            raise InputError(f"{path}: grid: {name} has no values.")
        values = values if isinstance(values, list) else [values]
        if name in LOGISTICS and len(values) > 1:
            raise InputError(f"{path}: grid: {name} does not change a result. Give it one value.")
        if split := next((value for value in values if re.match(r"[\w -]+=", str(value))), None):
            raise InputError(
                f"{path}: grid: {split!r} was cut from a spec at its comma. Put the spec in quotes."
            )
        try:
            axes[name] = [typed(name, value, label=name) for value in values]
        except InputError as error:
            raise InputError(f"{path}: grid: {error}") from error
    return {name: values for name, values in axes.items() if name not in overrides}


def _refusal(config: Config) -> str | None:
    try:
        check(config)
    except BoundError as error:
        return str(error)
    return None
