"""Times a step of ResNet-18 under `register` (trimmed mean, f = 1) beside plain DDP.

It also models the traffic of more ranks. With R ranks and a gradient of G bytes, a rank sends:
    plain      2 G (R - 1) / R, as a ring all-reduce; this one is not measured
    sharded    the same: an all-to-all and then an all-gather of slices
    root       G, but rank 0 receives (R - 1) G and sends as much
"wire" is the time that the busiest rank's link takes at --gbits. It leaves out latency, the
overlap of plain DDP with the backward pass, and the help of a broadcast that ranks relay.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
import plots
from harness import Row, milliseconds, times

STEPS = {"cpu": 3, "cuda": 7}
MODELLED_RANKS = (8, 16, 32, 64, 128, 256, 512)


def gradients_sent(exchange: str, ranks: int) -> list[float]:
    if exchange == "root":
        return [ranks - 1] + [1] * (ranks - 1)
    return [2 * (ranks - 1) / ranks] * ranks


def modelled(measured: Row, ranks: int, gbits: float) -> Row:
    exchange = measured["exchange"]
    busiest = max(gradients_sent(exchange, ranks)) * measured["gradient_bytes"]
    # The root receives before it sends, where the others do both at once.
    wire = (2 if exchange == "root" else 1) * busiest * 8 / (gbits * 1e9)
    row = {"exchange": exchange, "ranks": ranks, "gbits": gbits}
    return row | {"modelled_bytes": busiest, "wire_seconds": wire}


def disagreements(row: Row, ranks: int) -> Iterator[str]:
    name = row["exchange"]
    if not row["error"] < 1e-3:
        yield f"{name}: the gradient is {row['error']:.2g} off its definition"
    for rank, sent in enumerate(row["bytes_sent"] or []):
        expected = gradients_sent(name, ranks)[rank] * row["gradient_bytes"]
        if not math.isclose(sent, expected, rel_tol=0.01):  # BatchNorm's buffers add 0.1%
            yield f"{name}: rank {rank} sent {sent:,.0f} bytes, and the model says {expected:,.0f}"


def measure(args: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        script, out = Path(__file__).with_name("ddp_steps.py"), Path(folder, "rows.json")
        given = [script, out, args.device, args.batch, args.side, args.steps or STEPS[args.device]]
        harness.run_quietly([*harness.python(args.ranks), *map(str, given)])
        rows = json.loads(out.read_text())
    for row in rows:
        ratio = row["seconds"] / rows[0]["seconds"]
        row["targets"] = {"1.15x": ratio <= 1.15} if row["exchange"] == "sharded" else {}
        row |= {"times_plain": ratio, "disagreements": list(disagreements(row, args.ranks))}
        yield row | modelled(row, args.ranks, args.gbits)
    yield from (modelled(row, ranks, args.gbits) for row in rows for ranks in MODELLED_RANKS)


def megabytes(counts: list[float] | None) -> str:
    return " ".join(f"{count / 1e6:,.1f}" for count in counts or [])


COLUMNS = {
    "exchange": (8, lambda row: row["exchange"]),
    "ranks": (7, lambda row: f"{row['ranks']} {row.get('backend', '')}"),
    "step, ms": (8, lambda row: milliseconds(row.get("seconds"))),
    "/ plain": (7, lambda row: times(row.get("times_plain"))),
    "MB sent by each rank": (20, lambda row: megabytes(row.get("bytes_sent"))),
    "model: most MB": (14, lambda row: megabytes([row["modelled_bytes"]])),
    "wire, ms": (8, lambda row: milliseconds(row["wire_seconds"])),
    "target": (13, lambda row: harness.verdict(row.get("targets", {}))),
}


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="3 or more")
    parser.add_argument("--batch", type=int, default=32, help="images for each rank")
    parser.add_argument("--side", type=int, default=224, help="of an image, in pixels")
    parser.add_argument("--steps", type=int, help="timed steps of each kind")
    parser.add_argument("--gbits", type=float, default=100, help="a modelled link's Gbit/s")
    args = parser.parse_args()
    if args.ranks < 3:
        parser.error("a trimmed mean with f = 1 needs --ranks 3 or more")
    harness.report("ddp_overhead", args, measure(args), COLUMNS, plots.exchanges)


if __name__ == "__main__":
    main()
