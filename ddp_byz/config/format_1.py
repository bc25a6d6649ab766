"""Settings that version 0.1.1 stored, which keep the meaning that they had then."""

from collections.abc import Mapping
from typing import Any

from ddp_byz.rules.earlier_defaults import as_in_format_1

SETTINGS = frozenset(
    {
        *("gar", "attack", "workers", "byzantine", "tolerate", "mode", "dataset", "data_dir"),
        *("partition", "data_holders", "holdout", "model", "optimizer", "lr", "schedule"),
        *("batch_size", "epochs", "steps", "momentum", "local_steps", "cohort_size"),
        *("cohort_fraction", "detector", "defense", "exchange", "device", "precision", "seed"),
        *("log_every", "eval_every", "checkpoint_every", "timeout"),
    }
)


def migrate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with what that format left unsaid written out."""
    layout = {} if settings["dataset"] == "mnist" else {"data_layout": "literal"}
    return {**settings, **layout, "gar": as_in_format_1(settings["gar"])}
