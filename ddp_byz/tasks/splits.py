"""A dataset as tensors in memory, and how other forms of data become one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddp_byz.errors import InputError


class Split(NamedTuple):
    inputs: Tensor  # float32, or int64 tokens
    labels: Tensor  # int64


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input."""
        return tuple(self.train.inputs.shape[1:])


def as_dataset(pair: Any) -> Dataset:
    """From (train, test), each an (inputs, labels) pair or a map-style torch dataset."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"It must return (train, test), not a {type(pair).__name__}.")
    train, test = _as_split(pair[0], "training"), _as_split(pair[1], "test")
    if train.inputs.shape[1:] != test.inputs.shape[1:] or train.inputs.dtype != test.inputs.dtype:
        forms = [f"{tuple(x.shape[1:])} of {x.dtype}" for x, _ in (train, test)]
        raise InputError(f"Its training inputs are {forms[0]}, but its test inputs {forms[1]}.")
    if train.inputs.dtype == torch.uint8 and train.inputs.ndim in (3, 4):
        inputs = _standardise(train.inputs, test.inputs)
    else:
        is_token = not train.inputs.is_floating_point()
        inputs = [x.long() if is_token else x.float() for x, _ in (train, test)]
    classes = int(max(train.labels.max(), test.labels.max())) + 1
    return Dataset(Split(inputs[0], train.labels), Split(inputs[1], test.labels), classes)


def _as_split(data: Any, name: str) -> Split:
    if isinstance(data, torch.utils.data.Dataset):
        data = _collate(data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(f"Its {name} set must hold inputs and labels, and nothing else.")
    inputs, labels = (torch.as_tensor(part, device="cpu").detach() for part in data)
    if labels.ndim != 1 or len(labels) != len(inputs) or len(labels) == 0:
        raise InputError(
            f"Its {name} set has inputs of shape {tuple(inputs.shape)} and labels of shape "
            f"{tuple(labels.shape)}. It needs samples, and one label for each."
        )
    if labels.is_floating_point() or labels.min() < 0:
        raise InputError(f"Its {name} labels must be integers that count the classes from 0.")
    if inputs.is_floating_point() and not inputs.isfinite().all():
        raise InputError(f"Its {name} inputs hold NaN or infinite values.")
    return Split(inputs, labels.long())


def _collate(samples: torch.utils.data.Dataset) -> list[Tensor]:
    batches = torch.utils.data.DataLoader(samples, batch_size=1024)
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def _standardise(train: Tensor, test: Tensor) -> list[Tensor]:
    """Images of bytes as (N, C, H, W), scaled by each channel's training mean and deviation."""
    if train.ndim == 3:
        train, test = train[:, None], test[:, None]
    # A histogram is exact, so the result does not depend on the number of threads.
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in train.unbind(1)])
    shares, levels = counts.double() / counts[0].sum(), torch.arange(256.0).double()
    mean = (shares * levels).sum(1, keepdim=True)
    std = (shares * (levels - mean) ** 2).sum(1, keepdim=True).sqrt()
    shift, scale = mean.float()[..., None], std.where(std > 0, 1).float()[..., None]
    # NumPy asks for huge pages, which makes filling this much new memory several times faster.
    centred = [np.subtract(x.numpy(), shift.numpy(), order="C") for x in (train, test)]
    return [torch.from_numpy(images).div_(scale) for images in centred]
