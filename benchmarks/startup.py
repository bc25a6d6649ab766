"""Times the way from a command to its first step, beside that of importing torch.

"cold" starts with empty caches of compiled kernels and calibrations; "warm" finds them filled.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import plots
from harness import Row

JOBS = {
    "paper": {"gar": "krum", "attack": "seesaw"},
    "thesis": {"mode": "hierarchical", "attack": "sign_flip"},
}
CACHES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def first_step(settings: Row, ranks: int, caches: Path) -> Row:
    """Start a run, and stop it once its first line of metrics is written."""
    environment = os.environ | {name: str(caches / name) for name in CACHES}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics = Path(folder, "run", "metrics.jsonl")
        command = harness.train_command(settings | {"log_every": 1}, metrics.parent, ranks)
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            try:
                while not (metrics.exists() and "\n" in metrics.read_text()):
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"{' '.join(command)} made no step:\n{log.read()}")
                    time.sleep(0.01)
                seconds = time.perf_counter() - start
            finally:
                process.terminate()
        return {"seconds": seconds, "loss": json.loads(metrics.read_text().split("\n")[0])["loss"]}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    floor, _ = harness.timed(harness.run_quietly, [sys.executable, "-c", "import torch"], "cpu")
    yield {"name": "import torch", "seconds": floor, "times_import": 1}
    for job in args.jobs:
        for ranks in args.ranks:
            with tempfile.TemporaryDirectory() as caches:
                losses = []
                for state in ("cold", "warm"):
                    row = first_step(JOBS[job] | {"device": args.device}, ranks, Path(caches))
                    name = f"{job}, {'one process' if ranks == 1 else f'{ranks} ranks'}, {state}"
                    losses.append(row["loss"])
                    if not math.isclose(losses[0], losses[-1], rel_tol=1e-3):
                        row["disagreements"] = [f"{name}: the first losses are {losses}"]
                    yield {"name": name, "times_import": row["seconds"] / floor} | row


COLUMNS = {
    "command": (26, lambda row: row["name"]),
    "seconds": (7, lambda row: f"{row['seconds']:.2f}"),
    "/ import torch": (14, lambda row: harness.times(row["times_import"])),
}


def main() -> None:
    parser = harness.flags(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=["paper"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 4])
    args = parser.parse_args()
    harness.report("startup", args, measure(args), COLUMNS, plots.startup)


if __name__ == "__main__":
    main()
