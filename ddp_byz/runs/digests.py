"""A run's record of the data and the code that it was made with."""

import json
from contextlib import suppress
from pathlib import Path

from ddp_byz.common.files import atomic_write
from ddp_byz.config.identity import Digests
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError

DIGESTS = "digests.json"


def write_digests(folder: Path, digests: dict[str, str]) -> None:
    with atomic_write(folder / DIGESTS) as file:
        file.write(json.dumps(digests).encode() + b"\n")


def read_digests(folder: Path) -> dict[str, str]:
    """By setting. A run of format 1 has none."""
    path = folder / DIGESTS
    if not path.exists():
        return {}
    try:
        digests = json.loads(path.read_bytes())
        return {"dataset": digests["dataset"]} | digests
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Restore it, or remove it.") from error


def check_same_data(folder: Path, stored: Config, config: Config, digests: Digests) -> None:
    """Raise InputError unless `config` gives the data that the run in `folder` had.

    Without a record, that is taken to be what its `stored` settings give now, or to have moved.
    """
    now = digests.of_data(config)
    before = read_digests(folder).get("dataset")
    if before is None and Path(stored.data_dir).expanduser().exists():
        with suppress(InputError):
            before = digests.of_data(stored)
    if before not in (None, now):
        raise InputError(
            f"Cannot resume {folder}: {config.dataset} with --data-dir {config.data_dir} gives "
            f"other data than the run had, from {stored.data_dir}. Restore it, or change --out."
        )
