"""metrics.jsonl is the record of a run, and TensorBoard a view of it."""

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ddp_byz.runs.folder import METRICS, explained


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
    def __init__(self, folder: Path, settings: str, keep_bytes: int) -> None:
        """Lines past `keep_bytes` came after the checkpoint; their steps will be run again."""
        self._path = folder / METRICS
        with explained(self._path):
            self._lines = self._path.open("a+b", buffering=0)
            self._lines.truncate(min(keep_bytes, self._path.stat().st_size))
            for stale in folder.glob("events.out.tfevents.*"):
                stale.unlink()
            name = f"events.out.tfevents.{int(time.time())}.ddp_byz"
            self._events = RecordWriter((folder / name).open("wb", buffering=0))
            self._events.write(Event(file_version="brain.Event:2").SerializeToString())
            self._events.write(_text_event("settings", settings).SerializeToString())
            with self._path.open("rb") as earlier:
                for line in earlier:
                    self._show(json.loads(line))

    def write(self, metrics: dict[str, Any]) -> None:
        metrics = plain(metrics)
        line = json.dumps(metrics).encode() + b"\n"
        with explained(self._path):
            while line:  # a disk that is nearly full takes a part, and then refuses
                line = line[self._lines.write(line) :]
            self._show(metrics)

    def _show(self, metrics: dict[str, Any]) -> None:
        """All of a step's numbers in one event, which is far quicker than one for each."""
        event = Event(wall_time=time.time(), step=metrics["step"])
        for tag, number in _scalars(metrics):
            if tag != "step":
                event.summary.value.add(tag=tag, simple_value=number)
        self._events.write(event.SerializeToString())

    def secure(self) -> int:
        """Put every line on the disk, and return their length for the checkpoint."""
        with explained(self._path):
            os.fsync(self._lines.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _scalars(metrics: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", entry) for key, entry in entries if entry is not None)
        elif value is not None:
            yield name, value


def _text_event(tag: str, text: str) -> Event:
    event = Event(wall_time=time.time())
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    # Indented, Markdown shows it as it is.
    value.tensor.string_val.append("".join(f"    {line}\n" for line in text.splitlines()).encode())
    return event
