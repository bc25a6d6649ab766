"""Every use of a name that torch does not document. A test tries each, and names any that goes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import stateless


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With no sources, nothing is copied. On a GPU, tensors of one dtype take one launch."""
    if sources:
        torch._foreach_copy_(list(targets), list(sources))


def swapped_state(model: nn.Module, state: dict[str, Tensor]) -> AbstractContextManager[None]:
    """As within `functional_call`, but for a backward pass too. `state` gets what is assigned."""
    return stateless._reparametrize_module(model, state, tie_weights=True)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the wrapper of `torch.compile`, if there is one."""
    return getattr(model, "_orig_mod", model)


def delays_all_reduce(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._delay_all_reduce_params)


def uses_python_reducer(ddp: DistributedDataParallel) -> bool:
    return ddp._use_python_reducer


def reduced_parameters(ddp: DistributedDataParallel) -> set[Tensor]:
    """The parameters that DDP waits for, which were chosen when it was built."""
    return {p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()}


def current_raw_stream(device_index: int) -> int:
    """The current CUDA stream's handle, without the cost of building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)
