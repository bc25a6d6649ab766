"""From users' tensors, arrays, lists and mappings to `Updates`, and back to the same kind."""

import warnings
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch

from ddp_byz.errors import InputError
from ddp_byz.updates.layout import Layout
from ddp_byz.updates.updates import Updates

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_ROWS = 10_000  # the n x n matrices of a rule then take gigabytes


class UserFormat(NamedTuple):
    """The shape of one of the user's updates, and whether it was a tensor."""

    shape: tuple[int, ...]
    is_tensor: bool

    def restore(self, rows: torch.Tensor, *leading: int) -> Any:
        rows = rows.view((*leading, *self.shape))
        return rows if self.is_tensor else rows.numpy()


def as_updates(x: Any, layers: Mapping[str, int] | None = None) -> tuple[Updates, UserFormat]:
    """Accept an (n, ...) tensor or array, or n of one shape. Contiguous rows are not copied."""
    if isinstance(x, torch.Tensor | np.ndarray):
        first, whole = x, as_tensor(x)
        _check_size(whole.shape[0] if whole.ndim else 0, whole.numel())
        shape = whole.shape[1:]
        matrix = whole if whole.ndim == 2 else whole.reshape(whole.shape[0], -1)
        parts = [matrix if matrix.stride(1) == 1 else matrix.contiguous()]
    else:
        x = _listed(x)
        rows = [as_tensor(row) for row in x]
        _check_size(len(rows), rows[0].numel() if rows else 0)
        first, shape, dtype, device = x[0], rows[0].shape, rows[0].dtype, rows[0].device
        for i, row in enumerate(rows):
            if row.shape != shape or row.dtype != dtype or row.device != device:
                raise InputError(f"Update {i} is {_tell(row)}, but update 0 is {_tell(rows[0])}.")
        parts = [row.contiguous() if len(shape) == 1 else row.contiguous().view(-1) for row in rows]
    if not all(part.data_ptr() for part in parts):  # kernels read by address
        raise InputError("Updates must hold their own values: not a meta tensor or a DTensor.")
    layout = None if layers is None else Layout.of_layers(layers)
    if layout and (layout.d != shape.numel() or min(map(len, layout.layers.values())) == 0):
        raise InputError(f"layers must give positive sizes that add up to {shape.numel():,}.")
    return Updates.of(parts, layout), UserFormat(shape, isinstance(first, torch.Tensor))


def as_tensor(x: Any) -> torch.Tensor:
    """A dense tensor of floats with no history. Whole numbers become floats."""
    if not isinstance(x, torch.Tensor):
        x = _from_array(x)
    if x.layout != torch.strided or x.is_complex() or x.is_quantized or x.is_nested:
        raise InputError(f"Updates must be dense and real, not {x.layout} of {x.dtype}.")
    if x.dtype not in FLOATS:
        x = x.to(torch.get_default_dtype())
    return x.detach().resolve_neg() if x.requires_grad or x.is_neg() else x


def _listed(x: Any) -> list[Any]:
    """Only containers whose iteration gives their rows: a set has no order, a frame gives names."""
    if isinstance(x, Mapping):
        return list(x.values())
    if isinstance(x, Sequence | Iterator | ValuesView) and not isinstance(x, bytes | bytearray):
        return list(x)
    _refuse_annotated(x)
    raise InputError(
        f"Updates must be a tensor, an array or a list, or a mapping from ids to updates, "
        f"not a {type(x).__name__}."
    )


def _refuse_annotated(x: Any) -> None:
    """Masks and labels say which numbers count and where they belong, and NumPy would drop them."""
    if type(x) is np.ndarray:
        return
    if hasattr(x, "to_numpy"):
        raise InputError(f"A {type(x).__name__} has labels, which are not read. Pass .to_numpy().")
    if np.ma.is_masked(x):
        raise InputError("Masks are not read. Pass .filled(np.nan) to mark values as missing.")
    if isinstance(x, list | tuple) and x and not np.isscalar(x[0]):
        for part in x:
            _refuse_annotated(part)


def _from_array(x: Any) -> torch.Tensor:
    _refuse_annotated(x)
    try:
        array = np.asarray(x)
    except ValueError:
        raise InputError("An update must be one array, not parts of different shapes.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"Updates must be real numbers, not {array.dtype}.")
    dtype = array.dtype.newbyteorder("=") if array.dtype.char in "efd" else np.float64
    array = np.asarray(array, dtype, order="C")
    if 1 in array.shape:  # such an axis may have any stride, and torch refuses a negative one
        array = np.frombuffer(array.ravel().data, array.dtype).reshape(array.shape)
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
