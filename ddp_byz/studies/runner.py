"""A process that makes one run after another, so that start-up and data are paid for once."""

import contextlib
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from ddp_byz.errors import InputError, Stopped
from ddp_byz.runs.folder import CALIBRATION, CHECKPOINT
from ddp_byz.runs.loop import run
from ddp_byz.studies.plan import Cell

BULKY = (CHECKPOINT, CALIBRATION, "events.out.tfevents.*")


def serve(pipe: Connection) -> None:
    """Answer each request once its run is over. End when the sweep hangs up or stops the run."""
    with contextlib.suppress(EOFError, ConnectionError, Stopped):
        while True:
            attempt(*pipe.recv())
            pipe.send(None)


def attempt(cell: Cell, out: Path, gpu: int | None, keep: bool) -> None:
    try:
        if gpu is not None and cell.config.device != "cpu":
            torch.cuda.set_device(gpu)
        run(cell.config, cell.folder(out), resume=True, quiet=True, keep_last_finite=keep)
    except Stopped:
        raise
    except Exception as error:  # a user's rule or model can fail in any way
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        cell.record_failure(out, f"{kind}{error}", traceback.format_exc())
        return
    for pattern in () if keep else BULKY:
        for path in cell.folder(out).glob(pattern):
            path.unlink()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
