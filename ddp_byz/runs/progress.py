"""How far a run has come, and the summary that this adds up to."""

import os
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import torch

import ddp_byz
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.runs.folder import FORMAT_VERSION

SCORES = ("loss", "accuracy", "test_loss", "holdout_accuracy", "backdoor_success")


@dataclass
class Progress:
    """Plain values, saved in the checkpoint."""

    step: int = 0
    metrics_bytes: int = 0
    latest: dict[str, float] = field(default_factory=dict)  # the last loss and scores
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)

    def advance(self, metrics: dict[str, Any], seconds: float, is_warm: bool) -> None:
        """Count a step. The first after a start also compiles, so its time is kept apart."""
        self.step = metrics["step"]
        self.latest |= {name: metrics[name] for name in SCORES if name in metrics}
        values = {"seconds" if is_warm else "first_seconds": seconds}
        if is_warm:
            values |= {f"phase/{name}": part for name, part in metrics.get("seconds", {}).items()}
        if "byzantine_weight" in metrics:
            values["byzantine_weight"] = metrics["byzantine_weight"]
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = total + value, count + 1

    def mean(self, name: str) -> float | None:
        total, count = self.sums.get(name, (0.0, 0))
        return total / count if count else None

    def summary(self, diverged: bool, ranks: Ranks) -> dict[str, Any]:
        phases = (name for name in self.sums if name.startswith("phase/"))
        return {
            "format_version": FORMAT_VERSION,
            "status": "diverged" if diverged else "finished",
            "steps": self.step,
            **({"accuracy": 0.0, "loss": None} if diverged else self.latest),
            "byzantine_weight": self.mean("byzantine_weight"),
            "seconds_per_step": self.mean("seconds") or self.mean("first_seconds"),
            "phase_seconds": {name.removeprefix("phase/"): self.mean(name) for name in phases},
            "versions": {
                "ddp_byz": ddp_byz.__version__,
                "python": platform.python_version(),
                **{name: version(name) for name in ("torch", "numpy", "numba")},
            },
            "hardware": {
                "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
                "device": torch.cuda.get_device_name() if ranks.device.type == "cuda" else "cpu",
                "ranks": ranks.size,
                "backend": ranks.backend,
                "threads": torch.get_num_threads(),
            },
        }
