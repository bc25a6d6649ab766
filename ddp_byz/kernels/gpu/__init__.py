"""The CUDA back end: picks each program's shape, and launches it with little work on the host."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ddp_byz.kernels import reference
from ddp_byz.kernels.gpu import columns, products
from ddp_byz.kernels.gpu.triton_private import relaunch
from ddp_byz.kernels.networks import order_networks
from ddp_byz.kernels.rows import Rows

KINDS = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}
NETWORK_ROWS = 128  # a thread has 255 registers
SELECTION_ROWS = 4096

_compiled: dict[tuple[Any, ...], Any] = {}

fill, noise = reference.fill, reference.noise  # torch's own kernels serve


def combine(rows: Rows, mix: np.ndarray | None, out: torch.Tensor) -> None:
    addresses, weights = rows.terms(mix)
    m, terms = addresses.shape
    block, unroll = (1024, 1) if terms == 1 else (256, 4)
    step, copies = out.stride(0) * rows.dtype.itemsize, out.shape[0] // m
    arguments = out.data_ptr(), step, copies, rows.width, m, terms
    grid, constants = (m * _ceil(rows.width, block), 1), (block, unroll, copies > 1)
    _launch(columns.combine, grid, 4, rows, (addresses, weights), arguments, constants)


def order_mean(
    rows: Rows, mix: np.ndarray | None, count: int, statistic: str, out: torch.Tensor
) -> None:
    nearest = statistic == "nearest"
    n = len(rows.addresses if mix is None else mix)
    if n > SELECTION_ROWS:
        return reference.order_mean(rows, mix, count, statistic, out)
    layout, terms, table = _mixing(rows, mix, may_be_dense=n <= NETWORK_ROWS)
    arguments, most = (
        (out.data_ptr(), rows.width, terms),
        reference.most_missing(n, count, statistic),
    )
    if n <= NETWORK_ROWS:
        registers = n * (1 + nearest) * (1 + (rows.dtype == torch.float64))  # for each column
        block = 512 if registers <= 32 else 256 if registers <= 64 else 128
        constants = n, count, statistic, most, layout, *_wires(n, count, statistic), block
        grid = _ceil(rows.width, block), 1
        _launch(columns.order_mean_by_network, grid, 4, rows, table, arguments, constants)
    else:
        height = 1 << (n - 1).bit_length()
        block = 8192 // height
        shape, grid = (statistic, mix is not None, height, block), (_ceil(rows.width, block), 1)
        _launch(
            columns.order_mean_by_selection,
            grid,
            8,
            rows,
            table,
            (*arguments, n, count, most),
            shape,
        )


def _mixing(
    rows: Rows, mix: np.ndarray | None, may_be_dense: bool
) -> tuple[str, int, tuple[np.ndarray, ...]]:
    """How a program is to sum the rows, the terms in each sum, and the table to do it from."""
    if mix is None:
        return "none", 1, (rows.addresses,)
    # A sparse term costs about three dense ones, since it loads an address and a row of its own.
    if may_be_dense and 3 * np.count_nonzero(mix) >= mix.size:
        weights = mix.T.astype(np.float64 if rows.dtype == torch.float64 else np.float32)
        return "dense", len(weights), (rows.addresses, weights)
    addresses, weights = rows.terms(mix)
    return "sparse", addresses.shape[1], (addresses, weights)


def moments(rows: Rows, out: torch.Tensor) -> None:
    arguments = out.data_ptr(), out.stride(0) * out.element_size(), rows.width, len(rows.addresses)
    _launch(
        columns.moments, (_ceil(rows.width, 512), 1), 4, rows, (rows.addresses,), arguments, (512,)
    )


def gram(rows: Rows, anchor: int | None) -> np.ndarray:
    n = len(rows.addresses)
    side, block, warps = _gram_shape(n)
    tiles = _ceil(n, side) ** 2
    shares = max(
        1, min(_warps(rows.device) * (1 + (n > 32)) // (tiles * warps), rows.width // (4 * block))
    )
    partial = torch.empty(shares, n, n, dtype=torch.float64, device=rows.device)
    arguments = partial.data_ptr(), rows.width, n, anchor or 0
    constants = anchor is not None, tiles == 1, side, block
    _launch(products.gram, (tiles, shares), warps, rows, (rows.addresses,), arguments, constants)
    return partial.sum(dim=0).cpu().numpy()


def _gram_shape(n: int) -> tuple[int, int, int]:
    """The side of a program's square, the columns that it reads at a time, and its warps."""
    return (16, 64, 1) if n <= 16 else (32, 32, 2) if n <= 32 else (64, 16, 4)


def measure(rows: Rows) -> np.ndarray:
    n = len(rows.addresses)
    shares = max(1, min(_warps(rows.device) // n, rows.width // 4096))
    partial = torch.empty(shares, 3, n, dtype=torch.float64, device=rows.device)
    arguments = partial.data_ptr(), rows.width, n
    _launch(products.measure, (n, shares), 4, rows, (rows.addresses,), arguments, (1024,))
    return partial.sum(dim=0).cpu().numpy()


@cache
def _warps(device: torch.device) -> int:
    """Enough to fill the GPU, and few enough to sum their results quickly."""
    is_gpu = device.type == "cuda"  # Triton's interpreter takes CPU tensors
    return 16 * (torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 4)


def _ceil(total: int, part: int) -> int:
    return -(-total // part)


@cache
def _wires(n: int, count: int, statistic: str) -> list[str]:
    """The networks as text, which Python hashes only once."""
    return ["".join(map(chr, pairs.ravel())) for pairs in order_networks(n, count, statistic)]


def _launch(
    program: Any,
    grid: tuple[int, int],
    warps: int,
    rows: Rows,
    table: tuple[np.ndarray, ...],
    arguments: tuple[int, ...],
    constants: tuple[Any, ...],
) -> None:
    """Launch on the rows' device. After the first time, skip Triton's slow search of its cache."""
    device = rows.device.index
    with torch.cuda.device(-1 if device is None else device):
        stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
        packed = b"".join([part.tobytes() for part in table])
        upload = _upload if len(packed) <= 1 << 16 else _upload.__wrapped__
        uploaded = upload(packed, rows.device, stream)
        values = uploaded.data_ptr(), *arguments, KINDS[rows.dtype], *constants
        key = id(program), device, rows.dtype, constants
        if (kernel := _compiled.get(key)) is not None:
            relaunch(kernel, grid, values, stream)
        else:
            _compiled[key] = program[grid](*values, num_warps=warps)


@lru_cache(maxsize=256)
def _upload(packed: bytes, device: torch.device, stream: int) -> torch.Tensor:
    """A table on the device. Training steps reuse their addresses, so most are already there."""
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8).to(device, non_blocking=True)
