"""Launches a GPU program with little work on the host, or finds that Triton cannot run here."""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ddp_byz.common.torch_private import current_raw_stream
from ddp_byz.kernels import reference, warn_of_plain_torch
from ddp_byz.kernels.gpu.triton_private import relaunch
from ddp_byz.kernels.rows import Rows

KINDS = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}
OPTIONS = {"enable_fp_fusion": True}  # multiply and add as one, which Triton 3.10 will not assume

_compiled: dict[tuple[Any, ...], Any] = {}
_failures: list[str] = []


class Card(NamedTuple):
    """What the choice of programs needs to know of a GPU."""

    warps: int  # enough to fill it, and few enough to sum their results quickly
    is_amd: bool
    has_fast_gram: bool  # by tensor cores for float64, as on the A100 and the H100

    @classmethod
    def of(cls, multiprocessors: int, capability: int, is_amd: bool = False) -> "Card":
        return cls(16 * multiprocessors, is_amd, not is_amd and capability in (80, 90))


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter takes CPU tensors
        return Card.of(multiprocessors=4, capability=89)
    card, is_amd = torch.cuda.get_device_properties(device), torch.version.hip is not None
    return Card.of(card.multi_processor_count, 10 * card.major + card.minor, is_amd)


class Launch(NamedTuple):
    program: Any
    grid: tuple[int, int]
    warps: int
    table: tuple[np.ndarray, ...]  # copied to the GPU, end to end
    arguments: tuple[int, ...]
    constants: tuple[Any, ...]


class CannotBuild(RuntimeError):
    """Triton lacks a C compiler, Python's headers or a driver, or does not support the card."""


def or_plain_torch(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Once a program has failed to build, the reference's kernel of the same name serves."""

    @wraps(kernel)
    def call(*arguments: Any) -> Any:
        if not _failures:
            try:
                return kernel(*arguments)
            except CannotBuild as error:
                warn_of_plain_torch(str(error))
                _failures.append(str(error))
        return getattr(reference, kernel.__name__)(*arguments)

    return call


def start(launch: Launch, rows: Rows) -> None:
    """Launch on the rows' device. After the first time, skip Triton's slow search of its cache."""
    program, grid, warps, table, arguments, constants = launch
    device = rows.device.index
    with torch.cuda.device(-1 if device is None else device):
        stream = 0 if device is None else current_raw_stream(device)
        packed = b"".join([part.tobytes() for part in table])
        upload = _upload if len(packed) <= 1 << 16 else _upload.__wrapped__
        uploaded = upload(packed, rows.device, stream)
        values = uploaded.data_ptr(), *arguments, KINDS[rows.dtype], *constants
        key = id(program), device, rows.dtype, constants
        if (kernel := _compiled.get(key)) is not None:
            return relaunch(kernel, grid, values, stream)
        try:
            _compiled[key] = program[grid](*values, num_warps=warps, **OPTIONS)
        except Exception as error:  # Triton has no one class for these
            raise CannotBuild(f"{type(error).__name__}: {error}") from error


@lru_cache(maxsize=256)
def _upload(packed: bytes, device: torch.device, stream: int) -> torch.Tensor:
    """A table on the device. Training steps reuse their addresses, so most are already there."""
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8).to(device, non_blocking=True)
