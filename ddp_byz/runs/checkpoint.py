"""The format of checkpoint.pt.

It holds the entries of `Trainer.state_dict()`, and beside them the run's `settings`, its length in
`steps` and its `progress`. Some checkpoints of format 1 lack the `settings`.
"""

import math
from pathlib import Path
from typing import Any

from ddp_byz.common.files import load_tensors, save_tensors
from ddp_byz.config import format_1
from ddp_byz.errors import InputError

FORMAT_VERSION = 2

Checkpoint = dict[str, Any]


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    save_tensors({"format_version": FORMAT_VERSION, **checkpoint}, path)


def load_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, in today's format."""
    try:
        checkpoint = load_tensors(path)
    except InputError as error:
        way_out = "Restore it, or remove it and any summary.json to make the run again."
        raise InputError(f"{error} {way_out}") from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}: upgrade ddp_byz to open it.")
    if version is None or "progress" not in checkpoint:
        raise InputError(f"{path} is not the checkpoint of a run. Change --out.")
    return _from_format_1(checkpoint) if version == 1 else checkpoint


def _from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    """It had no ledger: the mode held the removals, and the defence all else against clients."""
    mode = checkpoint.pop("mode")
    ledger: dict[str, Any] = {}
    if (server := mode.get("server")) is not None:
        defense = server["defense"]
        ledger["removals"] = [
            [r["client"], r["round"] - 1, r["evidence"]] for r in mode["removals"]
        ]
        ledger["suspicion"] = defense.pop("suspicion")
        if {"names", "members", "rounds", "excess", "alignment"} <= defense.keys():  # `belief`
            ledger |= {name: defense.pop(name) for name in ("members", "rounds", "names")}
            ledger["readings"] = {name: defense.pop(name) for name in ("excess", "alignment")}
            defense["calm"] = -math.inf  # it left out no round's alignments
    if "settings" in checkpoint:
        checkpoint["settings"] = format_1.migrate(checkpoint["settings"])
    return checkpoint | {"ledger": ledger, "server": server}
