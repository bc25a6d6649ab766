"""Measures the peak memory of a call beyond its input, in rows of d, beside the leanest peer's.

The peak counts torch's allocations on the device and NumPy's on the host, the result included.
Ours is a second call, which finds its state in place; "scratch" is its peak less the result.
Peers run on fewer columns, to save time, and may return a view of their input.
"""

import argparse
import os
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import cases
import harness
import plots
import torch
from cases import Case
from harness import Row
from peers import Peer, kinds, peers_of
from race import check, disagreements, first_columns
from torch.profiler import ProfilerActivity, profile

COLUMNS_OF_OURS = {"cpu": 4_000_000, "cuda": 25_000_000}  # so that fixed buffers count for little
COLUMNS_OF_PEERS = {"cpu": 50_000, "cuda": 200_000}


def peak_bytes(call: Callable, given: Any, device: str) -> tuple[int, Any]:
    host_peak = 0

    def traced() -> Any:
        nonlocal host_peak
        tracemalloc.start()
        try:
            return call(given)
        finally:
            host_peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = traced()
        return torch.cuda.max_memory_allocated() - before + host_peak, result
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = traced()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak + host_peak, result


def state_bytes(state: Any) -> int:
    if isinstance(state, dict | list):
        return sum(map(state_bytes, state.values() if isinstance(state, dict) else state))
    return getattr(state, "nbytes", 0)


def peer_rows(case: Case, peer: Peer, kind: str, x: torch.Tensor) -> Row:
    record = {"peer": peer.library, "kind": kind, "differs": peer.differs}
    try:
        peer.make()(peer.giver(first_columns(x, 64), kind)())  # imports and workspaces stay
        peak, result = peak_bytes(peer.make(), peer.giver(x, kind)(), x.device.type)
    except Exception as error:
        return record | {"failed": harness.failure(error)}
    return record | {"rows": peak / x[0].nbytes} | check(case, peer, x, result)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    x = cases.make_input(args.n, args.d or COLUMNS_OF_OURS[args.device], "float32", args.device)
    narrow = first_columns(x, COLUMNS_OF_PEERS[args.device])
    for name in args.names or cases.all_names():
        case = Case.of(name, args.n)
        ours, few = case.ours(), case.seen(narrow)
        ours(case.seen(x))
        peak, result = peak_bytes(ours, case.seen(x), args.device)
        state = state_bytes(getattr(ours, "state_dict", dict)())
        scratch = max(0, peak - result.nbytes) / x[0].nbytes
        peers = [peer_rows(case, p, kind, few) for p in peers_of(case) for kind in kinds(p, few)]
        yield {
            "name": name,
            "n": args.n,
            "d": x.shape[1],
            "rows": peak / x[0].nbytes,
            "state_rows": state / x[0].nbytes,
            "scratch_rows": scratch,
            "targets": {} if case.is_attack else {"scratch under n/2": scratch < args.n / 2},
            "best": min((p for p in peers if "rows" in p), key=lambda p: p["rows"], default=None),
            "peers": peers,
            "disagreements": disagreements(case, peers),
        }


COLUMNS = {
    "rule or attack": (36, lambda row: row["name"]),
    "n x d": (15, lambda row: f"{row['n']} x {row['d']:,}"),
    "peak, rows": (10, lambda row: f"{row['rows']:.2f}"),
    "state": (5, lambda row: f"{row['state_rows']:.1f}"),
    "scratch": (7, lambda row: f"{row['scratch_rows']:.2f}"),
    "leanest peer": (12, lambda row: "{rows:.1f} {peer}".format(**b) if (b := row["best"]) else ""),
    "peer / ours": (11, lambda row: harness.times((b := row["best"]) and b["rows"] / row["rows"])),
    "target": (25, lambda row: harness.verdict(row["targets"])),
}


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--n", type=int, default=11)
    parser.add_argument("--d", type=int)
    parser.add_argument("--names", nargs="+", help="only these rules and attacks")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    harness.report("memory", args, measure(args), COLUMNS, plots.memory)


if __name__ == "__main__":
    main()
