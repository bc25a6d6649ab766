"""The CPU kernels' loops. Each covers a range of columns, on one thread.

A function that takes `stop` handles one vector of columns. It is compiled twice: with None
for whole vectors, and with a number for the last few columns.
"""

from typing import Any

import numpy as np

from ddp_byz.kernels.compiling import compiled, inlined
from ddp_byz.kernels.lanes import (
    REGISTER,
    TILE,
    full_like,
    maximum,
    minimum,
    prefetch,
    read_register,
    read_tile,
    sqrt,
    total,
    where,
    wide,
    write,
)

Array = np.ndarray
PANEL = 1024  # columns whose inner products are taken while they are in the cache


@inlined
def _fetch(address: int, column: int, stop: Any, kind: Any) -> Any:
    prefetch(address, column, kind)
    return read_tile(address, column, stop, kind)


@inlined
def _combine_tile(
    column: int, stop: Any, kind: Any, addresses: Array, weights: Array, out: Array
) -> None:
    for i in range(len(out)):
        result = full_like(wide(read_tile(0, 0, 0, kind)), 0.0)
        for k in range(addresses.shape[1]):
            if weights[i, k] != 0:
                result = result + wide(_fetch(addresses[i, k], column, stop, kind)) * weights[i, k]
        write(out[i], column, stop, kind, result)


@compiled
def combine(start: int, stop: int, kind: Any, addresses: Array, weights: Array, out: Array) -> None:
    whole = stop - (stop - start) % TILE
    for column in range(start, whole, TILE):
        _combine_tile(column, None, kind, addresses, weights, out)
    if whole < stop:
        _combine_tile(whole, stop, kind, addresses, weights, out)


@inlined
def _fill(
    column: int, stop: Any, kind: Any, addresses: Array, weights: Any, tile: int, working: Any
) -> None:
    """Copy a tile of the rows, or of their weighted sums, to scratch memory. NaN becomes +inf."""
    for i in range(len(addresses)):
        if weights is None:
            value = _fetch(addresses[i, 0], column, stop, kind)
        else:
            value = full_like(read_tile(0, 0, 0, kind), 0.0)
            prefetch(addresses[i, i % addresses.shape[1]], column, kind)
            for k in range(addresses.shape[1]):
                if weights[i, k] != 0:
                    value = value + read_tile(addresses[i, k], column, stop, kind) * weights[i, k]
        write(tile, i * TILE, None, working, minimum(value, np.inf))


@inlined
def _at(tile: int, i: int, working: Any) -> Any:
    return read_tile(tile, i * TILE, None, working)


@inlined
def _sum_nearest(ranked: int, unsorted: int, n: int, count: int, working: Any) -> Any:
    median = _at(ranked, (n - 1) // 2, working) * 0.5 + _at(ranked, n // 2, working) * 0.5
    radius = full_like(median, np.inf)
    for i in range(n - count + 1):
        below, above = (
            median - _at(ranked, i, working),
            _at(ranked, i + count - 1, working) - median,
        )
        radius = minimum(maximum(below, above), radius)
    # Values on the radius fill, in the rows' order, the places left by those inside it.
    places = full_like(median, float(count))
    for i in range(n):
        value = _at(unsorted, i, working)
        places = where(maximum(value - median, median - value) < radius, places - 1.0, places)
    result = wide(median) * 0.0  # not finite if the median is not
    for i in range(n):
        value = _at(unsorted, i, working)
        distance = maximum(value - median, median - value)
        tied = where(distance == radius, minimum(places, 1.0), 0.0)
        places = places - tied
        result = result + wide(where(distance < radius, value, where(tied == 1.0, value, 0.0)))
    return result


@compiled
def order_mean(
    start: int,
    stop: int,
    kind: Any,
    working: Any,
    addresses: Array,
    weights: Any,
    network: Array,
    count: int,
    nearest: bool,
    out: int,
) -> None:
    n = len(addresses)
    scratch = np.empty((2 * n + 1) * TILE)
    ranked = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    unsorted = ranked + n * TILE * 8
    for column in range(start, stop, TILE):
        if column + TILE <= stop:
            _fill(column, None, kind, addresses, weights, ranked, working)
        else:
            _fill(column, stop, kind, addresses, weights, ranked, working)
        for i in range(n if nearest else 0):
            write(unsorted, i * TILE, None, working, _at(ranked, i, working))
        for k in range(len(network)):
            i, j = network[k, 0], network[k, 1]
            a, b = _at(ranked, i, working), _at(ranked, j, working)
            write(ranked, i * TILE, None, working, minimum(a, b))
            write(ranked, j * TILE, None, working, maximum(b, a))
        if nearest:
            result = _sum_nearest(ranked, unsorted, n, count, working)
        else:
            result = wide(_at(ranked, (n - count) // 2, working))
            for i in range((n - count) // 2 + 1, (n + count) // 2):
                result = result + wide(_at(ranked, i, working))
        if column + TILE <= stop:
            write(out, column, None, kind, result * (1 / count))
        else:
            write(out, column, stop, kind, result * (1 / count))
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
def _add_totals(out: Array, i: int, j: int, sums: Any) -> None:
    out[i, j] += total(sums[0])
    out[i, j + 1] += total(sums[1])
    out[i, j + 2] += total(sums[2])
    out[i, j + 3] += total(sums[3])


@compiled
def gram(start: int, stop: int, kind: Any, addresses: Array, anchor: Any) -> Array:
    """Four rows against four at a time, whose sixteen sums stay in registers."""
    n = len(addresses)
    out = np.zeros((n, n))
    zero = wide(read_register(0, 0, 0, kind))
    zeros = zero, zero, zero, zero
    for panel in range(start, stop, PANEL):
        end = min(panel + PANEL, stop)
        whole = end - (end - panel) % REGISTER
        for i in range(0, n, 4):
            for j in range(i, n, 4):
                sums = zeros, zeros, zeros, zeros
                for column in range(panel, whole, REGISTER):
                    a = _four(addresses, i, anchor, column, None, kind)
                    sums = _add_outer(sums, a, _four(addresses, j, anchor, column, None, kind))
                if whole < end:
                    a = _four(addresses, i, anchor, whole, end, kind)
                    sums = _add_outer(sums, a, _four(addresses, j, anchor, whole, end, kind))
                _add_totals(out, i, j, sums[0])
                _add_totals(out, i + 1, j, sums[1])
                _add_totals(out, i + 2, j, sums[2])
                _add_totals(out, i + 3, j, sums[3])
    for i in range(n):
        for j in range(i):
            out[i, j] = out[j, i]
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
                even = _add_measures(even, row, point, column, None, kind)
                odd = _add_measures(odd, row, point, column + REGISTER, None, kind)
            for column in range(whole, end, REGISTER):
                even = _add_measures(even, row, point, column, end, kind)
            out[0, i] += total(even[0] + odd[0])
            out[1, i] += total(even[1] + odd[1])
            out[2, i] += total(even[2] + odd[2])
    return out
