"""The CPU back end: shares Numba's loops among as many threads as torch uses."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch

from ddp_byz.kernels import numba_loops as loops
from ddp_byz.kernels.lanes import KINDS
from ddp_byz.kernels.networks import order_network
from ddp_byz.kernels.rows import Rows, addresses_of

VALUES_PER_TASK = 1 << 20  # less is not worth waking a thread for
MOST_TASKS = 64


def combine(rows: Rows, mix: np.ndarray, out: torch.Tensor) -> None:
    addresses, weights = rows.terms(mix)
    _run(loops.combine, rows, addresses.size + len(mix), addresses, weights, addresses_of(out))


def order_mean(
    rows: Rows, mix: np.ndarray | None, count: int, nearest: bool, out: torch.Tensor
) -> None:
    working = KINDS[torch.promote_types(rows.dtype, torch.float32)]
    if mix is None:
        addresses, weights = rows.addresses.reshape(-1, 1), None
    else:
        addresses, weights = rows.terms(mix)
        weights = weights.astype(working.dtype)
    n = len(addresses)
    pairs = order_network(n, count, nearest)
    arguments = working, addresses, weights, pairs, count, nearest, out.data_ptr()
    _run(loops.order_mean, rows, n, *arguments)


def moments(rows: Rows, out: torch.Tensor) -> None:
    _run(loops.moments, rows, len(rows.addresses), rows.addresses, addresses_of(out))


def gram(rows: Rows, anchor: int | None) -> np.ndarray:
    n = len(rows.addresses)
    padded = np.concatenate([rows.addresses, rows.addresses[-1:].repeat(-n % 4)])
    most = (1 << 22) // n**2  # each task holds n x n sums of its own
    return _sum(_run(loops.gram, rows, n, padded, anchor, most=most))[:n, :n]


def measure(rows: Rows) -> np.ndarray:
    return _sum(_run(loops.measure, rows, len(rows.addresses), rows.addresses))


def _sum(parts: list[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return sum(parts[1:], parts[0])


def _run(
    loop: Callable[..., Any], rows: Rows, height: int, *arguments: Any, most: int = MOST_TASKS
) -> list[Any]:
    """Run a loop over all columns. The split ignores the thread count, and so do the results."""
    kind = KINDS[rows.dtype]
    tasks = min(height * rows.width // VALUES_PER_TASK, max(most, 4), MOST_TASKS)
    if tasks < 2:
        return [loop(0, rows.width, kind, *arguments)]
    step = -(-rows.width // (tasks * 64)) * 64
    starts = range(0, rows.width, step)
    results, waiting = [None] * len(starts), enumerate(starts)

    def work() -> None:
        for task, start in waiting:
            results[task] = loop(start, min(start + step, rows.width), kind, *arguments)

    helpers = [
        _pool(os.getpid()).submit(work) for _ in range(min(torch.get_num_threads(), tasks) - 1)
    ]
    try:
        work()
    finally:  # the helpers use memory that the caller may free
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child inherits no threads."""
    return ThreadPoolExecutor(MOST_TASKS, thread_name_prefix="ddp_byz")
