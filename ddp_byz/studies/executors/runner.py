"""A process that makes one run after another, so that start-up and data are paid for once."""

import contextlib
import sys
import traceback
from multiprocessing.connection import Connection

import torch

from ddp_byz.config.identity import Digests
from ddp_byz.errors import InputError, Stopped
from ddp_byz.runs.folder import CALIBRATION, CHECKPOINT
from ddp_byz.runs.loop import run
from ddp_byz.studies.plan import PlannedRun

BULKY = (CHECKPOINT, CALIBRATION, "events.out.tfevents.*")


def serve(pipe: Connection) -> None:
    """Answer each request once its run is over. End when the sweep hangs up or stops the run."""
    with contextlib.suppress(EOFError, ConnectionError, Stopped):
        while True:
            attempt(*pipe.recv())
            pipe.send(None)


def attempt(planned: PlannedRun, gpu: int | None, keep: bool) -> None:
    try:
        if not Digests().of_code(planned.config).items() <= planned.digests.items():
            raise InputError("Its code was edited after the sweep began. Sweep again.")
        if gpu is not None and planned.config.device != "cpu":
            torch.cuda.set_device(gpu)
        run(planned.config, planned.folder, resume=True, quiet=True, keep_last_finite=keep)
    except Stopped:
        raise
    except Exception as error:  # a user's rule or model can fail in any way
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        planned.record_failure(f"{kind}{error}", traceback.format_exc())
        return
    for pattern in () if keep else BULKY:
        for path in planned.folder.glob(pattern):
            path.unlink()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
