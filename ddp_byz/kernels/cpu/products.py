"""The CPU kernels that sum products along rows, in float64, over a range of columns."""

from typing import Any

import numpy as np

from ddp_byz.kernels.cpu.numba_private import compiled, inlined
from ddp_byz.kernels.cpu.vectors import (
    REGISTER,
    TILE,
    prefetch,
    read_register,
    read_tile,
    size_of,
    total,
    wide,
    write,
)

Array = np.ndarray
PANEL = 1024  # columns whose inner products are taken while they are in the cache
AHEAD_BYTES = 4096  # a page, at whose end the processor's own prefetcher stops


@inlined
def _centred(addresses: Array, i: int, anchor: Any, column: int, stop: Any, kind: Any) -> Any:
    value = wide(read_register(addresses[i], column, stop, kind))
    if anchor is not None and i != anchor:
        return value - wide(read_register(addresses[anchor], column, stop, kind))
    return value


@inlined
def _four(addresses: Array, i: int, anchor: Any, column: int, stop: Any, kind: Any) -> Any:
    return (
        _centred(addresses, i, anchor, column, stop, kind),
        _centred(addresses, i + 1, anchor, column, stop, kind),
        _centred(addresses, i + 2, anchor, column, stop, kind),
        _centred(addresses, i + 3, anchor, column, stop, kind),
    )


@inlined
def _add_scaled(sums: Any, a: Any, b: Any) -> Any:
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2], sums[3] + a * b[3]


@inlined
def _add_outer(sums: Any, a: Any, b: Any) -> Any:
    return (
        _add_scaled(sums[0], a[0], b),
        _add_scaled(sums[1], a[1], b),
        _add_scaled(sums[2], a[2], b),
        _add_scaled(sums[3], a[3], b),
    )


@inlined
def _add_totals(out: Array, i: int, j: int, sums: Any, skipped: int) -> None:
    if skipped < 1:
        out[i, j] += total(sums[0])
    if skipped < 2:
        out[i, j + 1] += total(sums[1])
    if skipped < 3:
        out[i, j + 2] += total(sums[2])
    out[i, j + 3] += total(sums[3])


@inlined
def _add_square(
    out: Array,
    addresses: Array,
    i: int,
    j: int,
    on_diagonal: bool,
    anchor: Any,
    start: int,
    stop: int,
    kind: Any,
    wanted: tuple[int, int],
    stride: int,
) -> None:
    """Four rows against four, whose sixteen sums stay in registers.

    Sums below the diagonal are never stored, so the compiler drops their work. Meanwhile the next
    panel of the two `wanted` rows is fetched, or memory would idle while products are taken.
    """
    zero = wide(read_register(0, 0, 0, kind))
    zeros = zero, zero, zero, zero
    sums = zeros, zeros, zeros, zeros
    whole = stop - (stop - start) % REGISTER
    for column in range(start, whole, REGISTER):
        for row in wanted:
            prefetch(row + (column + PANEL) * stride)
        a = _four(addresses, i, anchor, column, None, kind)
        sums = _add_outer(sums, a, _four(addresses, j, anchor, column, None, kind))
    if whole < stop:
        a = _four(addresses, i, anchor, whole, stop, kind)
        sums = _add_outer(sums, a, _four(addresses, j, anchor, whole, stop, kind))
    _add_totals(out, i, j, sums[0], 0)
    _add_totals(out, i + 1, j, sums[1], on_diagonal * 1)
    _add_totals(out, i + 2, j, sums[2], on_diagonal * 2)
    _add_totals(out, i + 3, j, sums[3], on_diagonal * 3)


@inlined
def _widen(row: int, start: int, stop: int, kind: Any, to: int, working: Any) -> int:
    """Copy a panel of a row as wider floats. Returns the address that its column 0 would have."""
    for column in range(start, stop, TILE):
        write(to, column - start, None, working, read_tile(row, column, stop, kind))
    return to - start * size_of(working)


@compiled
def gram(start: int, stop: int, kind: Any, working: Any, addresses: Array, anchor: Any) -> Array:
    """The number of rows must be a multiple of four."""
    n, size = len(addresses), size_of(kind)
    out, rows = np.zeros((n, n)), addresses.copy()
    # 16-bit values take longer to convert than to multiply, so that is done once for each.
    widened = np.empty((n * (size < size_of(working)), PANEL + TILE), np.float32)
    for panel in range(start, stop, PANEL):
        end, ahead = min(panel + PANEL, stop), 0
        for i in range(len(widened)):
            room = np.int64(widened[i].ctypes.data)
            rows[i] = _widen(addresses[i], panel, end, kind, room, working)
        for i in range(0, n, 4):
            for j in range(i, n, 4):
                wanted, ahead = (addresses[ahead], addresses[ahead + 1]), min(ahead + 2, n - 2)
                if i == j:
                    _add_square(out, rows, i, i, True, anchor, panel, end, working, wanted, size)
                else:
                    _add_square(out, rows, i, j, False, anchor, panel, end, working, wanted, size)
    for i in range(n):
        for j in range(i):
            out[i, j] = out[j, i]
    widened[:1] = 0  # Numba frees an array after its last use by name
    return out


@inlined
def _add_measures(sums: Any, row: int, point: int, column: int, stop: Any, kind: Any) -> Any:
    x = wide(read_register(row, column, stop, kind))
    p = wide(read_register(point, column, stop, kind))
    return sums[0] + x * x, sums[1] + x * p, sums[2] + (x - p) * (x - p)


@compiled
def measure(start: int, stop: int, kind: Any, addresses: Array) -> Array:
    out = np.zeros((3, len(addresses)))
    zero, point = wide(read_register(0, 0, 0, kind)), addresses[-1]
    for panel in range(start, stop, 16 * PANEL):
        end = min(panel + 16 * PANEL, stop)
        whole = end - (end - panel) % (2 * REGISTER)
        for i, row in enumerate(addresses):
            even = odd = zero, zero, zero  # two sets of sums, so that neither waits for the other
            for column in range(panel, whole, 2 * REGISTER):
                prefetch(row + column * size_of(kind) + AHEAD_BYTES)
                even = _add_measures(even, row, point, column, None, kind)
                odd = _add_measures(odd, row, point, column + REGISTER, None, kind)
            for column in range(whole, end, REGISTER):
                even = _add_measures(even, row, point, column, end, kind)
            out[0, i] += total(even[0] + odd[0])
            out[1, i] += total(even[1] + odd[1])
            out[2, i] += total(even[2] + odd[2])
    return out
