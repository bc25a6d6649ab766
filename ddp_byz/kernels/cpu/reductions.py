"""The CPU kernels that sum along rows, over a range of columns."""

from typing import Any

import numpy as np

from ddp_byz.kernels.cpu.numba_private import compiled, inlined
from ddp_byz.kernels.cpu.vectors import (
    FLUSHING,
    REGISTER_BYTES,
    USUAL,
    as_kind,
    four_totals,
    prefetch,
    read_four,
    read_register,
    size_of,
    swap_float_mode,
    total,
    wide,
    write,
)

Array = np.ndarray
# A float32 sum takes RUN terms, and at most 4 such sums are added before float64 takes over. With
# the difference, which counts twice, and the total of a register, that makes 25 roundings at most.
RUN = 16
CACHED_ROWS = 96  # whose panels fit the second-level cache
COPIED_FROM = 52  # rows, each then read so often that an aligned copy pays
MEASURED = 1 << 14  # columns of the point that stay in the cache
WIDE, WIDE_COUNT = np.float64(0), REGISTER_BYTES // 8
AHEAD_BYTES = 4096  # a page, at whose end the processor's own prefetcher stops


@inlined
def _read(rows: Array, i: int, at: int, stop: Any, kind: Any, summed: Any, anchor: Any) -> Any:
    value = as_kind(read_register(rows[i], at, stop, kind, summed), summed)
    if anchor is not None and i != anchor:
        return value - read_register(rows[anchor], at, stop, kind, summed)
    return value


@inlined
def _read_four(rows: Array, i: int, at: int, stop: Any, reading: Any) -> Any:
    """`reading` holds the kind of the rows, that of the sums, and the anchor."""
    kind, summed, anchor = reading
    return (
        _read(rows, i, at, stop, kind, summed, anchor),
        _read(rows, i + 1, at, stop, kind, summed, anchor),
        _read(rows, i + 2, at, stop, kind, summed, anchor),
        _read(rows, i + 3, at, stop, kind, summed, anchor),
    )


@inlined
def _add_term(sum_: Any, a: Any, b: Any, place: int, summed: Any) -> Any:
    """`place` is negative below the diagonal, where nothing is summed, and zero on it."""
    if place < 0:
        return sum_
    if size_of(summed) == 8:
        return sum_ + a * b
    difference = a - b if place else a + a * 0.0  # NaN for an infinity, unlike an overflow
    return sum_ + difference * difference


@inlined
def _add_row(sums: Any, a: Any, b: Any, place: int, summed: Any) -> Any:
    return (
        _add_term(sums[0], a, b[0], place, summed),
        _add_term(sums[1], a, b[1], place + 1, summed),
        _add_term(sums[2], a, b[2], place + 2, summed),
        _add_term(sums[3], a, b[3], place + 3, summed),
    )


@inlined
def _add_terms(
    sums: Any, rows: Array, i: int, j: int, place: int, at: int, stop: Any, reading: Any
) -> Any:
    a, b = _read_four(rows, i, at, stop, reading), _read_four(rows, j, at, stop, reading)
    return (
        _add_row(sums[0], a[0], b, place, reading[1]),
        _add_row(sums[1], a[1], b, place - 1, reading[1]),
        _add_row(sums[2], a[2], b, place - 2, reading[1]),
        _add_row(sums[3], a[3], b, place - 3, reading[1]),
    )


