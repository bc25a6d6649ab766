"""A run's folder: who may use it, and whether what it holds can be resumed."""

import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from ddp_byz.common.files import atomic_write, remove_drafts, save_tensors
from ddp_byz.config.files import dump_config, read_settings
from ddp_byz.config.identity import Digests
from ddp_byz.config.schema import LOGISTICS, Config, flag
from ddp_byz.errors import InputError, writing
from ddp_byz.runs.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from ddp_byz.runs.digests import DIGESTS, check_same_data, write_digests
from ddp_byz.runs.summary import Summary, load_summary

RUNS = Path("runs")
CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
CHECKPOINT, CALIBRATION = "checkpoint.pt", "calibration.pt"
FILES = CONFIG, METRICS, SUMMARY, CHECKPOINT, CALIBRATION
JOB, LOCK = ".job", ".lock"
MAY_CHANGE = (*LOGISTICS, "steps", "epochs", "log_every", "eval_every")


@contextmanager
def claim_folder(
    out: Path | None, config: Config, resume: bool, job: Collection[str] = ()
) -> Iterator[Path]:
    """Lock a folder that is new, that `resume` asks for, or that this job had before a restart.

    `job` names the job's torchrun processes. A restart leaves at least one of them in place.
    """
    with writing(out or RUNS):
        marks = out.glob(JOB) if out else RUNS.glob(f"*/{JOB}")
        own = [mark.parent for mark in marks if job and _names_any(mark, job)]
        path = own[0] if own else out or _new_folder(config)
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path / LOCK).acquire(timeout=2)
        except filelock.Timeout:
            raise InputError(f"A live job is using {path}. Choose another --out.") from None
    with lock:
        if not (resume or own) and RunFolder(path).holds_run():
            raise InputError(f"{path} already holds a run. Add --resume, or change --out.")
        yield path


class RunFolder:
    """Only rank 0, which has claimed the folder, may read or write through this."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in FILES)

    def read(self, config: Config, steps: int) -> tuple[Summary | None, Checkpoint | None]:
        """The summary if nothing is left to do, or else any checkpoint. Nothing is changed."""
        if not self.holds_run():
            return None, None
        summary = load_summary(self.path / SUMMARY) if (self.path / SUMMARY).exists() else None
        checkpoint = self.last_checkpoint()
        self._check_settings(config, checkpoint)
        if summary and (summary["status"] == "diverged" or summary["steps"] == steps):
            return summary, None
        done = summary["steps"] if summary else checkpoint["progress"]["step"] if checkpoint else 0
        # A longer run that was saved at this very step has not made the last step's evaluation.
        if done > steps or (done == steps and checkpoint and checkpoint["steps"] != steps):
            raise InputError(f"{self.path} is at step {done}: ask for more than {done} --steps.")
        if summary and checkpoint is None:
            raise InputError(f"{self.path} has no {CHECKPOINT} to go on from. Change --out.")
        return None, checkpoint

    def last_checkpoint(self) -> Checkpoint | None:
        path = self.path / CHECKPOINT
        return load_checkpoint(path) if path.exists() else None

    def _check_settings(self, config: Config, checkpoint: Checkpoint | None) -> None:
        stored = read_settings(self.path / CONFIG)
        # A config.yaml that was cut short still reads, with defaults for what it has lost. The
        # checkpoint's copy shows that; where there is none, the file's last setting must be there.
        if checkpoint and "settings" not in checkpoint and "timeout" not in stored:
            raise InputError(f"{self.path / CONFIG} was cut short. Restore it, or change --out.")
        before = Config.of(**stored).as_dict() | (checkpoint or {}).get("settings", {})
        differences = ", ".join(
            f"{flag(key)} was {before[key]} and is now {now}"
            for key, now in config.as_dict().items()
            if now != before[key] and key not in MAY_CHANGE
        )
        if differences:
            way_out = f"Undo it, in the flags or in {self.path / CONFIG}, or change --out."
            raise InputError(f"Cannot resume {self.path}: {differences}. {way_out}")
        check_same_data(self.path, Config(**before), config, Digests())

    def start(self, config: Config, job: Collection[str]) -> None:
        """Mark the run as under way. This is the first change, so all checks come before it."""
        self._was_empty = not self.holds_run()
        with writing(self.path):
            for name in (*FILES, JOB, DIGESTS):
                remove_drafts(self.path / name)
            if job:
                self._write(JOB, "\n".join(job))
            write_digests(self.path, Digests().of(config))
            self._write(CONFIG, dump_config(config))
            (self.path / SUMMARY).unlink(missing_ok=True)

    def withdraw(self) -> None:
        """Undo `start` for a run refused before its first step, so that other settings may try."""
        if self._was_empty:
            (self.path / CONFIG).unlink()

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        with writing(self.path / CHECKPOINT):
            save_checkpoint(checkpoint, self.path / CHECKPOINT)

    def write_calibration(self, state: dict[str, Any]) -> None:
        with writing(self.path / CALIBRATION):
            save_tensors(state, self.path / CALIBRATION)

    def write_summary(self, summary: Summary) -> Summary:
        self._write(SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")
        return summary

    def _write(self, name: str, text: str) -> None:
        with writing(self.path / name), atomic_write(self.path / name) as file:
            file.write(text.encode())


def _names_any(mark: Path, job: Collection[str]) -> bool:
    return not set(job).isdisjoint(mark.read_text(errors="replace").splitlines())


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
