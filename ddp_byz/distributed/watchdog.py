"""Threads that end a rank which waits in vain.

A rank that waits for a GPU stream or for NCCL's set-up runs no Python, so neither an exception nor
a signal handler can end it. Its other threads still run.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch.distributed as dist

from ddp_byz.distributed.failures import FAILED, tell

TICK_SECONDS = 0.25
EXIT_SECONDS = 3  # for a failed rank to exit first, so that torchrun reports its own status


class Watchdog:
    """Ends this process once a rank has failed, or has been silent for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._name = timeout, f"Rank {os.environ['RANK']}"
        self._silence, self._since_failure, self._calls_answered = 0.0, 0.0, 0

    def counting(self) -> AbstractContextManager[None]:
        """In this block, silence is counted. Only `roll_calls` breaks it."""
        return _at_each_tick(self._count)

    def roll_calls(self, store: dist.Store, size: int) -> AbstractContextManager[None]:
        """In this block, the ranks answer one roll call after another, however long a step is."""
        return _at_each_tick(lambda: self._answer(store, size))

    def _count(self) -> None:
        self._silence += TICK_SECONDS  # not by the clock, which runs on while a job is suspended
        if self._silence > self._timeout:
            tell(f"{self._name} waited {self._timeout:g} s (--timeout) for a rank that is silent.")
            os._exit(1)

    def _answer(self, store: dist.Store, size: int) -> None:
        self._since_failure += TICK_SECONDS * store.check([FAILED])
        if self._since_failure > EXIT_SECONDS:
            tell(f"{self._name} was still busy when the job failed.", store)
            os._exit(1)
        if store.add("answers", 0) >= self._calls_answered * size:  # all have answered the last
            store.add("answers", 1)
            self._silence, self._calls_answered = 0.0, self._calls_answered + 1


@contextmanager
def _at_each_tick(action: Callable[[], None]) -> Iterator[None]:
    def repeat() -> None:
        with suppress(dist.DistError):  # a store that is gone counts as silence
            while not done.wait(TICK_SECONDS):
                action()

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
