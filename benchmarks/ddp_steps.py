"""What each rank of ddp_overhead.py runs: steps of plain DDP and of each exchange, in turn."""

import copy
import json
import os
import statistics
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import harness
import torch
import torch.distributed as dist
import torchvision
from harness import Row
from torch.nn.parallel import DistributedDataParallel

import ddp_byz

CHECKED_SIDE, CHECKED_STRIDE = 64, 101  # small images and a sample of coordinates keep it short


def join(kind: str) -> torch.device:
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
        backend = "nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    return device


def from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def backward(model: torch.nn.Module, images: torch.Tensor) -> None:
    model.zero_grad()
    labels = torch.arange(len(images), device=images.device) % 1000
    torch.nn.functional.cross_entropy(model(images), labels).backward()


def some_gradients(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    backward(model, images)
    whole = torch.cat([p.grad.flatten() for p in model.parameters()])
    return whole[::CHECKED_STRIDE].contiguous().cpu()


def measure(device: torch.device, batch: int, side: int, steps: int) -> list[Row]:
    torch.manual_seed(0)
    network = torchvision.models.resnet18().to(device)
    torch.manual_seed(1 + dist.get_rank())
    images = torch.randn(batch, 3, side, side, device=device)
    small = images[..., :CHECKED_SIDE, :CHECKED_SIDE].contiguous()
    names = ("plain", "root", "sharded")
    models = {name: DistributedDataParallel(copy.deepcopy(network)) for name in names}
    guards = {
        n: ddp_byz.register(models[n], gar="trimmed_mean", f=1, exchange=n) for n in names[1:]
    }
    optimizers = {name: torch.optim.SGD(models[name].parameters(), lr=0.01) for name in names}

    ranked = torch.stack(from_all(some_gradients(network, small))).sort(dim=0).values
    errors = {}
    for name, model in models.items():
        expected = (ranked[1:-1] if name in guards else ranked).mean(dim=0)
        errors[name] = max(from_all(harness.relative_error(some_gradients(model, small), expected)))

    before = {name: guard.bytes_sent for name, guard in guards.items()}
    samples = {name: [] for name in names}
    for step in range(1 + steps):
        # In the first, DDP rebuilds its buckets and a GPU warms up for this size.
        given = small if step == 0 and device.type == "cpu" else images
        for name, model in models.items():
            dist.barrier()
            start = harness.clock(device.type)
            backward(model, given)
            optimizers[name].step()
            samples[name].append(max(from_all(harness.clock(device.type) - start)))
    sent = {n: from_all((g.bytes_sent - before[n]) / (1 + steps)) for n, g in guards.items()}
    shared = {"backend": dist.get_backend(), "batch": batch, "side": side}
    shared["gradient_bytes"] = sum(p.nbytes for p in network.parameters())
    return [
        {"exchange": name, "seconds": statistics.median(samples[name][1:]), **shared}
        | {"samples": samples[name][1:], "error": errors[name], "bytes_sent": sent.get(name)}
        for name in names
    ]


if __name__ == "__main__":
    out, kind, *sizes = sys.argv[1:]
    rows = measure(join(kind), *map(int, sizes))
    if dist.get_rank() == 0:
        Path(out).write_text(json.dumps(rows))
    dist.destroy_process_group()
