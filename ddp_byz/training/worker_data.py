"""Each worker's share of the training set, and its batches."""

import numpy as np

from ddp_byz import tasks
from ddp_byz.common import seeds
from ddp_byz.config.schema import Config

REFERENCE_SAMPLES = 100


class WorkerData:
    """Sample indices by place. One more entry, the last, is the server's clean sample."""

    def __init__(self, config: Config, labels: np.ndarray) -> None:
        self.seed, self.batch_size = config.seed, config.batch_size
        holders = config.workers - config.attackers * (config.data_holders == "honest")
        rng = seeds.generator(config.seed, "partition")
        parts = [
            rng.permutation(p) for p in tasks.partition(config.partition, labels, holders, rng)
        ]
        held = [min(round(config.holdout * len(part)), len(part) - 1) for part in parts]
        self.holdout = np.concatenate([part[:k] for part, k in zip(parts, held, strict=True)])
        kept = [part[k:] for part, k in zip(parts, held, strict=True)]
        self.samples = [kept[worker % holders] for worker in range(config.workers)]
        self.counts = np.array([len(samples) for samples in self.samples], dtype=float)
        self.samples.append(rng.permutation(np.concatenate(kept))[:REFERENCE_SAMPLES])
        self._shuffled: dict[int, tuple[int, np.ndarray]] = {}

    @property
    def steps_per_epoch(self) -> int:
        return max(1, int(self.counts.mean()) // self.batch_size)

    def batches(self, worker: int, first: int, count: int) -> np.ndarray:
        """Batches from an endless run of the worker's shuffled epochs, so that all are full."""
        size = len(self.samples[worker])
        start, stop = first * self.batch_size, (first + count) * self.batch_size
        runs = [
            self._epoch(worker, epoch)[max(0, start - epoch * size) : stop - epoch * size]
            for epoch in range(start // size, (stop - 1) // size + 1)
        ]
        return np.concatenate(runs).reshape(count, self.batch_size)

    def _epoch(self, worker: int, epoch: int) -> np.ndarray:
        if worker not in self._shuffled or self._shuffled[worker][0] != epoch:
            rng = seeds.generator(self.seed, "batches", worker, epoch)
            self._shuffled[worker] = epoch, rng.permutation(self.samples[worker])
        return self._shuffled[worker][1]
