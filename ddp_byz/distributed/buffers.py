"""Buffers, such as BatchNorm's statistics, are combined by the median of all workers' own."""

import numpy as np
import torch
from torch import nn

from ddp_byz.distributed.exchange import Exchange
from ddp_byz.distributed.hook import split_like
from ddp_byz.distributed.placement import Placement
from ddp_byz.distributed.ranks import Ranks
from ddp_byz.rules import make_rule


def saved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that are state. Those left out of `state_dict` are constants and caches."""
    saved = model.state_dict(keep_vars=True)
    return {name: b for name, b in model.named_buffers() if name in saved and not b.is_complex()}


class BufferMedian:
    def __init__(
        self, kind: type[Exchange], ranks: Ranks, placement: Placement, buffers: list[torch.Tensor]
    ) -> None:
        size = sum(buffer.numel() for buffer in buffers)
        like = torch.empty(size, dtype=torch.float64, device=ranks.device)
        self._exchange = kind(ranks, placement, like, make_rule("median"))
        # One dtype at a time, since torch copies many tensors in one launch only then.
        self._groups = [
            [i for i, buffer in enumerate(buffers) if buffer.dtype == dtype]
            for dtype in dict.fromkeys(buffer.dtype for buffer in buffers)
        ]

    def __call__(
        self, own: list[torch.Tensor], out: list[torch.Tensor], present: np.ndarray | None = None
    ) -> None:
        """`own` holds each buffer once for each of this rank's workers; `out` gets the medians."""
        rows = self._exchange.rows
        flats = [torch.cat([own[i].reshape(len(rows), -1) for i in g], dim=1) for g in self._groups]
        torch.cat([flat.double() for flat in flats], dim=1, out=rows)
        self._exchange(present=present)
        medians = self._exchange.result.split([flat.shape[1] for flat in flats])
        for group, flat, median in zip(self._groups, flats, medians, strict=True):
            # A value that all agree on is kept as it is: float64 rounds the largest integers.
            median = torch.where(median == flat[0], flat[0], median.to(flat.dtype))
            targets = [out[i].data for i in group]
            torch._foreach_copy_(targets, split_like(median, targets))
