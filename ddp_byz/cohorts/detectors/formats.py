"""Calibrations of format 1, which version 0.1.1 stored."""

from typing import Any

import numpy as np

from ddp_byz.cohorts.detectors.alignment import Alignment, Reading

FORMAT_VERSION = 2

# Format 1 holds the VAE's tensors as a list, in this order.
VAE_TENSORS = ["centre", "whitening"] + [
    f"{network}.{layer}.{name}"
    for network in ("encoder", "decoder")
    for layer in (0, 2)
    for name in ("weight", "bias")
]


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A calibration of format 1 in the present format. Any other comes back as it is."""
    if state.get("format_version") != 1:
        return state
    scorer = state["scorer"]
    if state["spec"].partition(":")[0] == "vae":
        tensors = dict(zip(VAE_TENSORS, scorer["weights"], strict=True))
        scorer = tensors | {"_extra_state": scorer["spectrum"]}
    absent = {"length_limit": None, "regret_limit": None, "odd_loss": 0.0}
    return state | {"format_version": 2, "scorer": scorer, "settings": {}} | absent


class Format1Alignment(Alignment):
    """For a run that began under format 1: blind to the schedule, and sparing half of a round."""

    def judge(self, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        return super().judge(reading._replace(lr_factor=1.0))

    def lagging(self, trusted: np.ndarray, slack: np.ndarray) -> np.ndarray:
        return np.full_like(slack, np.median(trusted) if len(trusted) else np.nan)
