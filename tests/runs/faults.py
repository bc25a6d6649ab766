"""A user's schedule and model that fail on request.

The variable FAULT holds the kind of fault, its moments, its rank and a folder. A moment is a step,
`import` or `training`. A file in the folder marks it as past, also across a restart.
"""

import os
import signal
import time
from pathlib import Path

from torch import nn

SCHEDULE, MODEL = f"{__name__}.decaying", f"{__name__}.Fragile"


class Killed(BaseException):
    """Nothing catches it, so the run has no chance to save."""


def fault(kind, folder, at=8, rank=0):
    return {"FAULT": f"{kind} {at} {rank} {folder}"}


def _strike(now):
    kind, moments, rank, folder = os.environ.get("FAULT", "- - - -").split(" ", 3)
    past = Path(folder, f"past-{now}")
    if str(now) not in moments.split(",") or rank != os.environ.get("RANK", "0") or past.exists():
        return
    past.touch()
    if kind == "raise":
        raise ZeroDivisionError("the user's own mistake")
    if kind == "crash":
        raise Killed
    if kind == "hang":
        time.sleep(600)
    os.kill(os.getpid(), signal.Signals[kind])


def decaying(step, steps):
    _strike(step + 1)
    return 1 / (1 + step)


class Fragile(nn.Sequential):
    def __init__(self, shape, classes):
        super().__init__(nn.Flatten(), nn.Linear(36, classes))

    def forward(self, x):
        if self.training and len(x) > 2:  # the trainer first tries it on two samples
            _strike("training")
        return super().forward(x)


_strike("import")
