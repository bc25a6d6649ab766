"""A model's tensors, and their places in one flat row."""

from collections.abc import Sequence

from torch import Tensor, nn


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of the last dimension, shaped like each tensor in turn."""
    runs = flat.split([tensor.numel() for tensor in tensors], dim=-1)
    leading = flat.shape[:-1]
    return [run.view((*leading, *t.shape)) for run, t in zip(runs, tensors, strict=True)]


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are state. Those left out of `state_dict` are constants and caches."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))  # wrappers may rename them
    return {name: b for name, b in model.named_buffers() if id(b) in saved and not b.is_complex()}
