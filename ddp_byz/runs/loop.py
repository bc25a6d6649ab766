"""A run from its config to its summary."""

import dataclasses
import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ddp_byz import cohorts, tasks
from ddp_byz.config.files import dump_config
from ddp_byz.config.schema import Config
from ddp_byz.distributed.launch import job_name, pick_device
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.errors import InputError, Stopped
from ddp_byz.runs.display import Display
from ddp_byz.runs.folder import RunFolder
from ddp_byz.runs.metrics import MetricsLog, plain
from ddp_byz.runs.progress import Progress
from ddp_byz.runs.stopping import stop_requests
from ddp_byz.training.calibration import calibrate
from ddp_byz.training.players import choose_players
from ddp_byz.training.task import Task
from ddp_byz.training.trainer import Trainer


def check(config: Config) -> None:
    """Raise InputError for a bad spec, or BoundError for a broken bound, without loading data."""
    parts = ("dataset", "partition", "model", "optimizer", "schedule")
    tasks.check_specs(**{part: getattr(config, part) for part in parts})
    if choose_players(config).defense is not None:
        cohorts.find_detector(config.detector)


def run(
    config: Config,
    out: Path | None = None,
    *,
    resume: bool = False,
    quiet: bool = False,
    ranks: Ranks | None = None,
) -> dict[str, Any]:
    """Train, in one process unless `ranks` is given, and return the summary."""
    check(config)
    ranks = ranks or Ranks(pick_device(config.device))
    trainer = Trainer(config, ranks, Task(config, ranks.device))
    with ExitStack() as cleanup:
        return Run(trainer, Display(ranks.is_root and not quiet), cleanup).complete(out, resume)


class Run:
    """Every rank runs this. Only rank 0 has the folder; `on_root` shares its errors."""

    def __init__(self, trainer: Trainer, display: Display, cleanup: ExitStack) -> None:
        self.trainer, self.config, self.ranks = trainer, trainer.config, trainer.ranks
        self.display, self.cleanup = display, cleanup
        self.progress = Progress()

    def complete(self, out: Path | None, resume: bool) -> dict[str, Any]:
        self.path, summary, checkpoint = self.ranks.on_root(lambda: self._open(out, resume))
        if summary is None:
            self.display.announce(self.config, self.ranks, self.trainer.steps, self.path)
            self.cleanup.callback(self.display.stop)
            if checkpoint is not None:
                self.trainer.load_state_dict(checkpoint)
                self.progress = Progress(**checkpoint["progress"])
                self.display.say(f"Resuming after step {self.progress.step}.")
            # Before the long calibration, so that `--resume` alone finds the settings.
            self.ranks.on_root(lambda: self.folder.start(self.config))
            if checkpoint is None:
                self._calibrate()
            del checkpoint
            self.ranks.on_root(self._start_log)
            diverged = self._train()
            summary = self.ranks.on_root(lambda: self._summarise(diverged))
        self.display.stop()
        self.display.conclude(summary, self.path)
        return summary

    def _calibrate(self) -> None:
        try:
            calibrate(self.trainer, self.display.calibrating)
        except InputError:
            if self.ranks.is_root:
                self.folder.withdraw()
            raise
        if detector := self.trainer.mode.detector:
            self.ranks.on_root(lambda: self.folder.save_calibration(detector.state_dict()))

    def _train(self) -> bool:
        """Returns whether the run diverged."""
        trainer, config = self.trainer, self.config
        eval_every = config.eval_every or math.ceil(trainer.steps / 10)
        should_stop = self.cleanup.enter_context(stop_requests(self.ranks.group is not None))
        first = self.progress.step + 1
        for step in range(first, trainer.steps + 1):
            began, is_last = time.perf_counter(), step == trainer.steps
            evaluates = is_last or step % eval_every == 0
            logged = evaluates or step % config.log_every == 0
            metrics = {"step": step, **trainer.step(step - 1, logged)}

            stops = self.ranks.any(should_stop()) and not is_last
            saves = is_last or stops or step % config.checkpoint_every == 0
            diverged = (logged or saves) and not trainer.is_finite()
            if logged or diverged:
                metrics |= {"loss": trainer.loss(), "seconds": trainer.stopwatch.seconds}
                if evaluates and not diverged:
                    paused = time.perf_counter()
                    metrics |= trainer.evaluate(with_holdout=is_last)
                    began += time.perf_counter() - paused
                diverged |= not math.isfinite(metrics["loss"] + metrics.get("test_loss", 0))
                self._record(metrics)
            self.progress.advance(metrics, time.perf_counter() - began, is_warm=step > first)
            self.display.advance(step, metrics)

            if diverged:
                return True
            if saves:
                self._save()
            if stops:
                raise Stopped(f"Saved after step {step}. Go on with --resume --out {self.path}")
        return False

    def _open(self, out: Path | None, resume: bool) -> tuple[Path, Any, Any]:
        """The folder's path, and its summary if nothing is left to do, or else its checkpoint."""
        self.folder = folder = RunFolder.claim(out, self.config, resume, job_name())
        self.cleanup.callback(folder.release)
        steps, summary = self.trainer.steps, folder.load_summary()
        if summary and (summary["status"] == "diverged" or summary["steps"] == steps):
            return folder.path, summary, None
        checkpoint = folder.load_checkpoint()
        done = summary["steps"] if summary else checkpoint["progress"]["step"] if checkpoint else 0
        if done > steps or (done == steps and checkpoint and checkpoint["steps"] != steps):
            raise InputError(f"{folder.path} is at step {done}: ask for more than {done} --steps.")
        if summary and checkpoint is None:
            raise InputError(f"{folder.path} has no checkpoint to go on from. Change --out.")
        return folder.path, None, checkpoint

    def _start_log(self) -> None:
        self.log = MetricsLog(self.path, dump_config(self.config), self.progress.metrics_bytes)
        self.cleanup.callback(self.log.close)

    def _record(self, metrics: dict[str, Any]) -> None:
        self.ranks.on_root(lambda: self.log.write(metrics))

    def _save(self) -> None:
        state = self.trainer.state_dict() | {"steps": self.trainer.steps}

        def write() -> None:
            self.progress.metrics_bytes = self.log.secure()
            self.folder.save_checkpoint(state | {"progress": dataclasses.asdict(self.progress)})

        self.ranks.on_root(write)

    def _summarise(self, diverged: bool) -> dict[str, Any]:
        summary = self.progress.summary(diverged, self.ranks)
        summary = plain(
            summary | {"attackers": self.config.attackers} | self.trainer.mode.summary()
        )
        self.folder.save_summary(summary)
        return summary
