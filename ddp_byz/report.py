"""Turn a folder of runs into tables, figures and one page."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ddp_byz.errors import exit_on_error
from ddp_byz.studies.reporting import report


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ddp_byz.report", description=__doc__)
    parser.add_argument("folder", type=Path, help="a sweep's --out, or any folder of runs")
    parser.add_argument("--out", type=Path, help="where the report goes; unset, the same folder")
    parser.add_argument(
        "--last", type=int, default=1, metavar="K", help="average each run's last K evaluations"
    )
    arguments = parser.parse_args(argv)
    with exit_on_error():
        report(arguments.folder, arguments.out, last=arguments.last)


if __name__ == "__main__":
    main()
