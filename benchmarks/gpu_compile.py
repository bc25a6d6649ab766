"""Compiles every GPU program for each card, with no GPU. It fails at the first that does not build.

To try another Triton: `pip install --no-deps --target FOLDER triton==3.6.0`, and put that folder on
PYTHONPATH.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from ddp_byz.kernels import Rows, gpu, rows_of
from ddp_byz.kernels.gpu import launching
from ddp_byz.kernels.gpu.launching import Card, Launch

CARDS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"]
DTYPES = ["float32", "bfloat16", "float16", "float64"]
ROWS = [3, 11, 20, 40, 130]  # between them, every shape of program
SHARED_BYTES = 1 << 16  # the least that any of the cards gives a program
MULTIPROCESSORS = 128  # of an RTX 4090


def target_of(card: str) -> GPUTarget:
    is_amd = card.startswith("gfx")
    return GPUTarget("hip", card, 64) if is_amd else GPUTarget("cuda", int(card[3:]), 32)


def described(card: str) -> Card:
    target = target_of(card)
    return Card.of(MULTIPROCESSORS, target.arch, is_amd=target.backend == "hip")


def launches_of(call: Callable[[], Any], card: str) -> list[Launch]:
    """The programs that a call of a kernel would start on a card. None of them runs."""
    launches = []
    with (
        mock.patch.object(launching, "start", lambda launch, rows: launches.append(launch)),
        mock.patch.object(launching, "card_of", lambda device: described(card)),
        mock.patch.object(torch, "empty", torch.zeros),  # sums that fit no float32
    ):
        call()
    return launches


def compiled(launch: Launch, dtype: torch.dtype, card: str) -> Any:
    parameters = launch.program.params
    types = {p.name: "constexpr" if p.is_constexpr else p.annotation_type for p in parameters}
    names = [p.name for p in parameters if p.is_constexpr]
    values = dict(zip(names, (launching.KINDS[dtype], *launch.constants), strict=True))
    source = triton.compiler.ASTSource(launch.program, types, values)
    return triton.compile(source, target_of(card), {"num_warps": launch.warps} | launching.OPTIONS)


def calls_of_every_kernel(rows: Rows) -> Iterator[Callable[[], Any]]:
    n, one, two = len(rows.addresses), rows.empty(1), rows.empty(2)
    yield lambda: gpu.combine(rows, np.eye(1, n), one)
    yield lambda: gpu.combine(rows, np.ones((1, n)), two)
    if not 16 < n <= gpu.NETWORK_ROWS:  # a longer network is more of the same, and slow to build
        yield lambda: gpu.order_mean(rows, None, 2 - n % 2, "median", one)
        yield lambda: gpu.order_mean(rows, np.eye(n), 2, "nearest", one)
        yield lambda: gpu.order_mean(rows, np.ones((3, n)), 1, "trimmed", one)
    yield lambda: gpu.moments(rows, two)
    yield lambda: gpu.gram(rows, None)
    yield lambda: gpu.gram(rows, 0)
    yield lambda: gpu.distance_table(rows)
    yield lambda: gpu.measure(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", default=CARDS)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    args = parser.parse_args()
    for card in args.cards:
        began, built = time.perf_counter(), set()
        for dtype in (getattr(torch, name) for name in args.dtypes):
            for n in args.rows:
                for call in calls_of_every_kernel(rows_of(torch.zeros(n, 5000, dtype=dtype))):
                    for launch in launches_of(call, card):
                        assert compiled(launch, dtype, card).metadata.shared <= SHARED_BYTES
                        built.add((launch.program.__name__, dtype, launch.constants))
        names = ", ".join(sorted({name for name, *_ in built}))
        seconds = time.perf_counter() - began
        print(f"Triton {triton.__version__}, {card}: {len(built)} in {seconds:.0f} s, of {names}")


if __name__ == "__main__":
    main()
