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
from pathlib import Path

import numba
import torch

from ddp_byz.errors import InputError
from ddp_byz.studies.plan import Cell

# One small model leaves a GPU idle between its kernels.
JOBS_PER_GPU = 4
SECONDS_TO_SAVE = 60


class Runner:
    """The sweep's end of a process that runs `ddp_byz.studies.runner`."""

    def __init__(self, gpu: int | None, threads: int) -> None:
        self.gpu = gpu
        self.pipe, theirs = Pipe()
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "ddp_byz.studies.runner", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches the sweep alone, which passes on one SIGTERM
            )

    def start(self, cell: Cell, out: Path, keep: bool) -> None:
        self.cell = cell
        with contextlib.suppress(ConnectionError):  # `collect` reports a death
            self.pipe.send((cell, out, self.gpu, keep))

    def collect(self, out: Path) -> bool:
        """Take the answer for the run, and say whether the process is fit for another."""
        try:
            self.pipe.recv()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            self.cell.record_failure(out, f"The run's process died: {cause}.")
            return False
        # An error can leave a CUDA context unusable.
        return self.gpu is None or self.cell.finished(out)


def run_here(
    cells: Sequence[Cell],
    out: Path,
    *,
    jobs: int | None = None,
    keep: bool = False,
    on_end: Callable[[Cell], None] = lambda cell: None,
) -> None:
    """Run the cells, `jobs` at a time. On an interrupt, those under way are saved."""
    # The cores that this process may use, which under Slurm are fewer than the machine has.
    cores = numba.config.NUMBA_DEFAULT_NUM_THREADS  # type: ignore[attr-defined]
    devices = {cell.config.device for cell in cells}
    gpus = 0 if devices == {"cpu"} else torch.cuda.device_count()
    if "cuda" in devices and not gpus:
        raise InputError("The grid asks for cuda, but torch finds no GPU. Add --set device=cpu.")
    jobs = min(jobs or min(cores, JOBS_PER_GPU * gpus or cores), len(cells))
    waiting = deque(cells)
    busy: list[Runner] = []

    def add_runner(gpu: int | None) -> None:
        busy.append(Runner(gpu, threads=max(1, cores // jobs)))
        busy[-1].start(waiting.popleft(), out, keep)

    try:
        for job in range(jobs):
            add_runner(job % gpus if gpus else None)
        while busy:
            ready = wait([runner.pipe for runner in busy])
            runner = next(runner for runner in busy if runner.pipe in ready)
            fit = runner.collect(out)
            on_end(runner.cell)
            if fit and waiting:
                runner.start(waiting.popleft(), out, keep)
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
