"""A user's schedule and model that fail on request.

The variable FAULT lists faults, each with its kind, its moment and its rank. A moment is a step,
`import` or `training`. A file in FAULT_FOLDER marks a fault as past, also across a restart.
"""

import json
import os
import signal
import time
from pathlib import Path

from torch import nn

TIMEOUT = 6  # for the tests that let it pass
SCHEDULE, MODEL = f"{__name__}.decaying", f"{__name__}.Fragile"
SECONDS = {"hang": 600, "dawdle": TIMEOUT + 1}


class Killed(BaseException):
    """Nothing catches it, so the run has no chance to save."""


def fault(kind, folder, at=8, rank=0):
    return faults(folder, (kind, at, rank))


def faults(folder, *planned):
    return {"FAULT": json.dumps(planned), "FAULT_FOLDER": str(folder)}


def _strike(now):
    for kind, moment, rank in json.loads(os.environ.get("FAULT", "[]")):
        past = Path(os.environ["FAULT_FOLDER"], f"past-{moment}-{rank}")
        if moment == now and rank == int(os.environ.get("RANK", 0)) and not past.exists():
            past.touch()
            _suffer(kind)


def _suffer(kind):
    if kind == "raise":
        raise ZeroDivisionError("the user's own mistake")
    if kind == "crash":
        raise Killed
    if kind in SECONDS:  # like a wait for a GPU stream, SIGTERM does not end it during a step
        time.sleep(SECONDS[kind])
    else:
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


class Overflowing(Fragile):
    """Its training loss is NaN on a few batches, though its weights are sound."""

    def forward(self, x):
        logits = super().forward(x)
        return logits / (x[0, 0, 0, 0] > -2.5) if self.training else logits


_strike("import")
