"""Runs on a cluster, through submitit."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from ddp_byz.errors import InputError
from ddp_byz.studies.executors.pool import run_here
from ddp_byz.studies.plan import PlannedRun

DEFAULT_JOBS = 16
DEFAULT_RESOURCES = {"name": "ddp_byz", "timeout_min": 240}
SECONDS_BETWEEN_POLLS, SECONDS_WHILE_SUSPENDED = 2, 60
# Slurm's last states, and those of submitit's local jobs. In any other a job may still go on.
FINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("REVOKED", "TIMEOUT", "FINISHED", "INTERRUPTED"),
)


class ClusterJob(submitit.helpers.Checkpointable):
    """One job's runs, which fill its allocation. Preempted or out of time, it is queued again."""

    def __call__(self, runs: Sequence[PlannedRun], keep: bool) -> None:
        left = [run for run in runs if not run.is_done()]
        for run in left:  # the signal that ended the job's last turn may have killed these
            run.failure.unlink(missing_ok=True)
        run_here(left, keep=keep)


def run_on_cluster(
    runs: Sequence[PlannedRun],
    *,
    cluster: str,
    resources: Mapping[str, Any],
    logs: Path,
    jobs: int | None,
    keep: bool,
    on_end: Callable[[PlannedRun], None],
) -> None:
    """Deal the runs to an array of `jobs` jobs, and wait. An interrupt cancels the array."""
    count = min(jobs or DEFAULT_JOBS, len(runs))
    hands = [list(runs[i::count]) for i in range(count)]
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster)
        executor.update_parameters(**{**DEFAULT_RESOURCES, **resources})
        with executor.batch():
            array = [(executor.submit(ClusterJob(), hand, keep), hand) for hand in hands]
    except (AssertionError, NameError, RuntimeError, ValueError) as error:  # submitit's refusals
        raise InputError(f"Cannot submit to --cluster {cluster}. {error}") from error
    try:
        while array := [(job, hand) for job, hand in array if hand]:
            time.sleep(SECONDS_BETWEEN_POLLS)
            for job, hand in array:
                for run in _ended(job, hand):
                    hand.remove(run)
                    on_end(run)
            # submitit takes a suspended job for a finished one, and stops asking Slurm about it.
            if any(job.done() and not _is_over(job) for job, _ in array):
                time.sleep(SECONDS_WHILE_SUSPENDED)
                array[0][0].watcher.clear()
    finally:
        for job, hand in array:
            if hand:
                job.cancel(check=False)


def _is_over(job: submitit.Job[None]) -> bool:
    return job.done() and (job.paths.result_pickle.exists() or job.state.startswith(FINAL_STATES))


def _ended(job: submitit.Job[None], hand: Sequence[PlannedRun]) -> list[PlannedRun]:
    """The runs that are over. A failure is final only once its job is, which may be requeued."""
    if not _is_over(job):
        return [run for run in hand if run.is_done()]
    for run in hand:
        if not run.is_done() and not run.failure.exists():
            run.record_failure(f"Job {job.job_id} ended before it. See {job.paths.stderr}")
    return list(hand)
