"""Bring a folder up to date with a grid."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from ddp_byz.errors import InputError, Stopped, check_range
from ddp_byz.studies.plan import Cell, write_plan
from ddp_byz.studies.pool import run_here
from ddp_byz.training.calibration import CLEAN


def sweep(
    cells: Sequence[Cell],
    out: Path,
    *,
    jobs: int | None = None,
    keep: bool = False,
    cluster: str | None = None,
    resources: Mapping[str, Any] | None = None,
) -> list[Cell]:
    """Run the applicable cells that are not finished in `out`, and return those that failed."""
    check_range("--jobs", jobs, at_least=1)
    execute = _executor(cluster, resources or {})
    start = time.monotonic()
    with _locked(out):
        write_plan(cells, out)
        pending = survey(cells, out)
        for cell in pending:
            cell.failure(out).unlink(missing_ok=True)
        if not pending:
            return []
        try:
            with _progress_bar(len(pending), out) as on_end:
                execute(pending, out.resolve(), jobs=jobs, keep=keep, on_end=on_end)
        except KeyboardInterrupt:
            left = sum(not cell.finished(out) for cell in pending)
            raise Stopped(f"Stopped with {left:,} to run. The same command goes on.") from None
    failed = [cell for cell in pending if not cell.finished(out)]
    seconds = time.monotonic() - start
    print(f"{len(pending) - len(failed):,} ran and {len(failed):,} failed, in {seconds:,.0f} s.")
    _list_failures(failed, out)
    return failed


def survey(cells: Sequence[Cell], out: Path) -> list[Cell]:
    """Say where the sweep stands, and return the cells to run."""
    refusals = [cell.refusal for cell in cells if cell.refusal]
    pending = [cell for cell in cells if not cell.refusal and not cell.finished(out)]
    done = len(cells) - len(refusals) - len(pending)
    print(
        f"The grid has {len(cells):,} runs: {len(pending):,} to run, {done:,} done, "
        f"{len(refusals):,} not applicable.",
        flush=True,
    )
    for refusal in dict.fromkeys(refusals):
        print(f"Not applicable: {refusal}")
    return _in_order(pending)


def _in_order(cells: Sequence[Cell]) -> list[Cell]:
    """By seed, so that a sweep that is cut short has whole tables.

    Before those comes one run for each calibration, or many jobs would make the same one at once.
    """
    cells = sorted(cells, key=lambda cell: cell.config.seed)
    calibrators: dict[tuple[Any, ...], Cell] = {}
    for cell in cells:
        if cell.config.mode == "hierarchical" and cell.config.defense != "none":
            calibrators.setdefault(tuple((vars(cell.config) | CLEAN).values()), cell)
    return list(dict.fromkeys([*calibrators.values(), *cells]))


def _executor(cluster: str | None, resources: Mapping[str, Any]) -> Callable[..., None]:
    if cluster is None:
        if resources:
            raise InputError("--resources are asked of a cluster. Add --cluster slurm.")
        return run_here
    try:
        from ddp_byz.studies.cluster import run_on_cluster
    except ModuleNotFoundError as error:
        raise InputError("--cluster needs submitit: pip install submitit") from error
    return partial(run_on_cluster, cluster=cluster, resources=resources)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    lock = filelock.FileLock(out / "sweep.lock", blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        held = lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another sweep is running in {out}. Wait, or change --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write in --out {out}: {error.strerror}.") from error
    with held:
        yield


@contextmanager
def _progress_bar(total: int, out: Path) -> Iterator[Callable[[Cell], None]]:
    failures = 0
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    ) as bar:
        task = bar.add_task("Runs", total=total)

        def on_end(cell: Cell) -> None:
            nonlocal failures
            if not cell.finished(out):
                failures += 1
                bar.update(task, description=f"Runs [red]({failures:,} failed)")
            bar.advance(task)

        yield on_end


def _list_failures(failed: Sequence[Cell], out: Path) -> None:
    by_cause = defaultdict(list)
    for cell in failed:
        by_cause[cell.cause_of_failure(out)].append(cell)
    for cause, cells in by_cause.items():
        print(f"{len(cells):,} failed: {cause}\n  see {cells[0].failure(out)}", file=sys.stderr)
