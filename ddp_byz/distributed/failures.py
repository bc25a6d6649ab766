"""When ranks fail, the user is told the cause once, and torchrun's report ends with it."""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from ddp_byz.common.files import atomic_write
from ddp_byz.errors import InputError, Stopped

GRACE_SECONDS = 20
# torchrun ends its report with the earliest failure, by whole seconds, and dates a rank that it
# finds dead to that moment. So a cause is dated a little earlier, and a consequence later.
CAUSE, CONSEQUENCE = -1, 5


class Reported(SystemExit):
    """The failure has been told, and the process ends."""


@contextmanager
def one_voice(store: dist.Store | None = None) -> Iterator[None]:
    """Under torchrun, let one rank on each machine tell the job's first failure, and then exit.

    Ranks that have no `store` yet cannot ask each other. There the machine's first rank speaks,
    and the others wait for torchrun to end them. If it does not, the error was theirs alone.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if "TORCHELASTIC_ERROR_FILE" not in os.environ or isinstance(error, Reported):
            raise
        if isinstance(error, SystemExit) and not error.code:
            raise
        cause, is_known = _describe(error)
        speaks = os.environ["LOCAL_RANK"] == "0"
        if isinstance(error, Stopped):
            pass
        elif store is None:
            time.sleep(0 if speaks else GRACE_SECONDS)
            speaks = True
        else:
            cause, is_known, speaks = _agree(store, cause, is_known)
        if speaks:
            print(cause, file=sys.stderr, flush=True)
        brief = cause if speaks else cause.splitlines()[-1]
        tell_torchrun(brief, CAUSE if speaks and is_known else CONSEQUENCE)
        raise Reported(getattr(error, "exit_code", 1)) from None


def _describe(error: BaseException) -> tuple[str, bool]:
    """What to tell the user, and whether it is a cause rather than the trace of another rank's."""
    rank = os.environ["RANK"]
    if isinstance(error, InputError | Stopped):
        return str(error), True
    # Gloo's errors have no class of their own.
    if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
        detail = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        return f"Rank {rank} lost touch with another rank: {detail}", False
    return f"Rank {rank} failed. {''.join(traceback.format_exception(error)).rstrip()}", True


def _agree(store: dist.Store, cause: str, is_known: bool) -> tuple[str, bool, bool]:
    """The first cause that any rank has posted, if there is one, and whether this rank tells it."""
    with suppress(dist.DistError):  # the store's machine may be the one that is gone
        if is_known or store.check(["cause"]):
            cause, is_known = store.compare_set("cause", "", cause).decode(), True
        return cause, is_known, store.add(f"told/{os.environ['GROUP_RANK']}/{is_known}", 1) == 1
    return cause, is_known, True


def tell_torchrun(message: str, delay: int) -> None:
    """Put `message` in torchrun's report, as a failure that happened `delay` seconds from now."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()) + delay)}
        with suppress(OSError), atomic_write(Path(path)) as file:  # the disk may be full
            file.write(json.dumps({"message": {"message": "", "extraInfo": details}}).encode())
