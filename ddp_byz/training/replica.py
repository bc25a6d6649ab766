"""The model as DDP sees it on a rank that hosts several workers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_byz.distributed.exchange import Exchange
from ddp_byz.distributed.hook import WholeGradient, split_like
from ddp_byz.training.task import Task


class Replica(nn.Module):
    """DDP carries one gradient a rank. The forward pass computes all the workers' updates, and
    the backward pass hands DDP the first; the hook's exchange finds the others beside it."""

    def __init__(self, task: Task, first_row: torch.Tensor) -> None:
        super().__init__()
        self.trained = nn.ParameterList(task.parameters.values())
        self.first_row = first_row

    def forward(self, compute: Callable[[], None]) -> torch.Tensor:
        compute()
        return _HasGradient.apply(self.first_row, *self.trained)


class _HasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, row: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.gradients = split_like(row, list(parameters))
        return row.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.gradients


def wrap(task: Task, exchange: Exchange, finish: Callable[[], None]) -> DistributedDataParallel:
    """The model under DDP, with the same hook that `register` gives users' models."""
    replica = Replica(task, exchange.rows[0])
    ddp = DistributedDataParallel(
        replica, process_group=exchange.ranks.group, gradient_as_bucket_view=True
    )
    WholeGradient(ddp, exchange.rows[0], exchange.result, finish)
    return ddp
