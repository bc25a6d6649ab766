"""Run a grid of settings. Run again, it does only what is left."""

import argparse
import shlex
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ddp_byz.config.files import check_settings
from ddp_byz.errors import exit_on_error
from ddp_byz.studies.executors.pool import JOBS_PER_GPU
from ddp_byz.studies.grid import read_grid
from ddp_byz.studies.plan import make_plan
from ddp_byz.studies.sweeping import survey, sweep


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with exit_on_error():
        cells = read_grid(arguments.file, check_settings(dict(arguments.set), "--set"))
        if arguments.dry_run:
            survey(make_plan(cells, arguments.out))
            return
        failed = sweep(
            cells,
            arguments.out,
            jobs=arguments.jobs,
            keep=arguments.keep,
            cluster=arguments.cluster,
            resources={key: int(v) if v.isdecimal() else v for key, v in arguments.resources},
        )
    print(f"Next: python -m ddp_byz.report {shlex.quote(str(arguments.out))}")
    if failed:
        raise SystemExit(1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m ddp_byz.sweep", description=__doc__)
    add = parser.add_argument
    add_pairs = partial(
        add, type=_pair, nargs="+", action="extend", default=[], metavar="KEY=VALUE"
    )
    add("file", type=Path, help="a training config whose `grid` maps settings to lists")
    add("--out", type=Path, required=True, help="the folder of the runs")
    add_pairs("--set", help="settings that win over the file and its grid: device=cpu seed=0")
    add(
        "--jobs",
        type=int,
        help=f"runs at a time; unset, one a core or {JOBS_PER_GPU} a GPU. On a cluster, its jobs",
    )
    add("--keep", action="store_true", help="keep finished runs' checkpoints and TensorBoard logs")
    add("--dry-run", action="store_true", help="check the grid, count its runs and stop")
    add("--cluster", choices=["slurm", "local"], help="submit through submitit; local is a trial")
    add_pairs("--resources", help="submitit's parameters for each job: gpus_per_node=1")
    return parser


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=VALUE")
    return key, value


if __name__ == "__main__":
    main()
