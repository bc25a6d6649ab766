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

from ddp_byz.common.ranges import Range
from ddp_byz.errors import InputError, Stopped
from ddp_byz.runs.digests import DIGESTS, write_digests
from ddp_byz.studies.executors.pool import run_here
from ddp_byz.studies.grid import Cell
from ddp_byz.studies.outcome import DamagedRun, read_outcome
from ddp_byz.studies.plan import Plan, PlannedRun, make_plan, write_plan
from ddp_byz.training.calibration import CLEAN


def sweep(
    cells: Sequence[Cell],
    out: Path,
    *,
    jobs: int | None = None,
    keep: bool = False,
    cluster: str | None = None,
    resources: Mapping[str, Any] | None = None,
) -> list[PlannedRun]:
    """Make the applicable runs that are not done in `out`, and return those that failed.

    Args:
        cells: A grid, from `read_grid`.
        out: The sweep's folder.
        jobs: Runs at a time or, on a cluster, the number of its jobs.
        keep: Keep the checkpoints, calibrations and TensorBoard logs of finished runs.
        cluster: "slurm", or "local" for a trial; by default, this machine's own processes.
        resources: submitit's parameters for each of the cluster's jobs.

    Example: `sweep(read_grid(Path("grid.yaml")), Path("runs/study"), jobs=2)`.
    """
    Range(at_least=1).check("--jobs", jobs)
    execute = _executor(cluster, resources or {}, logs=out.resolve() / "logs")
    start = time.monotonic()
    with _locked(out):
        plan = make_plan(cells, out)
        pending = survey(plan)
        _prepare(plan, pending, out)
        if not pending:
            return []
        try:
            with _progress_bar(len(pending)) as on_end:
                execute(pending, jobs=jobs, keep=keep, on_end=on_end)
        except KeyboardInterrupt:
            left = sum(not run.is_done() for run in pending)
            raise Stopped(f"Stopped with {left:,} to run. The same command goes on.") from None
    failed = [run for run in pending if not run.is_done()]
    seconds = time.monotonic() - start
    print(f"{len(pending) - len(failed):,} ran and {len(failed):,} failed, in {seconds:,.0f} s.")
    _list_failures(failed)
    return failed


def survey(plan: Plan) -> list[PlannedRun]:
    """Say where the sweep stands, and return the runs to make."""
    refusals = [run.refusal for run in plan.runs if run.refusal]
    pending = [run for run in plan.runs if not run.refusal and not run.is_done()]
    done = len(plan.runs) - len(refusals) - len(pending)
    print(
        f"The grid has {len(plan.runs):,} runs: {len(pending):,} to run, {done:,} done, "
        f"{len(refusals):,} not applicable.",
        *(f"Not applicable: {refusal}" for refusal in dict.fromkeys(refusals)),
        *(
            f"As in this folder's first runs, {spec} runs with {key}={value}."
            for spec, settings in plan.meanings.items()
            for key, value in settings.items()
        ),
        sep="\n",
        flush=True,
    )
    return _in_order(pending)


def _prepare(plan: Plan, pending: Sequence[PlannedRun], out: Path) -> None:
    write_plan(plan, out)
    for run in pending:
        run.failure.unlink(missing_ok=True)
        try:
            read_outcome(run.folder)
        except DamagedRun as error:
            aside = out / "damaged" / f"{run.folder.name}-{time.time_ns()}"
            aside.parent.mkdir(exist_ok=True)
            run.folder.rename(aside)
            print(f"{error} The run is made again; its files are now in {aside}.")
    for run in plan.runs:  # so that a later change is noticed in runs of format 1 too
        if run.folder.exists() and not (run.folder / DIGESTS).exists():
            write_digests(run.folder, run.digests)


def _in_order(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """By seed, so that a sweep that is cut short has whole tables.

    Before those comes one run for each calibration, or many jobs would make the same one at once.
    """
    runs = sorted(runs, key=lambda run: run.config.seed)
    calibrators: dict[tuple[Any, ...], PlannedRun] = {}
    for run in runs:
        if run.config.mode == "hierarchical" and run.config.defense != "none":
            calibrators.setdefault(tuple((vars(run.config) | CLEAN).values()), run)
    return list(dict.fromkeys([*calibrators.values(), *runs]))


def _executor(cluster: str | None, resources: Mapping[str, Any], logs: Path) -> Callable[..., None]:
    if cluster is None:
        if resources:
            raise InputError("--resources are asked of a cluster. Add --cluster slurm.")
        return run_here
    try:
        from ddp_byz.studies.executors.cluster import run_on_cluster
    except ModuleNotFoundError as error:
        raise InputError("--cluster needs submitit: pip install submitit") from error
    return partial(run_on_cluster, cluster=cluster, resources=resources, logs=logs)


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
def _progress_bar(total: int) -> Iterator[Callable[[PlannedRun], None]]:
    failures = 0
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    ) as bar:
        task = bar.add_task("Runs", total=total)

        def on_end(run: PlannedRun) -> None:
            nonlocal failures
            if not run.is_done():
                failures += 1
                bar.update(task, description=f"Runs [red]({failures:,} failed)")
            bar.advance(task)

        yield on_end


def _list_failures(failed: Sequence[PlannedRun]) -> None:
    by_cause = defaultdict(list)
    for run in failed:
        by_cause[run.cause_of_failure()].append(run)
    for cause, runs in by_cause.items():
        print(f"{len(runs):,} failed: {cause}\n  see {runs[0].failure}", file=sys.stderr)
