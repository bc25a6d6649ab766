"""Buffers, such as BatchNorm's statistics, are combined by the median of all workers' own."""

import numpy as np
import torch
from torch import nn

from ddp_byz.distributed.exchange import Exchange
from ddp_byz.distributed.hook import split_like
from ddp_byz.rules import make_rule


def saved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that are state. Those left out of `state_dict` are constants and caches."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))  # wrappers may rename them
    return {name: b for name, b in model.named_buffers() if id(b) in saved and not b.is_complex()}


class BufferMedian:
    """It travels as the updates of the given exchange do."""

    def __init__(self, beside: Exchange) -> None:
        self._exchange = beside
        self._layout: list[tuple[int, torch.dtype]] = []

    def _lay_out(self, buffers: list[torch.Tensor]) -> None:
        """Some buffers get their size only from a batch, as quantisation's do."""
        layout = [(buffer.numel(), buffer.dtype) for buffer in buffers]
        if layout == self._layout:
            return
        self._layout, old = layout, self._exchange
        like = old.result.new_empty(sum(size for size, _ in layout), dtype=torch.float64)
        self._exchange = type(old)(old.ranks, old.placement, like, make_rule("median"))
        # One dtype at a time, since torch copies many tensors in one launch only then.
        self._groups = [
            [i for i, buffer in enumerate(buffers) if buffer.dtype == dtype]
            for dtype in dict.fromkeys(buffer.dtype for buffer in buffers)
        ]

    def __call__(
        self, own: list[torch.Tensor], out: list[torch.Tensor], present: np.ndarray | None = None
    ) -> None:
        """`own` holds each buffer once for each of this rank's workers; `out` gets the medians."""
        self._lay_out(out)
        rows = self._exchange.rows
        flats = [torch.cat([own[i].reshape(len(rows), -1) for i in g], dim=1) for g in self._groups]
        torch.cat([flat.double() for flat in flats], dim=1, out=rows)
        rows.clamp_(-1e300, 1e300)  # to a median, infinities such as a mask's would be missing
        self._exchange(present=present)
        medians = self._exchange.result.split([flat.shape[1] for flat in flats])
        for group, flat, median in zip(self._groups, flats, medians, strict=True):
            # A value that all agree on is kept as it is: float64 rounds the largest integers.
            median = torch.where(median == flat[0], flat[0], median.to(flat.dtype))
            targets = [out[i].data for i in group]
            torch._foreach_copy_(targets, split_like(median, targets))
