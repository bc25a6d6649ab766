"""Runs on a cluster, through submitit."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from ddp_byz.errors import InputError
from ddp_byz.studies.plan import Cell
from ddp_byz.studies.pool import run_here

DEFAULT_JOBS = 16
DEFAULT_RESOURCES = {"name": "ddp_byz", "timeout_min": 240}
SECONDS_BETWEEN_POLLS = 2


class Share(submitit.helpers.Checkpointable):
    """One job's runs, which fill its allocation. Preempted or out of time, it is queued again."""

    def __call__(self, cells: Sequence[Cell], out: Path, keep: bool) -> None:
        left = [cell for cell in cells if not cell.finished(out)]
        for cell in left:  # the signal that ended the job's last turn may have killed these
            cell.failure(out).unlink(missing_ok=True)
        run_here(left, out, keep=keep)


def run_on_cluster(
    cells: Sequence[Cell],
    out: Path,
    *,
    cluster: str,
    resources: Mapping[str, Any],
    jobs: int | None,
    keep: bool,
    on_end: Callable[[Cell], None],
) -> None:
    """Deal the cells to an array of `jobs` jobs, and wait. An interrupt cancels the array."""
    count = min(jobs or DEFAULT_JOBS, len(cells))
    shares = [list(cells[i::count]) for i in range(count)]
    try:
        executor = submitit.AutoExecutor(out / "logs", cluster=cluster)
        executor.update_parameters(**{**DEFAULT_RESOURCES, **resources})
        with executor.batch():
            array = [(executor.submit(Share(), share, out, keep), share) for share in shares]
    except (AssertionError, NameError, RuntimeError, ValueError) as error:  # submitit's refusals
        raise InputError(f"Cannot submit to --cluster {cluster}. {error}") from error
    try:
        while any(share for _, share in array):
            time.sleep(SECONDS_BETWEEN_POLLS)
            for job, share in array:
                for cell in _ended(job, share, out):
                    share.remove(cell)
                    on_end(cell)
    finally:
        for job, share in array:
            if share:
                job.cancel(check=False)


def _ended(job: submitit.Job[None], share: Sequence[Cell], out: Path) -> list[Cell]:
    """The cells that are over. A failure is final only once its job is, which may be requeued."""
    if not share or not job.done():
        return [cell for cell in share if cell.finished(out)]
    for cell in share:
        if not cell.finished(out) and not cell.failure(out).exists():
            cell.record_failure(out, f"Job {job.job_id} ended before it. See {job.paths.stderr}")
    return list(share)
