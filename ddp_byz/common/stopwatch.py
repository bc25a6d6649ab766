"""The time of each phase of a step."""

import time
from collections import defaultdict

import torch


class Stopwatch:
    """It runs only in steps that are logged, since on a GPU each reading waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._last: float | None = None
        self.seconds: dict[str, float] = {}

    def start(self, running: bool) -> None:
        self.seconds, self._last = defaultdict(float), self.now() if running else None

    def lap(self, phase: str) -> None:
        if self._last is not None:
            before, self._last = self._last, self.now()
            self.seconds[phase] += self._last - before

    def now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()
