"""The DDP communication hook: from DDP's buckets to one whole gradient, and back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_byz.common.tensors import split_like
from ddp_byz.common.torch_private import copy_each
from ddp_byz.errors import InputError


def trained_parameters(ddp: DistributedDataParallel) -> dict[str, torch.nn.Parameter]:
    """The parameters whose gradients DDP reduces, in the order of the whole gradient."""
    named, ignored = ddp.module.named_parameters(), ddp.parameters_to_ignore
    return {name: p for name, p in named if p.requires_grad and name not in ignored}


class _Bucket(NamedTuple):
    buffer: torch.Tensor
    gradients: list[torch.Tensor]
    sent: list[torch.Tensor]
    received: list[torch.Tensor]


class WholeGradient:
    """Copies buckets to `sent`, calls `when_whole` after the last, and copies `received` back.

    DDP regroups and reorders its buckets, so places are keyed by parameter. A rule thus sees
    the same coordinates at every step, whatever `bucket_cap_mb` or the memory format is.
    """

    when_whole: Callable[[], None]

    def __init__(
        self, ddp: DistributedDataParallel, sent: torch.Tensor, received: torch.Tensor
    ) -> None:
        parameters: list[torch.Tensor] = list(trained_parameters(ddp).values())
        self._sent = dict(zip(parameters, split_like(sent, parameters), strict=True))
        self._received = dict(zip(parameters, split_like(received, parameters), strict=True))
        self._known: dict[int, _Bucket] = {}
        self._waiting: list[tuple[_Bucket, torch.futures.Future[torch.Tensor]]] = []
        self._missing = len(parameters)
        try:
            ddp.register_comm_hook(self, robust_hook)
        except RuntimeError as error:
            raise InputError(
                f"This model cannot take another communication hook. {error}"
            ) from None
        ddp.broadcast_buffers = False  # else rank 0's would go round the hook

    def __getstate__(self) -> None:
        """DDP copies and pickles a hook's state, though the copy of the model gets no hook."""

    def add(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        known = self._known.get(buffer.data_ptr()) or self._map(bucket)
        copy_each(known.sent, known.gradients)
        devices = None if buffer.device.type == "cpu" else [buffer.device]
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        self._waiting.append((known, future))
        # Parameters are counted, since under static_graph `is_last` may never be true.
        self._missing -= len(known.sent)
        if self._missing == 0:
            self._finish()
        return future

    def _finish(self) -> None:
        waiting, self._waiting, self._missing = self._waiting, [], len(self._sent)
        self._known = {bucket.buffer.data_ptr(): bucket for bucket, _ in waiting}
        self.when_whole()
        for bucket, future in waiting:
            copy_each(bucket.gradients, bucket.received)
            future.set_result(bucket.buffer)

    def _map(self, bucket: dist.GradBucket) -> _Bucket:
        buffer, parameters = bucket.buffer(), bucket.parameters()
        # DDP lays a gradient out like its parameter, which `bucket.gradients()` ignores.
        gradients = [
            buffer.as_strided(p.shape, _bucket_strides(p), gradient.storage_offset())
            for p, gradient in zip(parameters, bucket.gradients(), strict=True)
        ]
        sent, received = ([views[p] for p in parameters] for views in (self._sent, self._received))
        return _Bucket(buffer, gradients, sent, received)


def _bucket_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return parameter.stride() if dense else torch.empty(parameter.shape, device="meta").stride()


def robust_hook(
    state: WholeGradient, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    return state.add(bucket)
