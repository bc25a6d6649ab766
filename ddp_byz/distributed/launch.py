"""Joining the ranks that torchrun started."""

import gc
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from ddp_byz.distributed.ranks import Ranks
from ddp_byz.errors import InputError, Stopped

GRACE_SECONDS = 20


def pick_device(choice: str) -> torch.device:
    if choice == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda, but torch finds no GPU. Use --device cpu.")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def local_ranks() -> range:
    """The ranks on this machine."""
    first = int(os.environ.get("RANK", 0)) - int(os.environ.get("LOCAL_RANK", 0))
    return range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def join(device_choice: str, timeout: float) -> Ranks:
    """NCCL if every rank has a GPU of its own, else gloo. Without torchrun, one process."""
    device = pick_device(device_choice)
    if "RANK" not in os.environ:
        return Ranks(device)
    wait = timedelta(seconds=timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=max(wait, timedelta(minutes=5))))
    # torchrun's store outlives a restart, and its old keys would break the new group.
    store = dist.PrefixStore(f"ddp_byz/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    has_own_gpu = device.type == "cuda" and len(local_ranks()) <= torch.cuda.device_count()
    store.set(f"own_gpu/{rank}", str(has_own_gpu))
    use_nccl = all(store.get(f"own_gpu/{other}") == b"True" for other in range(size))
    dist.init_process_group(
        "nccl" if use_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=wait,
        device_id=device if use_nccl else None,
    )
    return Ranks(device, dist.group.WORLD)


def leave() -> None:
    if dist.is_initialized():
        # Gloo's threads need the GIL to let go of the last tensors, and abort if Python has ended.
        dist.barrier()
        gc.collect()
        dist.destroy_process_group()


def job_name() -> str | None:
    """What stays the same when torchrun restarts its ranks, and differs between its jobs."""
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) == 0:
        return None
    agent = psutil.Process(os.getppid())
    return f"{os.environ.get('TORCHELASTIC_RUN_ID')} {agent.pid} {agent.create_time():.0f}"


@contextmanager
def one_voice() -> Iterator[None]:
    """Let one rank on each machine report an error that all of them raise.

    The others wait for torchrun to end them. If it does not, the error was theirs alone.
    """
    try:
        yield
    except (InputError, Stopped) as error:
        if int(os.environ.get("LOCAL_RANK", 0)) > 0:
            if isinstance(error, Stopped):
                sys.exit(error.exit_code)
            time.sleep(GRACE_SECONDS)
        if report := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun repeats it last
            details = {"py_callstack": str(error), "timestamp": str(int(time.time()))}
            Path(report).write_text(json.dumps({"message": {"message": "", "extraInfo": details}}))
        raise
