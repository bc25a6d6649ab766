"""Counts what a step of the README's job sends between ranks, and models the step on GPUs.

The rounds of collectives and their bytes are counted, on real ranks and on any device. The times
are estimates. A round takes --latency, plus the time of the most bytes that one rank sends or
receives in it, at --gbytes each way; a broadcast is relayed, so each link carries it once. A rank
takes --gradient for each of its workers who compute, and the attack and the rule take --deciding.
The defaults are guesses for RTX 4090s on PCIe 4, which copy to each other through the host.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import harness
import torch
import torch.distributed as dist
from harness import Row

from ddp_byz.config.schema import Config
from ddp_byz.distributed.placement import place
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.runs.loop import run
from ddp_byz.training.trainer import Trainer

JOB = {"gar": "krum", "attack": "seesaw", "steps": 4, "holdout": 0.0, "device": "cpu"}


def traffic_of(name: str, tensors: list[torch.Tensor], runs: list, source: int) -> tuple[int, int]:
    """The bytes that this rank sends and receives in one collective."""
    rank, others = dist.get_rank(), dist.get_world_size() - 1
    if name == "all_to_all_single":
        received, sent = ((sum(run) - run[rank]) * tensors[0].element_size() for run in runs)
        return sent, received
    if name == "broadcast":
        return (0, tensors[0].nbytes) if rank != source else (tensors[0].nbytes, 0)
    return others * tensors[1].nbytes, others * tensors[1].nbytes


def rounds_of_a_step(config: Config) -> list[list[tuple[int, int]]]:
    """For each collective from the start of one step to the next, each rank's traffic."""
    steps: list[list[tuple[int, int]]] = [[]]

    def counted(name: str):
        collective = getattr(dist, name)

        def call(*given, **options):
            tensors = [value for value in given if torch.is_tensor(value)]
            runs = [value for value in given if isinstance(value, list)]
            steps[-1].append(traffic_of(name, tensors, runs, options.get("group_src", 0)))
            return collective(*given, **options)

        return call

    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    collectives = {name: counted(name) for name in ("all_to_all_single", "broadcast", gather)}
    step, ranks = Trainer.step, Ranks(torch.device("cpu"), dist.group.WORLD)
    ranks.backend = "nccl"  # for the collectives that it would take
    with (
        patch.multiple(dist, **collectives),
        patch.object(Trainer, "step", lambda *given: steps.append([]) or step(*given)),
        tempfile.TemporaryDirectory() as folder,
    ):
        run(config, Path(folder, "run"), quiet=True, ranks=ranks)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, steps[3])  # one that is neither logged nor saved
    return list(zip(*everyones, strict=True))


def modelled(name: str, rounds: list, gradients: int, args: argparse.Namespace) -> Row:
    waited = sum(max(max(traffic) for traffic in round) for round in rounds)
    wire = len(rounds) * args.latency + waited / args.gbytes / 1e6
    return {
        "name": name,
        "rounds": len(rounds),
        "received": sum(received for round in rounds for _, received in round),
        "waited": waited,
        "wire": wire,
        "step": gradients * args.gradient + args.deciding + wire,
    }


COLUMNS = {
    "job": (16, lambda row: row["name"]),
    "rounds": (6, lambda row: row["rounds"]),
    "MB on all links": (15, lambda row: f"{row['received'] / 1e6:.1f}"),
    "MB one after another": (20, lambda row: f"{row['waited'] / 1e6:.1f}"),
    "estimate: wire, ms": (18, lambda row: f"{row['wire']:.1f}"),
    "step, ms": (8, lambda row: f"{row['step']:.1f}"),
}


def measure(args: argparse.Namespace) -> list[Row]:
    config, size = Config.of(**JOB, model=args.model), dist.get_world_size()
    honest = config.workers - config.attackers
    busiest = place(config.workers, config.attackers, False, size).counts[0]
    rows = [modelled("1 rank", [], honest, args)]
    for exchange in ("root", "sharded"):
        rounds = rounds_of_a_step(
            Config.of(**JOB, model=args.model, exchange=exchange, eval_every=9)
        )
        rows.append(modelled(f"{size} ranks, {exchange}", rounds, busiest, args))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--gbytes", type=float, default=12.5, help="a link's GB/s")
    parser.add_argument("--latency", type=float, default=0.05, help="a round's ms")
    parser.add_argument("--gradient", type=float, default=0.85, help="a worker's ms")
    parser.add_argument("--deciding", type=float, default=1.0, help="the attack's and rule's ms")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        sys.exit(subprocess.call([*harness.python(args.ranks), *sys.argv]))
    dist.init_process_group("gloo")
    rows = measure(args)
    if dist.get_rank() == 0:
        harness.print_table(COLUMNS, iter(rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
