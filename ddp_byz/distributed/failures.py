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

FAILED = "failed"  # the store has this key once a rank has failed
GRACE_SECONDS = 20
# torchrun ends its report with the earliest failure, by whole seconds, and dates a rank that it
# finds dead to that moment. So a cause is dated a little earlier, and a consequence later.
CAUSE_DELAY, CONSEQUENCE_DELAY = -1, 5


@contextmanager
def one_voice(store: dist.Store | None = None) -> Iterator[None]:
    """Under torchrun, let one rank on each machine tell the job's first failure, and then exit.

    Ranks that have no `store` yet cannot ask each other. There the machine's first rank speaks,
    and the others wait for torchrun to end them. If it does not, the error was theirs alone.
    """
    try:
        yield
    except Exception as error:
        if "TORCHELASTIC_ERROR_FILE" not in os.environ:
            raise
        rank, is_first = f"Rank {os.environ['RANK']}", os.environ["LOCAL_RANK"] == "0"
        time.sleep(0 if store or is_first else GRACE_SECONDS)
        if isinstance(error, Stopped):  # on every rank, and perhaps because the store is gone
            _report(str(error), is_cause=True, speaks=is_first)
        elif isinstance(error, InputError):
            tell(str(error), store, is_cause=True)
        # Gloo's errors have no class of their own.
        elif isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            detail = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            tell(f"{rank} lost touch with another rank: {detail}", store)
        else:
            tell(f"{rank} failed. {traceback.format_exc().rstrip()}", store, is_cause=True)
        raise SystemExit(getattr(error, "exit_code", 1)) from None


def tell(message: str, store: dist.Store | None = None, is_cause: bool = False) -> None:
    """Report the first cause that any rank has posted in `store`, or else `message`."""
    speaks = True
    if store:
        with suppress(dist.DistError):  # the store's machine may be the one that is gone
            if is_cause or store.check(["cause"]):
                message, is_cause = store.compare_set("cause", "", message).decode(), True
            speaks = store.add(f"told/{os.environ.get('GROUP_RANK')}/{is_cause}", 1) == 1
            store.set(FAILED, "")
    _report(message, is_cause, speaks)


def _report(message: str, is_cause: bool, speaks: bool) -> None:
    """Put `message` in torchrun's report. The rank that `speaks` also prints it."""
    delay = CAUSE_DELAY if is_cause and speaks else CONSEQUENCE_DELAY
    text = message if speaks else message.splitlines()[-1]
    details = {"py_callstack": text, "timestamp": str(int(time.time()) + delay)}
    if speaks:
        with suppress(OSError):  # the terminal may be gone
            print(message, file=sys.stderr, flush=True)
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with suppress(OSError), atomic_write(Path(path)) as file:  # the disk may be full
            file.write(json.dumps({"message": {"message": "", "extraInfo": details}}).encode())
