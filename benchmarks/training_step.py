"""Times the paper's step and the thesis's round beside ByzFL's, phase by phase.

The step: 11 workers of whom 4 attack (IPM), Krum, the CNN, batches of 64, Adam.
The round: 100 honest clients, the MLP, 5 local steps on batches of 20, averaged.
The audit: the step with 11 honest workers and `witness`, beside the mean and `--audit 1`.
Times are means, with logging but without the first step, evaluation and checkpoints.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

import baselines
import harness
import plots
from harness import Row, milliseconds, times
from peers import is_installed

from ddp_byz.config.schema import Config
from ddp_byz.runs.loop import run

NEVER = 10**6
STEPS = {
    "cpu": {"step": 21, "round": 11, "audit": 41},
    "cuda": {"step": 101, "round": 21, "audit": 101},
}
SET_UPS = {
    "step": {"gar": "krum", "attack": "ipm", "holdout": 0.0},  # a holdout only adds evaluation
    "round": {"mode": "hierarchical", "defense": "none"},
    "audit": {"gar": "witness", "holdout": 0.0},
}
VARIANTS = {
    "step": {"no diagnostics": {"log_every": NEVER}, "seesaw": {"attack": "seesaw"}},
    "audit": {"mean": {"gar": "mean"}, "audit 1": {"audit": 1}},
    "round": {"default defence": {"defense": Config.defense}},
}


def ours(settings: Row, ranks: int = 1) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        if ranks == 1:
            run(Config.of(**settings), out, quiet=True)
        else:
            harness.run_quietly(harness.train_command(settings, out, ranks))
        summary = json.loads((out / "summary.json").read_text())
    if summary["status"] != "finished":
        raise RuntimeError(f"The run {summary['status']}, so its time means nothing: {settings}")
    seconds, phases = summary["seconds_per_step"], summary["phase_seconds"]
    return {"seconds": seconds, "phases": phases, "loss": summary["loss"]}


def in_turns(runs: dict[str, Callable[[], Row]], repeats: int) -> dict[str, Row]:
    """Each one's median run. They take turns, since a machine's speed drifts by more than 10%."""
    turns = [{name: start() for name, start in runs.items()} for _ in range(repeats)]
    by_time = itemgetter("seconds")
    return {name: sorted((t[name] for t in turns), key=by_time)[repeats // 2] for name in runs}


def contenders(set_up: str, args: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    steps = args.steps or STEPS[args.device][set_up]
    settings = SET_UPS[set_up] | {"device": args.device, "steps": steps}
    settings |= {"eval_every": NEVER, "checkpoint_every": NEVER}
    if args.model:
        settings["model"] = args.model
    config = Config.of(**settings)
    runs: dict[str, Callable[[], Row]] = {}
    if set_up == "step":
        runs["bare gradients"] = partial(baselines.bare_gradients, config)
    if is_installed("byzfl") and set_up != "audit":
        runs["ByzFL"] = partial(baselines.byzfl_step, config)
    runs["ours"] = partial(ours, settings)
    for name, changes in VARIANTS[set_up].items():
        runs[f"ours, {name}"] = partial(ours, settings | changes)
    rows = in_turns(runs, args.repeats)
    yield from rows.items()
    alone = rows["ours"]
    exchanges = args.exchanges if set_up == "step" else ["root"]  # a round goes through its edges
    for exchange in exchanges if args.ranks > 1 else []:
        row = ours(settings | {"exchange": exchange}, args.ranks)
        # On a GPU, workers that are batched differently draw other dropout masks.
        if args.device == "cpu" and not math.isclose(row["loss"], alone["loss"], rel_tol=0.01):
            row["disagreements"] = [f"{set_up}: loss {row['loss']}, but {alone['loss']} alone"]
        yield f"ours, {args.ranks} ranks, {exchange}", row


def targets(row: Row, cuda: bool) -> dict[str, bool]:
    if row["name"] == "ours, no diagnostics":
        return {"diagnostics under 3%": row["times_ours"] > 1 / 1.03}
    if row["name"] == "ours, audit 1":
        return {"1.2x ours": row["times_ours"] <= 1.2}
    if row["name"] not in ("ours", "ours, seesaw") or row["set_up"] == "audit":
        return {}
    if row["set_up"] == "step" and not cuda:
        return {"1.15x bare": row["times_bare"] <= 1.15}
    least = 6 if row["set_up"] == "step" else 10 if cuda else 3
    return {f"{least}x": row["speedup"] >= least} if row["speedup"] else {}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for set_up in args.set_ups:
        known = {}
        for name, row in contenders(set_up, args):
            seconds = known[name] = row["seconds"]
            bare, peer, alone = map(known.get, ("bare gradients", "ByzFL", "ours"))
            row = {"set_up": set_up, "name": name, "speedup": peer and peer / seconds} | row
            row |= {"times_bare": bare and seconds / bare, "times_ours": alone and seconds / alone}
            yield row | {"targets": targets(row, args.device == "cuda")}


def phases_cell(row: Row) -> str:
    return ", ".join(f"{name} {milliseconds(s)}" for name, s in row["phases"].items() if s)


COLUMNS = {
    "set-up": (6, lambda row: row["set_up"]),
    "run": (24, lambda row: row["name"]),
    "ms": (6, lambda row: milliseconds(row["seconds"])),
    "ByzFL / this": (12, lambda row: times(row["speedup"])),
    "this / bare": (11, lambda row: times(row["times_bare"])),
    "this / ours": (11, lambda row: times(row["times_ours"])),
    "target": (28, lambda row: harness.verdict(row["targets"])),
    "phases, ms": (10, phases_cell),
}


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--set-ups", nargs="+", choices=list(SET_UPS), default=list(SET_UPS))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--repeats", type=int, default=5, help="of each run in one process")
    parser.add_argument("--model", help="in place of each set-up's own")
    parser.add_argument("--ranks", type=int, default=4, help="under torchrun; 1 leaves it out")
    parser.add_argument("--exchanges", nargs="+", choices=["root", "sharded"], default=["root"])
    args = parser.parse_args()
    harness.report("training_step", args, measure(args), COLUMNS, plots.phases)


if __name__ == "__main__":
    main()
