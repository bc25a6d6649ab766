"""What goes into the aggregator's step, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ddp_byz.cohorts import Round, Verdict
from ddp_byz.rules.context import NO_ONE
from ddp_byz.updates import Updates


@dataclass(frozen=True, kw_only=True)
class Submission:
    """What a rank's workers hand in, beside the rows that they wrote into the exchange."""

    buffers: Sequence[torch.Tensor] = ()  # each of the model's, once for each of the workers
    # The simulation's secrets, which only the attack is told. Both are places, on any rank.
    attacking: np.ndarray = field(default_factory=NO_ONE.copy)
    idle: np.ndarray = field(default_factory=NO_ONE.copy)  # attackers who computed nothing


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The outcome of a step. Its tensors and rows are valid until the next."""

    # The same on every rank.
    result: torch.Tensor  # d numbers: the aggregated update
    buffers: Sequence[torch.Tensor] = ()  # the model's next ones, unless no worker's count
    skipped: bool = False  # too few rows were kept for the rule, so the model stays as it is
    rejected: np.ndarray  # for each place, whether its row or its cohort's was
    removed: Sequence[tuple[int, str]] = ()  # places, each with the evidence against its worker

    # Only on the ranks that ran the rule.
    updates: Updates | None = None  # the rows that it was given
    row: Updates | None = None  # the result, as a sum of them where it is one
    round: Round | None = None  # in hierarchical mode, what the server saw
    verdict: Verdict | None = None  # and what it made of that

    @property
    def weights(self) -> np.ndarray | None:
        """Each of the updates' weight in the result; None if it is no sum of them, as a median."""
        if self.updates is None or self.row is None:
            return None
        weights = self.row.weights_on(self.updates)
        return None if weights is None else weights[0]
