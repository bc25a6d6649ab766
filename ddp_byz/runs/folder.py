"""A run's folder: who may use it, and files that are either whole or absent."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from ddp_byz.config.files import dump_config, read_settings
from ddp_byz.config.schema import LOGISTICS, Config, flag
from ddp_byz.errors import InputError

FORMAT_VERSION = 1
RUNS = Path("runs")
FILES = CONFIG, METRICS, CHECKPOINT, SUMMARY = (
    *("config.yaml", "metrics.jsonl", "checkpoint.pt", "summary.json"),
)
CALIBRATION, JOB, LOCK = "calibration.pt", ".job", ".lock"
MAY_CHANGE = (*LOGISTICS, "steps", "epochs", "log_every", "eval_every")


class RunFolder:
    """Rank 0 holds it, locked, from `claim` to `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / LOCK)

    @classmethod
    def claim(cls, out: Path | None, config: Config, resume: bool, job: str | None) -> "RunFolder":
        """A folder that is new, that `resume` asks for, or that this job had before a restart."""
        candidates = [out / JOB] if out else RUNS.glob(f"*/{JOB}")
        earlier = [p.parent for p in candidates if job and p.is_file() and p.read_text() == job]
        with explained(out or RUNS):
            folder = cls(earlier[0] if earlier else out or _new_folder(config))
            folder.path.mkdir(parents=True, exist_ok=True)
            try:
                folder._lock.acquire(timeout=2)
            except filelock.Timeout:
                raise InputError(
                    f"A live job is using {folder.path}. Choose another --out."
                ) from None
        try:
            folder._check_contents(config, resume or bool(earlier))
            if job:
                folder.write(JOB, lambda file: file.write(job.encode()))
        except InputError:
            folder.release()
            raise
        return folder

    def release(self) -> None:
        self._lock.release()

    def _check_contents(self, config: Config, resume: bool) -> None:
        if not any((self.path / name).exists() for name in FILES):
            return
        if not resume:
            raise InputError(f"{self.path} already holds a run. Add --resume, or change --out.")
        before, now = Config.of(**read_settings(self.path / CONFIG)).as_dict(), config.as_dict()
        changed = [key for key in now if now[key] != before[key] and key not in MAY_CHANGE]
        if changed:
            differences = ", ".join(
                f"{flag(k)} was {before[k]} and is now {now[k]}" for k in changed
            )
            raise InputError(f"Cannot resume {self.path}: {differences}. Undo it, or change --out.")

    def write(self, name: str, fill: Callable[[IO[bytes]], Any]) -> None:
        partial = self.path / f"{name}.partial"
        try:
            with explained(self.path / name), partial.open("wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def start(self, config: Config) -> None:
        (self.path / SUMMARY).unlink(missing_ok=True)
        self.write(CONFIG, lambda file: file.write(dump_config(config).encode()))

    def withdraw(self) -> None:
        """Undo `start` for a run refused before its first step, so that other settings may try."""
        if not (self.path / METRICS).exists():
            (self.path / CONFIG).unlink()

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        self._save(CHECKPOINT, {"format_version": FORMAT_VERSION, **state})

    def save_calibration(self, state: dict[str, Any]) -> None:
        self._save(CALIBRATION, state)

    def _save(self, name: str, state: dict[str, Any]) -> None:
        def save(file: IO[bytes]) -> None:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch wraps the error of a full disk
                raise error.__context__ or error from None

        self.write(name, save)

    def save_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
        self.write(SUMMARY, lambda file: file.write(text.encode()))

    def load_summary(self) -> dict[str, Any] | None:
        return _load(self.path / SUMMARY, lambda path: json.loads(path.read_bytes()))

    def load_checkpoint(self) -> dict[str, Any] | None:
        return _load(self.path / CHECKPOINT, lambda p: torch.load(p, "cpu", weights_only=True))


def _load(path: Path, read: Callable[[Path], Any]) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        version = (contents := read(path))["format_version"]
    except Exception as error:  # a damaged file can fail in any way
        raise InputError(
            f"{path} is damaged, or is not ours. Remove it, or change --out."
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}: upgrade ddp_byz to open it.")
    return contents


def _new_folder(config: Config) -> Path:
    name = re.sub(
        r"[^\w+.-]+", "_", f"{time.strftime('%Y%m%d-%H%M%S')}-{config.gar}-{config.attack}"
    )
    for copy in count(1):
        path = RUNS / (name[:120] + (f"-{copy}" if copy > 1 else ""))
        RUNS.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise InputError(
            f"Cannot write {path}: {reason}. What was saved before is whole."
        ) from error
