"""The format of checkpoint.pt.

It holds the entries of `Trainer.state_dict()`, and beside them the run's `settings`, its length in
`steps` and its `progress`. Some checkpoints of format 1 lack the `settings`.
"""

from pathlib import Path
from typing import Any

from ddp_byz.common.files import load_tensors, save_tensors
from ddp_byz.errors import InputError

FORMAT_VERSION = 1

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
    return checkpoint
