"""Joining the ranks that torchrun started."""

import gc
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from ddp_byz.distributed.failures import one_voice
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.distributed.watchdog import Watchdog
from ddp_byz.errors import InputError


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


@contextmanager
def joined(device_choice: str, timeout: float) -> Iterator[Ranks]:
    """The job's ranks, for the length of the block. Without torchrun, this process alone.

    A rank that waits for another for `timeout` seconds ends, also while they are joining.
    """
    device = pick_device(device_choice)
    if "RANK" not in os.environ:
        yield Ranks(device)
        return
    watchdog, wait = Watchdog(timeout), timedelta(seconds=timeout)
    with watchdog.counting():
        # The store waits longer, since the watchdog's message is the clearer one.
        store, rank, size = next(dist.rendezvous("env://", timeout=2 * wait))
        store = dist.PrefixStore(_name_this_start(store, rank, size), store)
        with one_voice(store):
            gpu = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else ""
            backend = choose_backend(store, rank, size, str(gpu))
            dist.init_process_group(
                backend,
                store=store,
                rank=rank,
                world_size=size,
                timeout=wait,
                device_id=device if backend == "nccl" else None,
            )
            with watchdog.roll_calls(store, size):
                yield Ranks(device, dist.group.WORLD)
                # Gloo's threads need the GIL to free their tensors, and abort if Python has ended.
                dist.barrier()
        gc.collect()
        dist.destroy_process_group()


def choose_backend(store: dist.Store, rank: int, size: int, gpu: str) -> str:
    """NCCL if every rank has a GPU of its own, else gloo. `gpu` is this rank's UUID, or empty.

    Counting GPUs would not do: ranks may each be shown another one, or all the same.
    """
    store.set(f"gpu/{rank}", gpu)
    gpus = {store.get(f"gpu/{other}") for other in range(size)} - {b""}
    return "nccl" if len(gpus) == size else "gloo"


def _name_this_start(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks share, and that the job's earlier starts did not have.

    torchrun's store outlives a restart, and its old keys would break the new group. Its count of
    restarts is no help, since each machine keeps its own. So rank 0 posts a new name, and confirms
    it once the others have signed it. An old name has been signed before, or is never confirmed.
    """
    own = uuid.uuid4().hex
    if rank == 0:
        store.set("ddp_byz/start", own)
        store.wait([f"{own}/signed/{other}" for other in range(1, size)])
        store.set(f"{own}/confirmed", "")
        return own
    while True:
        name = store.get("ddp_byz/start").decode()
        first_signature = store.compare_set(f"{name}/signed/{rank}", "", own).decode()
        if first_signature == own and store.check([f"{name}/confirmed"]):
            return name
        time.sleep(0.02)


def torchrun_pid() -> int | None:
    return os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


def job_names(ranks: Ranks) -> list[str]:
    """A name for each of the job's torchrun processes, which outlive a restart of their ranks."""
    if (pid := torchrun_pid()) is None:
        return []
    own = f"{socket.gethostname()} {pid} {psutil.Process(pid).create_time():.0f}"
    return sorted({ranks.share(own, source) for source in range(ranks.size)})
