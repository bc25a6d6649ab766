"""Times every rule, chain and attack beside the fastest peer and `x.mean(0)`.

"means" is our time over that of `x.mean(0)`. "passes" is the rows that our kernels read and write,
over the n + 1 of a mean. "~" marks a peer's time that was scaled up from fewer columns, which
is an estimate; with --full-size, every peer that may be the fastest is timed on all of them.
A result "differs" where the peer's definition does, and "drifts" where a peer meets ours only once
it is given float64.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import cases
import harness
import numpy as np
import plots
import psutil
import torch
from cases import Case
from harness import Row, milliseconds, times
from peers import peers_of
from race import Budget, disagreements, race

from ddp_byz import kernels

CNN, RESNET18 = 1_199_882, 11_689_512
BUDGETS = {"cpu": Budget(0.12, 0.6), "cuda": Budget(0.015, 0.25)}
SCALING_NAMES = ["trimmed_mean", "krum", "geometric_median:iterations=3,nu=0.1"]


class Input(NamedTuple):
    n: int
    d: int
    dtype: str = "float32"
    kind: str = "tensor"


def suite(args: argparse.Namespace) -> dict[Input, list[str]]:
    every, cuda = cases.all_names(), args.device == "cuda"
    if args.shapes:
        shapes = [[int(float(size)) for size in text.split("x")] for text in args.shapes]
        inputs = itertools.product(shapes, args.dtypes, args.kinds)
        plan = {Input(*shape, dtype, kind): every for shape, dtype, kind in inputs}
    elif args.suite == "scaling":
        inputs = [Input(11, d) for d in (1000, 10_007, 100_003, 1_000_003, 10_000_019, 10**8)]
        inputs += [Input(n, 1_000_003 if cuda else 100_003) for n in (5, 32, 100, 301, 1000)]
        inputs += [Input(11, 10_000_019, "bfloat16"), Input(11, 10_000_019, kind="list")]
        plan = dict.fromkeys(inputs, SCALING_NAMES)
    else:
        plan = {Input(11, d): every for d in (CNN, RESNET18, 1000)}
        for n in (32, 64):
            plan[Input(n, RESNET18 if cuda else CNN)] = [*cases.ORDER_STATISTICS, *cases.KRUMS]
        plan[Input(100, CNN if cuda else 200_000)] = [
            name for name in every if peers_of(Case.of(name, 100))
        ]
    if not args.names:
        return plan
    if args.shapes or args.suite == "scaling":
        return dict.fromkeys(plan, args.names)
    return {
        shape: [name for name in names if {name, cases.stem(name)} & set(args.names)]
        for shape, names in plan.items()
    }


def measure(args: argparse.Namespace) -> Iterator[Row]:
    plan, device = suite(args), args.device
    limit = math.inf if args.full_size else args.limit or BUDGETS[device].limit
    budget = Budget(args.budget or BUDGETS[device].repeat, limit)
    for shape, names in plan.items():
        harness.release(device)
        free = (
            torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available
        )
        if shape.n * shape.d * getattr(torch, shape.dtype).itemsize > free / 2:
            print(f"{shape.n} x {shape.d:,} would fill over half of the free memory: left out.")
        elif names:
            x = cases.make_input(shape.n, shape.d, shape.dtype, device)
            yield from (compare(Case.of(name, shape.n), x, shape, budget) for name in names)
            del x


def compare(case: Case, x: torch.Tensor, shape: Input, budget: Budget) -> Row:
    device, seen, ours = x.device.type, case.seen(x), case.ours()
    given = [row.clone() for row in seen] if shape.kind == "list" else seen
    ours(given)  # the first call compiles, and starts a rule's state
    passes = values_moved(ours, given, device) / (x.numel() + shape.d)
    peers = race(case, seen, budget)
    seconds = harness.median_seconds(ours, lambda: given, device, budget.repeat, fewest=3)
    floor = harness.median_seconds(lambda x: x.mean(0), lambda: x, device, budget.repeat / 2, 3)
    best = min((p for p in peers if "seconds" in p), key=lambda p: p["seconds"], default=None)
    row = {"name": case.name, **shape._asdict(), "f": case.f, "is_attack": case.is_attack}
    row |= {"seconds": seconds, "mean_seconds": floor, "times_mean": seconds / floor}
    row |= {"passes": passes, "speedup": best and best["seconds"] / seconds}
    row |= {"targets": cases.targets(case, row, device == "cuda"), "best": best, "peers": peers}
    return row | {"disagreements": disagreements(case, peers)}


def values_moved(call: Callable, given: Any, device: str) -> int:
    """How many values our kernels read and write in one call."""
    backend, moved, depth = kernels.backend(device), 0, 0

    def counting(kernel: Callable) -> Callable:
        def counted(rows: kernels.Rows, *rest: Any) -> Any:
            nonlocal moved, depth
            depth += 1  # one kernel may call another
            result = kernel(rows, *rest)
            depth -= 1
            if not depth and (rest or result is not None):  # `distance_table` may decline
                mixes = [item for item in rest if isinstance(item, np.ndarray)]
                read = mixes[0].any(axis=0).sum() if mixes else len(rows.addresses)
                moved += int(read) * rows.width + sum(t.numel() for t in rest if torch.is_tensor(t))
            return result

        return counted

    with ExitStack() as stack:
        for name in cases.KERNELS:
            stack.enter_context(mock.patch.object(backend, name, counting(getattr(backend, name))))
        call(given)
    return moved


def _scaled_mark(row: Row) -> str:
    return "~" if row["best"] and row["best"]["columns"] < row["d"] else ""


def peer_cell(row: Row) -> str:
    if not (best := row["best"]):
        return "all failed" if row["peers"] else ""
    return f"{_scaled_mark(row)}{milliseconds(best['seconds'])} {best['peer']} {best['kind']}"


def result_cell(row: Row) -> str:
    if row["disagreements"]:
        return "DISAGREES"
    if not row["best"]:
        return ""
    if any("error_in_float64" in peer for peer in row["peers"]):
        return "drifts"
    return "agrees" if row["best"]["agrees"] else "differs"


def shape_cell(row: Row) -> str:
    unusual = [row[key] for key in ("dtype", "kind") if row[key] != Input._field_defaults[key]]
    return " ".join([f"{row['n']} x {row['d']:,}", *unusual])


COLUMNS = {
    "rule or attack": (36, lambda row: row["name"]),
    "n x d": (15, shape_cell),
    "ours, ms": (8, lambda row: milliseconds(row["seconds"])),
    "means": (6, lambda row: f"{row['times_mean']:.2f}"),
    "passes": (6, lambda row: f"{row['passes']:.1f}"),
    "fastest peer, ms": (20, peer_cell),
    "result": (7, result_cell),
    "speed-up": (8, lambda row: _scaled_mark(row) + times(row["speedup"])),
    "target": (34, lambda row: harness.verdict(row["targets"])),
}


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--suite", choices=["targets", "scaling"], default="targets")
    parser.add_argument("--shapes", nargs="+", metavar="NxD", help="in place of a suite: 11x1e6")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="with --shapes")
    parser.add_argument("--kinds", nargs="+", default=["tensor"], choices=["tensor", "list"])
    parser.add_argument("--names", nargs="+", help="only these rules and attacks")
    parser.add_argument("--budget", type=float, help="seconds for which a call is repeated")
    parser.add_argument("--limit", type=float, help="seconds that one call of a peer may take")
    parser.add_argument("--full-size", action="store_true", help="no --limit, and so no scaling")
    args = parser.parse_args()
    if args.suite == "scaling":
        harness.report("gar_scaling", args, measure(args), COLUMNS, plots.scaling)
    else:
        harness.report("gar_throughput", args, measure(args), COLUMNS, plots.throughput)


if __name__ == "__main__":
    main()