@inlined
def _plus(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@inlined
def _add_totals(out: Array, i: int, j: int, sums: Any) -> None:
    row, totals = np.int64(out[i].ctypes.data), four_totals(sums[0], sums[1], sums[2], sums[3])
    write(row, j, None, WIDE, read_four(row, j, None, WIDE) + totals)


@inlined
def _add_square(
    out: Array, rows: Array, i: int, j: int, place: int, panel: Any, ahead: Any, reading: Any
) -> None:
    """Four rows against four, whose sixteen sums stay in registers.

    Meanwhile two pieces of the next panel are fetched, or memory would idle.
    """
    (start, stop, spread), (first, second, stride), summed = panel, ahead, reading[1]
    count, zero = REGISTER_BYTES // size_of(summed), read_register(0, 0, 0, summed, summed)
    p = q = r = s = zeros = zero, zero, zero, zero
    for run in range(start, stop, RUN * count):
        sums, end = (zeros, zeros, zeros, zeros), min(run + RUN * count, stop)
        whole = end - (end - run) % count
        for column in range(run, whole, count):
            prefetch(first)
            prefetch(second)
            first, second = first + stride, second + stride
            sums = _add_terms(sums, rows, i, j, place, column * spread, None, reading)
        if whole < end:
            at = whole * spread
            sums = _add_terms(sums, rows, i, j, place, at, at + end - whole, reading)
        p, q, r, s = _plus(p, sums[0]), _plus(q, sums[1]), _plus(r, sums[2]), _plus(s, sums[3])
    _add_totals(out, i, j, p)
    _add_totals(out, i + 1, j, q)
    _add_totals(out, i + 2, j, r)
    _add_totals(out, i + 3, j, s)


@inlined
def _copy(row: int, start: int, stop: int, kind: Any, to: int, working: Any, summed: Any) -> int:
    """Copy a panel of a row to every fourth register, so that four rows are read as one stream.

    Returns the address that its column 0 would have.
    """
    count, origin = REGISTER_BYTES // size_of(summed), to - 4 * start * size_of(working)
    whole = stop - (stop - start) % count
    for column in range(start, whole, count):
        write(origin, 4 * column, None, working, read_register(row, column, None, kind, summed))
    if whole < stop:
        write(origin, 4 * whole, None, working, read_register(row, whole, stop, kind, summed))
    return origin


@compiled
def pair_sums(
    start: int, stop: int, kind: Any, working: Any, summed: Any, addresses: Array, anchor: Any
) -> Array:
    """For all pairs of rows, whose number is a multiple of four, a sum over the columns.

    It is of products if `summed` is float64, and of squared differences if it is float32.
    A panel is the columns that are paired while they are in the cache.
    """
    n, size, reading = len(addresses), size_of(kind), (working, summed, anchor)
    registers = RUN * (2 if n <= 16 else 4)  # a few rows' panels can stay in the first-level cache
    width = registers * REGISTER_BYTES // size_of(summed)
    out, rows = np.zeros((n, n)), addresses.copy()
    # 16-bit values take longer to convert than to multiply, so that is done once for each.
    copies, room = n * (size < size_of(working) or n >= COPIED_FROM), width * size_of(working)
    scratch = np.empty(copies * room + 64, np.uint8)
    aligned = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    # Each row's next panel is cut into as many pieces as the squares can fetch, two each.
    cuts = min(max((n + 4) // 16, 1), 8)
    piece, last = width * size // cuts, n * cuts - 1
    pieces, stride = addresses.repeat(cuts), -(-piece // registers)
    for k in range(len(pieces)):
        pieces[k] += width * size + k % cuts * piece
    # Momentum decays into subnormal floats, on which an Intel processor is many times slower.
    mode = swap_float_mode(FLUSHING if size_of(summed) == 4 else USUAL)
    for column in range(start, stop, width):
        panel = column, min(column + width, stop), 4 if copies else 1
        offset, k = column * size, 0
        for i in range(copies):
            to = aligned + (i - i % 4) * room + i % 4 * (room // registers)
            rows[i] = _copy(addresses[i], column, panel[1], kind, to, working, summed)
        for block in range(0, n, CACHED_ROWS):
            end = min(block + CACHED_ROWS, n)
            for i in range(0, end, 4):
                for j in range(max(i, block), end, 4):
                    ahead = pieces[min(k, last)] + offset, pieces[min(k + 1, last)] + offset, stride
                    if i == j:
                        _add_square(out, rows, i, i, 0, panel, ahead, reading)
                    else:
                        _add_square(out, rows, i, j, 4, panel, ahead, reading)
                    k += 2
    swap_float_mode(mode)
    for i in range(n):
        for j in range(i):
            out[i, j] = out[j, i]
    scratch[0] = 0  # Numba frees an array after its last use by name
    return out


@inlined
def _add_measures(sums: Any, row: int, point: int, column: int, stop: Any, kind: Any) -> Any:
    x = wide(read_register(row, column, stop, kind, WIDE))
    p = wide(read_register(point, column, stop, kind, WIDE))
    return sums[0] + x * x, sums[1] + x * p, sums[2] + (x - p) * (x - p)


@compiled
def measure(start: int, stop: int, kind: Any, addresses: Array) -> Array:
    out = np.zeros((3, len(addresses)))
    zero, point = wide(read_register(0, 0, 0, kind, WIDE)), addresses[-1]
    for panel in range(start, stop, MEASURED):
        end = min(panel + MEASURED, stop)
        whole = end - (end - panel) % (2 * WIDE_COUNT)
        for i, row in enumerate(addresses):
            even = odd = zero, zero, zero  # two sets of sums, so that neither waits for the other
            for column in range(panel, whole, 2 * WIDE_COUNT):
                prefetch(row + column * size_of(kind) + AHEAD_BYTES)
                even = _add_measures(even, row, point, column, None, kind)
                odd = _add_measures(odd, row, point, column + WIDE_COUNT, None, kind)
            for column in range(whole, end, WIDE_COUNT):
                even = _add_measures(even, row, point, column, end, kind)
            out[0, i] += total(even[0] + odd[0])
            out[1, i] += total(even[1] + odd[1])
            out[2, i] += total(even[2] + odd[2])
    return out
