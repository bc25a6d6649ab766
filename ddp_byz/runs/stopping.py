"""Ctrl-C and SIGTERM ask a run to stop after its step, so that it can be saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests(under_torchrun: bool) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether to stop. Ranks also stop if torchrun was killed without them."""
    asked, parent = threading.Event(), os.getppid()
    is_main = threading.current_thread() is threading.main_thread()
    caught = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in caught}
    try:
        yield lambda: asked.is_set() or (under_torchrun and os.getppid() != parent)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
