"""Real ranks that stay up between tests, since starting them takes seconds."""

import multiprocessing
import os
import traceback
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.nccl_rules import as_under_nccl, check_logs

PATIENCE = 120


def _serve(rank, size, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # tests compare convolutions to float32's precision
    wait = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", wait, size, rank)
    while request := pipe.recv():
        function, arguments, options, as_nccl = request
        try:
            log = []
            with as_under_nccl(log) if as_nccl else nullcontext():
                result = function(*arguments, **options)
            pipe.send(((result, log), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


class RankPool:
    """`pool(function, ...)` runs a module's function on every rank, and lists the results.

    The ranks take NCCL's path through the package and are held to its rules, unless told not to.
    """

    def __init__(self, size, new_folder):
        self.size, self.new_folder, self.processes = size, new_folder, []

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self.new_folder() / "store"
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(self.size)), strict=True)
        for rank, pipe in enumerate(theirs):
            arguments = rank, self.size, store, pipe
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()

    def __call__(self, function, *arguments, as_nccl=True, **options):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments, options, as_nccl))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            results[ready[0] if ready else None], error = (
                ready[0].recv() if ready else (None, "hung")
            )
            if error:
                self.close()  # the others may be stuck in a collective
                raise AssertionError(error)
        check_logs([results[pipe][1] for pipe in self.pipes])
        return [results[pipe][0] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
