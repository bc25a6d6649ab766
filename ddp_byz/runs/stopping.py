"""Ctrl-C, SIGTERM and SIGHUP ask a run to stop after its step, so that it can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(launcher: int | None) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether to stop, which also holds once the process `launcher` has died."""
    asked = threading.Event()
    caught = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and nohup asks that it be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        caught.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        caught = []
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in caught}
    try:
        yield lambda: asked.is_set() or launcher not in (None, os.getppid())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
