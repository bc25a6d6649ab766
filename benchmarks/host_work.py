"""Measures, with no GPU, what a call of each rule asks of the host on the GPU's path.

The GPU back end runs on CPU tensors, up to the point at which it would enter Triton's launcher.
The CPU back end supplies each kernel's result, off the clock. So "host" leaves out the launcher and
the driver. "ours" and "torch's" are launches, "tables" are small copies to the GPU, and a "wait"
reads a result back. Each call has new values at the same addresses, as in training.
"""

import argparse
import ctypes
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import cases
import gpu_compile
import harness
import numpy as np
import torch
from cases import Case
from torch.overrides import TorchFunctionMode

from ddp_byz import kernels
from ddp_byz.kernels import Rows, cpu, gpu
from ddp_byz.kernels.gpu import launching
from ddp_byz.kernels.gpu.launching import Launch

WIDTH = 8200  # enough for the programs of long rows
WAITS = {"cpu", "item", "tolist", "equal", "__bool__", "__float__", "__int__"}


class IdleProgram:
    """Takes a launch as a Triton program or a compiled kernel does, and runs nothing."""

    def __getitem__(self, grid: tuple[int, ...]) -> Callable:
        return lambda *values, **options: self


class Meter(TorchFunctionMode):
    """The counts and the stopped time of a call. While entered, it counts torch's work too."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter = Counter()
        self.stopped, self.is_stopped = 0.0, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if not self.is_stopped:
            self.counts["waits"] += name in WAITS
            self.counts["tables"] += name == "to" and "non_blocking" in (kwargs or {})
            self.counts["torch's"] += _is_launch(name, args, result)
        return result

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began, self.is_stopped = time.perf_counter(), True
        yield
        self.stopped, self.is_stopped = self.stopped + time.perf_counter() - began, False


def _is_launch(name: str, args: tuple[Any, ...], result: Any) -> bool:
    """Whether a torch function wrote values: in place, or in memory that none of its input had."""
    if not torch.is_tensor(result) or "empty" in name or name == "__get__":
        return False
    given = {x.untyped_storage().data_ptr() for x in args if torch.is_tensor(x)}
    is_in_place = name.endswith("_") and not name.startswith("_")
    return is_in_place or result.untyped_storage().data_ptr() not in given


def _table_of(rows: Rows) -> np.ndarray:
    gram = cpu.gram(rows, None)
    norms = gram.diagonal()
    return np.maximum(norms[:, None] + norms - 2 * gram, 0) + np.diag(norms)


@contextmanager
def gpu_path(meter: Meter, card: str) -> Iterator[None]:
    start, idle, described = launching.start, IdleProgram(), gpu_compile.described(card)
    on_the_cpu: list[Callable] = []

    def remembering(name: str) -> Callable:
        kernel = getattr(gpu, name)
        twin = _table_of if name == "distance_table" else getattr(cpu, name)

        def call(*arguments: Any) -> Any:
            on_the_cpu[:] = [lambda: twin(*arguments)]
            return kernel(*arguments)

        return call

    def stubbed(launch: Launch, rows: Rows) -> None:
        start(Launch(idle, *launch[1:]), rows)
        with meter.off_the_clock():
            meter.counts["ours"] += 1
            if (sums := on_the_cpu[0]()) is not None:  # they go to the first share of the columns
                ctypes.memset(launch.arguments[0], 0, launch.grid[1] * sums.nbytes)
                ctypes.memmove(launch.arguments[0], sums.tobytes(), sums.nbytes)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernels, "backend", lambda device_type: gpu))
        stack.enter_context(mock.patch.object(launching, "card_of", lambda device: described))
        stack.enter_context(mock.patch.object(launching, "start", stubbed))
        for name in cases.KERNELS:
            stack.enter_context(mock.patch.object(gpu, name, remembering(name)))
        yield


def measure(case: Case, card: str, repeats: int) -> harness.Row:
    first, meter, call = cases.make_input(case.n, WIDTH, "float32", "cpu"), Meter(), case.ours()
    x, seconds = first.clone(), []
    seen, generator = case.seen(x), torch.Generator().manual_seed(1)

    def renew() -> None:
        x.normal_(std=0.1 / WIDTH**0.5, generator=generator).add_(first)
        meter.counts, meter.stopped = Counter(), 0.0

    with gpu_path(meter, card):
        for _ in range(repeats):
            renew()
            began = time.perf_counter()
            call(seen)
            seconds.append(time.perf_counter() - began - meter.stopped)
        renew()
        with meter:
            call(seen)
    counts = {name: meter.counts[name] for name in ("ours", "torch's", "tables", "waits")}
    return {"name": case.name, "seconds": statistics.median(seconds)} | counts


COLUMNS = {
    "rule or attack": (36, lambda row: row["name"]),
    "host, ms": (8, lambda row: harness.milliseconds(row["seconds"])),
    **{key: (7, lambda row, key=key: row[key]) for key in ("ours", "torch's", "tables", "waits")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=cases.all_names())
    parser.add_argument("--workers", type=int, default=11)
    parser.add_argument("--card", default="sm_89", choices=gpu_compile.CARDS)
    parser.add_argument("--repeats", type=int, default=101)
    args = parser.parse_args()
    harness.use_threads(1)
    print(f"The path of {args.card}, on {harness.machine('cpu')['hardware']}\n")
    found = (measure(Case.of(name, args.workers), args.card, args.repeats) for name in args.names)
    harness.print_table(COLUMNS, found)


if __name__ == "__main__":
    main()
