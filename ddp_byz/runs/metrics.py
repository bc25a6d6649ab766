"""metrics.jsonl is the record of a run, and TensorBoard a view of it."""

import json
import math
import os
import sys
import textwrap
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import summary_pb2
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard.summary import text

from ddp_byz.common.files import atomic_write
from ddp_byz.errors import writing

EVIDENCE = ("left_out", "removed")  # metrics that give workers, each with a reason in words


def plain(value: Any) -> Any:
    """As valid JSON can hold it: numbers that are not finite become None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsLog:
    """The metrics of a run that goes on after `step`, when they were `length` bytes long."""

    def __init__(self, path: Path, settings: str, step: int, length: int) -> None:
        self._path = path
        with writing(path), ExitStack() as opened:
            earlier = _rewind(path, step, length)
            self._lines = opened.enter_context(path.open("ab", buffering=0))
            for stale in path.parent.glob("events.out.tfevents.*.ddp_byz"):
                stale.unlink()
            opened.callback(setattr, threading, "excepthook", threading.excepthook)
            threading.excepthook = _without_the_boards_errors(threading.excepthook)
            self._board = FileWriter(path.parent.absolute(), filename_suffix=".ddp_byz")
            opened.callback(self._board.close)
            # Indented, Markdown shows it as it is.
            self._board.add_summary(text("settings", textwrap.indent(settings, "    ")))
            for line in earlier:
                self._show(json.loads(line))
            self._opened = opened.pop_all()

    def write(self, metrics: dict[str, Any]) -> None:
        metrics = plain(metrics)
        line = json.dumps(metrics).encode() + b"\n"
        with writing(self._path):
            while line:  # a disk that is nearly full takes a part, and then refuses
                line = line[self._lines.write(line) :]
            self._show(metrics)

    def _show(self, metrics: dict[str, Any]) -> None:
        """All of a step's numbers in one event, which is far quicker than one for each."""
        numbers = summary_pb2.Summary()
        for tag, number in _scalars(metrics):
            numbers.value.add(tag=tag, simple_value=number)
        self._board.add_summary(numbers, metrics["step"])
        for name in EVIDENCE:
            lines = [f"    worker {place}: {why}" for place, why in metrics.get(name, {}).items()]
            if lines:
                self._board.add_summary(text(f"{name}/evidence", "\n".join(lines)), metrics["step"])

    def secure(self) -> int:
        """Put every line on the disk, and return their length for the checkpoint."""
        with writing(self._path):
            os.fsync(self._lines.fileno())
            self._board.flush()
        return self._lines.tell()

    def close(self) -> None:
        self._opened.close()


def _rewind(path: Path, step: int, length: int) -> list[bytes]:
    """Leave the whole lines up to `step` in the file, and return them. Later ones are run again."""
    found = path.read_bytes() if path.exists() else b""
    lines = [line + b"\n" for line in found.splitlines() if _step_of(line) <= step]
    kept = b"".join(lines)
    if len(kept) < length:
        state = "is empty" if path.exists() else "is missing"
        if found:
            copy = path.with_name(f"{path.name}.{zlib.crc32(found):08x}.damaged")
            copy.write_bytes(found)
            state = f"is damaged, and was copied to {copy.name}"
        loss = f"The run goes on with {len(lines)} of its lines up to step {step}"
        print(f"{path} {state}. {loss}; the others are lost.", file=sys.stderr, flush=True)
    if kept != found:
        with atomic_write(path) as file:
            file.write(kept)
    return lines


def _step_of(line: bytes) -> float:
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(line)["step"])
    return math.inf  # of a damaged line, which is thus never kept


def _scalars(metrics: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if name in EVIDENCE:
            yield f"{name}/count", len(value)
        elif isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", entry) for key, entry in entries if entry is not None)
        elif value is not None and name != "step":
            yield name, value


def _without_the_boards_errors(hook: Any) -> Any:
    """TensorBoard's thread prints a traceback on a full disk, and hands us the error as well."""
    return lambda failure: (
        type(failure.thread).__module__.startswith("tensorboard.") or hook(failure)
    )
