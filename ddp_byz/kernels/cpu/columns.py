"""The CPU kernels that work column by column. Each covers a range of columns, on one thread.

A function that takes `stop` handles one vector of columns. It is compiled twice: with None
for whole vectors, and with a number for the last few columns.
"""

from typing import Any

import numpy as np

from ddp_byz.kernels.cpu.numba_private import compiled, inlined
from ddp_byz.kernels.cpu.vectors import (
    BLOCK_ROWS,
    REGISTER_BYTES,
    TILE,
    absolute,
    full_like,
    maximum,
    minimum,
    move,
    network_in_registers,
    prefetch,
    read_tile,
    size_of,
    sqrt,
    total,
    where,
    wide,
    write,
)
from ddp_byz.kernels.networks import network

Array = np.ndarray
PREFETCH_BYTES, LINE_BYTES = 512, 64
COPIED_BYTES = 1 << 18  # of a row at a time, so that all its copies are read from the cache

_sort_block = network_in_registers(network(BLOCK_ROWS), range(BLOCK_ROWS))
# The network for 16 values ends with 25 swaps that merge its sorted even and odd wires.
_merge_blocks = network_in_registers(network(16)[-25:], [k // 2 + k % 2 * 8 for k in range(16)])


@inlined
def _fetch(address: int, column: int, stop: Any, kind: Any) -> Any:
    """Read a tile, and ask for a later one: the processor's own prefetcher follows few rows."""
    for offset in range(0, TILE * size_of(kind), LINE_BYTES):
        prefetch(address + column * size_of(kind) + PREFETCH_BYTES + offset)
    return read_tile(address, column, stop, kind)


@inlined
def _combine_tile(
    column: int, stop: Any, kind: Any, addresses: Array, weights: Array, out: int, out_step: int
) -> None:
    for i in range(len(addresses)):
        result = full_like(wide(read_tile(0, 0, 0, kind)), 0.0)
        for k in range(addresses.shape[1]):
            if weights[i, k] != 0:
                result = result + wide(_fetch(addresses[i, k], column, stop, kind)) * weights[i, k]
        write(out + i * out_step, column, stop, kind, result)


@compiled
def combine(
    start: int,
    stop: int,
    kind: Any,
    addresses: Array,
    weights: Array,
    out: int,
    out_step: int,
    out_rows: int,
) -> None:
    """Rows of `out` past the sums are copies of the first."""
    size, is_copy = size_of(kind), weights.size == 1 and weights[0, 0] == 1
    original, summed = (addresses[0, 0], 0) if is_copy else (out, len(addresses))
    for first in range(start, stop, COPIED_BYTES // size):
        last = min(first + COPIED_BYTES // size, stop)
        if not is_copy:
            whole = last - (last - first) % TILE
            for column in range(first, whole, TILE):
                _combine_tile(column, None, kind, addresses, weights, out, out_step)
            if whole < last:
                _combine_tile(whole, last, kind, addresses, weights, out, out_step)
        for i in range(summed, out_rows):
            move(out + i * out_step + first * size, original + first * size, (last - first) * size)


@inlined
def _fill(
    column: int, stop: Any, kind: Any, addresses: Array, weights: Any, tile: int, working: Any
) -> Any:
    """Copy a tile of the rows, or of their weighted sums, to scratch memory.

    Values that are not finite become +inf, to be sorted last. Returns how many a column has.
    """
    zero = missing = full_like(read_tile(0, 0, 0, kind), 0.0)
    for i in range(len(addresses)):
        if weights is None:
            value = read_tile(addresses[i, 0], column, stop, kind)
        else:
            value = zero
            for k in range(addresses.shape[1]):
                if weights[i, k] != 0:
                    value = value + read_tile(addresses[i, k], column, stop, kind) * weights[i, k]
        finite = absolute(value) < np.inf
        missing = where(finite, missing, missing + 1.0)
        write(tile, i * TILE, None, working, where(finite, value, np.inf))
    return missing


@inlined
def _at(tile: int, i: int, working: Any) -> Any:
    return read_tile(tile, i * TILE, None, working)


@inlined
def _sort(tiles: int, steps: Array, lines: Array, offset: int, working: Any) -> None:
    """Each step sorts a block or merges two, in registers, which saves most of the stores.

    Meanwhile a later tile's `lines` are fetched, so that memory works while values are sorted.
    """
    size, block, k = TILE * size_of(working), BLOCK_ROWS * TILE * size_of(working), 0
    for step in range(len(steps)):
        low, high = tiles + steps[step, 0] * block, tiles + steps[step, 1] * block
        for at in range(0, size, REGISTER_BYTES):
            for line in range(lines.shape[1]):
                prefetch(lines[k, line] + offset)
            k += 1
            if low == high:
                _sort_block(low + at, high + at, working)
            else:
                _merge_blocks(low + at, high + at, working)


@inlined
def _middle_mean(ranked: int, n: int, count: int, missing: Any, widens: bool, working: Any) -> Any:
    """The finite values' median or, if it `widens`, the mean of the middle count + missing."""
    centre = missing * -0.5 + (n - 1) / 2
    reach = missing * 0.5 + count / 2 if widens else full_like(missing, 1.0)
    kept, result = full_like(missing, 0.0), full_like(wide(missing), 0.0)
    for i in range((n + count) // 2):
        inside = absolute(centre - float(i)) < reach
        kept = where(inside, kept + 1.0, kept)
        result = result + wide(where(inside, _at(ranked, i, working), 0.0))
    return result / wide(kept)


@inlined
def _sum_nearest(ranked: int, unsorted: int, n: int, count: int, median: Any, working: Any) -> Any:
    radius = full_like(median, np.inf)
    for i in range(n - count + 1):
        below = median - _at(ranked, i, working)
        radius = minimum(maximum(below, _at(ranked, i + count - 1, working) - median), radius)
    # Values on the radius fill, in the rows' order, the places left by those inside it.
    places = full_like(median, float(count))
    for i in range(n):
        places = where(absolute(_at(unsorted, i, working) - median) < radius, places - 1.0, places)
    result = full_like(wide(median), 0.0)
    for i in range(n):
        value = _at(unsorted, i, working)
        distance = absolute(value - median)
        tied = where(distance == radius, where(value < np.inf, minimum(places, 1.0), 0.0), 0.0)
        places = places - tied
        result = result + wide(where(distance < radius, value, where(tied == 1.0, value, 0.0)))
    return result


@compiled
def _lines_ahead(rows: Array, per_row: int, turns: int) -> Array:
    """The addresses of a later tile's lines, dealt evenly to so many turns, with repeats."""
    lines = np.empty(-(-len(rows) * per_row // turns) * turns, np.int64)
    for k in range(len(lines)):
        row, line = divmod(k * len(rows) * per_row // len(lines), per_row)
        lines[k] = rows[row] + line * LINE_BYTES + 2 * PREFETCH_BYTES
    return lines.reshape(turns, -1)


@compiled
def order_mean(
    start: int,
    stop: int,
    kind: Any,
    working: Any,
    addresses: Array,
    weights: Any,
    sources: Array,
    steps: Array,
    count: int,
    trimmed: bool,
    nearest: bool,
    most_missing: int,
    out: int,
) -> None:
    n = len(addresses)
    scratch = np.empty((2 * n + BLOCK_ROWS) * TILE)
    ranked = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    unsorted = ranked + (n + -n % BLOCK_ROWS) * TILE * 8
    for i in range(n, n + -n % BLOCK_ROWS):  # these fill the last block, and stay last
        write(ranked, i * TILE, None, working, full_like(read_tile(0, 0, 0, kind), np.inf))
    turns = len(steps) * TILE * size_of(working) // REGISTER_BYTES
    lines = _lines_ahead(sources, TILE * size_of(kind) // LINE_BYTES, turns)
    for column in range(start, stop, TILE):
        if column + TILE <= stop:
            missing = _fill(column, None, kind, addresses, weights, ranked, working)
        else:
            missing = _fill(column, stop, kind, addresses, weights, ranked, working)
        for i in range(n if nearest else 0):
            write(unsorted, i * TILE, None, working, _at(ranked, i, working))
        _sort(ranked, steps, lines, column * size_of(kind), working)
        middle = 2 - n % 2 if nearest else count
        if total(missing) == 0:
            result = wide(_at(ranked, (n - middle) // 2, working))
            for i in range((n - middle) // 2 + 1, (n + middle) // 2):
                result = result + wide(_at(ranked, i, working))
            result = result * (1 / middle)
        else:
            result = _middle_mean(ranked, n, middle, missing, trimmed, working)
        if nearest:
            median = full_like(missing, result)
            result = _sum_nearest(ranked, unsorted, n, count, median, working) * (1 / count)
        result = where(missing < most_missing + 0.5, result, np.nan)
        if column + TILE <= stop:
            write(out, column, None, kind, result)
        else:
            write(out, column, stop, kind, result)
    scratch[0] = 0  # Numba frees an array after its last use by name


@inlined
def _moments_tile(column: int, stop: Any, kind: Any, addresses: Array, out: Array) -> None:
    n = len(addresses)
    first = wide(_fetch(addresses[0], column, stop, kind))
    sums = squares = full_like(first, 0.0)
    for i in range(1, n):
        offset = wide(_fetch(addresses[i], column, stop, kind)) - first
        sums, squares = sums + offset, squares + offset * offset
    write(out[0], column, stop, kind, first + sums * (1 / n))
    variance = (squares - sums * sums * (1 / n)) * (1 / max(1, n - 1))
    write(out[1], column, stop, kind, sqrt(maximum(full_like(first, 0.0), variance)))


@compiled
def moments(start: int, stop: int, kind: Any, addresses: Array, out: Array) -> None:
    whole = stop - (stop - start) % TILE
    for column in range(start, whole, TILE):
        _moments_tile(column, None, kind, addresses, out)
    if whole < stop:
        _moments_tile(whole, stop, kind, addresses, out)
