"""Accuracy, loss and the backdoor's success, with the batches shared among the ranks."""

from collections.abc import Callable

import numpy as np
import torch

from ddp_byz.attacks.poisoning import Backdoor
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.tasks import Split
from ddp_byz.tasks.classification import Task

BATCH = {"cpu": 128, "cuda": 1024}
SMALL_MODEL = 100_000  # weights; its batches must be larger to outweigh their overhead


def evaluate(task: Task, ranks: Ranks, attack: object, holdout: np.ndarray) -> dict[str, float]:
    scores = {}
    scores["accuracy"], scores["test_loss"] = _score(task, ranks, task.test)
    if len(holdout):
        scores["holdout_accuracy"], _ = _score(task, ranks, task.train, holdout)
    if isinstance(attack, Backdoor):
        others = np.flatnonzero(task.test.labels.cpu().numpy() != attack.target)
        aims = Split(task.test.inputs, torch.full_like(task.test.labels, attack.target))
        success, _ = _score(task, ranks, aims, others, lambda x: attack.stamp(x, task.facts))
        scores["backdoor_success"] = success
    return scores


def _score(
    task: Task,
    ranks: Ranks,
    split: Split,
    samples: np.ndarray | None = None,
    alter: Callable[[torch.Tensor], torch.Tensor] = lambda inputs: inputs,
) -> tuple[float, float]:
    count = len(split.labels if samples is None else samples)
    size = BATCH["cuda" if len(task.weights) < SMALL_MODEL else task.device.type]
    starts = range(0, count, size)
    # A sum for each batch, so that the total does not depend on the number of ranks.
    sums = torch.zeros(len(starts), 2, dtype=torch.float64, device=task.device)
    with task.evaluating():
        for batch in range(ranks.rank, len(starts), ranks.size):
            run = slice(starts[batch], starts[batch] + size)
            inputs, labels = (x[run if samples is None else samples[run]] for x in split)
            logits = task.model(alter(inputs)).float()
            highest, guesses = logits.max(dim=1)
            sums[batch, 0] = ((guesses == labels) & highest.isfinite()).sum()
            sums[batch, 1] = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    right, loss = ranks.sum(sums.cpu().numpy()).sum(axis=0) / max(count, 1)
    return float(right), float(loss)
