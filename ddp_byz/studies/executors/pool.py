"""Runs on this machine's cores or GPUs.

The standard library's pools give up, or hang, when one of their processes dies.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait

import torch

from ddp_byz.errors import InputError
from ddp_byz.studies.plan import PlannedRun

# One small model leaves a GPU idle between its kernels.
JOBS_PER_GPU = 4
SECONDS_TO_SAVE = 60


class Runner:
    """The sweep's end of a process that runs `ddp_byz.studies.executors.runner`."""

    def __init__(self, gpu: int | None, threads: int) -> None:
        self.gpu = gpu
        self.pipe, theirs = Pipe()
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "ddp_byz.studies.executors.runner", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the sweep alone, which passes on one SIGTERM
            )

    def start(self, run: PlannedRun, keep: bool) -> None:
        self.run = run
        with contextlib.suppress(ConnectionError):  # `collect` reports a death
            self.pipe.send((run, self.gpu, keep))

    def collect(self) -> bool:
        """Take the answer for the run, and say whether the process is fit for another."""
        try:
            self.pipe.recv()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            self.run.record_failure(f"The run's process died: {cause}.")
            return False
        # An error can leave a CUDA context unusable.
        return self.gpu is None or self.run.is_done()


def run_here(
    runs: Sequence[PlannedRun],
    *,
    jobs: int | None = None,
    keep: bool = False,
    on_end: Callable[[PlannedRun], None] = lambda run: None,
) -> None:
    """Make the runs, `jobs` at a time. On an interrupt, those under way are saved."""
    # Under Slurm this process may use fewer cores than the machine has.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    devices = {run.config.device for run in runs}
    gpus = 0 if devices == {"cpu"} else torch.cuda.device_count()
    if "cuda" in devices and not gpus:
        raise InputError("The grid asks for cuda, but torch finds no GPU. Add --set device=cpu.")
    jobs = min(jobs or min(cores, JOBS_PER_GPU * gpus or cores), len(runs))
    waiting = deque(runs)
    busy: list[Runner] = []

    def add_runner(gpu: int | None) -> None:
        busy.append(Runner(gpu, threads=max(1, cores // jobs)))
        busy[-1].start(waiting.popleft(), keep)

    try:
        for job in range(jobs):
            add_runner(job % gpus if gpus else None)
        while busy:
            ready = wait([runner.pipe for runner in busy])
            runner = next(runner for runner in busy if runner.pipe in ready)
            fit = runner.collect()
            on_end(runner.run)
            if fit and waiting:
                runner.start(waiting.popleft(), keep)
                continue
            _stop([runner])
            busy.remove(runner)
            if waiting:
                add_runner(runner.gpu)
    finally:
        _stop(busy)


def _stop(runners: Sequence[Runner]) -> None:
    """Let the runners save. Those that take too long, or meet a second Ctrl-C, are killed."""
    for runner in runners:
        runner.pipe.close()
        runner.process.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for runner in runners:
                runner.process.wait(SECONDS_TO_SAVE)
    finally:
        for runner in runners:
            runner.process.kill()
            runner.process.wait()
