"""From users' tensors, arrays and lists to `Updates`, and back to the same kind."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_byz.errors import InputError
from ddp_byz.updates import Updates

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_ROWS = 10_000  # the n x n matrices of a rule then take gigabytes


class Form(NamedTuple):
    """How the user's rows looked."""

    shape: tuple[int, ...]
    is_array: bool

    def restore(self, rows: torch.Tensor, *leading: int) -> Any:
        rows = rows.view((*leading, *self.shape))
        return rows.numpy() if self.is_array else rows


def as_updates(x: Any) -> tuple[Updates, Form]:
    """Accept an (n, ...) tensor or array, or n of one shape. Contiguous rows are not copied."""
    if isinstance(x, torch.Tensor | np.ndarray):
        first, whole = x, as_tensor(x)
        _check_size(whole.shape[0] if whole.ndim else 0, whole.numel())
        shape = whole.shape[1:]
        matrix = whole if whole.ndim == 2 else whole.reshape(whole.shape[0], -1)
        parts = [matrix if matrix.stride(1) == 1 else matrix.contiguous()]
    else:
        if not isinstance(x, Iterable):
            raise InputError(f"Updates must be a tensor, an array or a list, not {x!r}.")
        x = list(x)
        rows = [as_tensor(row) for row in x]
        _check_size(len(rows), rows[0].numel() if rows else 0)
        first, shape, dtype, device = x[0], rows[0].shape, rows[0].dtype, rows[0].device
        for i, row in enumerate(rows):
            if row.shape != shape or row.dtype != dtype or row.device != device:
                raise InputError(f"Update {i} is {_tell(row)}, but update 0 is {_tell(rows[0])}.")
        parts = [row.contiguous() if len(shape) == 1 else row.contiguous().view(-1) for row in rows]
    if not all(part.data_ptr() for part in parts):  # kernels read by address
        raise InputError("Updates must hold their own values: not a meta tensor or a DTensor.")
    return Updates.of(parts), Form(shape, not isinstance(first, torch.Tensor))


def as_tensor(x: Any) -> torch.Tensor:
    """A dense tensor of floats with no history. Whole numbers become floats."""
    if not isinstance(x, torch.Tensor):
        x = _from_array(x)
    if x.layout != torch.strided or x.is_complex():
        raise InputError(f"Updates must be dense and real, not {x.layout} of {x.dtype}.")
    if x.dtype not in FLOATS:
        x = x.to(torch.get_default_dtype())
    return x.detach().resolve_neg() if x.requires_grad or x.is_neg() else x


def _from_array(x: Any) -> torch.Tensor:
    try:
        array = np.asarray(x)
    except ValueError:
        raise InputError("An update must be one array, not parts of different shapes.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"Updates must be real numbers, not {array.dtype}.")
    dtype = array.dtype.newbyteorder("=") if array.dtype.char in "efd" else np.float64
    array = np.asarray(array, dtype, order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):  # torch fears that we will write to it
        return torch.from_numpy(array)


def _check_size(n: int, values: int) -> None:
    if n == 0 or values == 0:
        raise InputError("There is nothing to aggregate: pass at least one row of one number.")
    if n > MAX_ROWS:
        raise InputError(f"There are {n:,} rows; the limit is {MAX_ROWS:,}. Is x (n, d)?")


def _tell(row: torch.Tensor) -> str:
    return f"{row.dtype} of shape {tuple(row.shape)} on {row.device}"
