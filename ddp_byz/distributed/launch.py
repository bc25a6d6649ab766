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

    They talk over NCCL if every rank has a GPU of its own, and else over gloo.
    """
    device = pick_device(device_choice)
    if "RANK" not in os.environ:
        yield Ranks(device)
        return
    wait = timedelta(seconds=timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=max(wait, timedelta(minutes=5))))
    store = dist.PrefixStore(_name_this_start(store, rank, size), store)
    with one_voice(store):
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
        yield Ranks(device, dist.group.WORLD)
        # Gloo's threads need the GIL to let go of the last tensors, and abort if Python has ended.
        dist.barrier()
    gc.collect()
    dist.destroy_process_group()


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
