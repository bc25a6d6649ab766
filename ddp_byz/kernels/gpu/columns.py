# ruff: noqa: RUF005  (Triton cannot unpack tuples with *)
# mypy: disable-error-code="no-untyped-def,assignment,var-annotated,annotation-unchecked"
"""The GPU programs that work column by column."""

import triton
import triton.language as tl

from ddp_byz.kernels.gpu.memory import block_of, pointer, program, read, write
from ddp_byz.kernels.gpu.triton_private import constexpr_function

INF, NAN = tl.constexpr(float("inf")), tl.constexpr(float("nan"))


@triton.jit
def _term(table, entries, entry, columns, mask, KIND: tl.constexpr):
    """One term of a weighted sum, as its values and its weight. Zero weights read nothing."""
    weight, mask = tl.broadcast(tl.load(pointer(table, tl.float64) + entries + entry), mask)
    is_used = weight.to(tl.int64, bitcast=True) << 1 != 0  # many cards compare float64 slowly
    return read(table, entry, columns, mask & is_used, KIND), weight


@program
def combine(
    table: tl.int64,
    out: tl.int64,
    out_step: tl.int64,
    copies: tl.int32,
    d: tl.int64,
    m: tl.int32,
    terms: tl.int32,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    COPIED: tl.constexpr,
):
    i, columns = tl.program_id(0) % m, block_of(tl.program_id(0) // m, BLOCK)
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(0, terms, UNROLL):
        for step in tl.static_range(UNROLL):
            k, mask = tl.minimum(first + step, terms - 1), (columns < d) & (first + step < terms)
            values, weight = _term(table, m * terms, i * terms + k, columns, mask, KIND)
            total += values.to(tl.float64) * weight
    write(out + i * out_step, columns, total, columns < d, KIND)
    if COPIED:  # the loop takes registers, which a single result should not pay for
        for copy in range(1, copies):
            write(out + copy * out_step, columns, total, columns < d, KIND)


@constexpr_function
def _low(network, swap):
    return ord(network[2 * swap])


@constexpr_function
def _high(network, swap):
    return ord(network[2 * swap + 1])


@constexpr_function
def _swap_count(network):
    return len(network) // 2


@triton.jit
def _sort(values, NETWORK: tl.constexpr):
    """`NETWORK` spells the pairs of a network."""
    for k in tl.static_range(_swap_count(NETWORK)):
        a, b = values[_low(NETWORK, k)], values[_high(NETWORK, k)]
        values = (
            values[: _low(NETWORK, k)]
            + (tl.minimum(a, b),)
            + values[_low(NETWORK, k) + 1 : _high(NETWORK, k)]
            + (tl.maximum(a, b),)
            + values[_high(NETWORK, k) + 1 :]
        )
    return values


@triton.jit
def _kept(n, count, missing, STATISTIC: tl.constexpr):
    """How many of the middle values make a column's trimmed mean, or else its median."""
    return count + missing if STATISTIC == "trimmed" else 2 - (n - missing) % 2


@triton.jit
def _sum_nearest(unsorted, ranked, median, N: tl.constexpr, COUNT: tl.constexpr):
    radius = tl.maximum(median - ranked[0], ranked[COUNT - 1] - median)
    for i in tl.static_range(1, N - COUNT + 1):
        radius = tl.minimum(radius, tl.maximum(median - ranked[i], ranked[i + COUNT - 1] - median))
    # Values on the radius fill, in the rows' order, the places left by those inside it.
    places = tl.full(median.shape, COUNT, tl.int32)
    for i in tl.static_range(N):
        places -= (tl.abs(ranked[i] - median) < radius).to(tl.int32)
    total = tl.zeros(median.shape, tl.float64)
    for i in tl.static_range(N):
        distance = tl.abs(unsorted[i] - median)
        tied = (distance == radius) & (places > 0) & (unsorted[i] < INF)
        places -= tied.to(tl.int32)
        total += tl.where((distance < radius) | tied, unsorted[i], 0.0).to(tl.float64)
    return total


@triton.jit
def _zeros(KIND: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    return (tl.zeros([BLOCK], tl.float64 if tl.float64 == KIND else tl.float32),) * N


@triton.jit
def _sparse_sums(table, terms, columns, inside, KIND: tl.constexpr, N: tl.constexpr):
    """N weighted sums, each of which reads its own terms."""
    values = _zeros(KIND, N, columns.shape[0])
    for k in range(terms):
        sums = ()
        for i in tl.static_range(N):
            term, weight = _term(table, N * terms, i * terms + k, columns, inside, KIND)
            sums = sums + (values[i] + term * weight.to(term.dtype),)
        values = sums
    return values


@triton.jit
def _dense_sums(table, terms, columns, inside, KIND: tl.constexpr, N: tl.constexpr):
    """N weighted sums of the same rows, each read once. A row's N weights lie together."""
    values, coming = _zeros(KIND, N, columns.shape[0]), read(table, 0, columns, inside, KIND)
    weights = pointer(table + 8 * terms, coming.dtype)
    for k in range(1, terms + 1):
        term = coming  # the next row loads while this one is added
        coming = read(table, tl.minimum(k, terms - 1), columns, inside & (k < terms), KIND)
        sums = ()
        for i in tl.static_range(N):
            weight = tl.load(weights + i)
            sums = sums + (tl.where(weight != 0, values[i] + term * weight, values[i]),)
        values = sums
        weights += N
    return values


@program
def order_mean_by_network(
    table: tl.int64,
    out: tl.int64,
    d: tl.int64,
    terms: tl.int32,
    KIND: tl.constexpr,
    N: tl.constexpr,
    COUNT: tl.constexpr,
    STATISTIC: tl.constexpr,
    MOST_MISSING: tl.constexpr,
    MIX: tl.constexpr,
    NETWORK: tl.constexpr,
    LOWER_NETWORK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each thread sorts whole columns in its registers."""
    columns = block_of(tl.program_id(0), BLOCK)
    inside = columns < d
    if MIX == "dense":
        values = _dense_sums(table, terms, columns, inside, KIND, N)
    elif MIX == "sparse":
        values = _sparse_sums(table, terms, columns, inside, KIND, N)
    else:
        values = ()
        for i in tl.static_range(N):
            values = values + (read(table, i, columns, inside, KIND),)
    unsorted, missing = (), tl.zeros([BLOCK], tl.int32)
    for i in tl.static_range(N):
        finite = tl.abs(values[i]) < INF
        unsorted = unsorted + (tl.where(finite, values[i], INF),)
        missing += tl.where(finite, 0, 1)
    ranked = _sort(unsorted, NETWORK)
    MIDDLE: tl.constexpr = COUNT if STATISTIC == "trimmed" else 2 - N % 2
    if tl.max(missing) == 0:
        mean = ranked[(N - MIDDLE) // 2].to(tl.float64)
        for i in tl.static_range((N - MIDDLE) // 2 + 1, (N + MIDDLE) // 2):
            mean += ranked[i].to(tl.float64)
        mean *= 1.0 / tl.full([], MIDDLE, tl.float64)
    else:
        lower, kept = _sort(ranked, LOWER_NETWORK), _kept(N, COUNT, missing, STATISTIC)
        mean = tl.zeros([BLOCK], tl.float64)
        for i in tl.static_range((N + MIDDLE) // 2):
            mean += tl.where(tl.abs(2 * i + 1 - N + missing) < kept, lower[i], 0.0).to(tl.float64)
        mean /= kept
    if STATISTIC == "nearest":
        mean = _sum_nearest(unsorted, ranked, mean.to(ranked[0].dtype), N, COUNT)
        mean *= 1.0 / tl.full([], COUNT, tl.float64)
    write(out, columns, tl.where(missing <= MOST_MISSING, mean, NAN), inside, KIND)


@triton.jit
def _ranked(values, rank):
    """Per column, the value of a given rank, found bit by bit."""
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    INTEGER: tl.constexpr = tl.int64 if BITS == 64 else tl.int32
    TOP: tl.constexpr = 2 ** (BITS - 1) - 1
    bits = values.to(INTEGER, bitcast=True)
    keys = tl.where(bits < 0, bits ^ TOP, bits)  # integers in the floats' order
    negative = tl.sum((keys < 0).to(tl.int32), 0) > rank
    found = tl.where(negative, -TOP - 1, 0).to(INTEGER)
    for bit in range(BITS - 1):
        trial = found | (tl.full([], 2 ** (BITS - 2), INTEGER) >> bit)
        found = tl.where(tl.sum((keys < trial[None, :]).to(tl.int32), 0) <= rank, trial, found)
    return tl.where(found < 0, found ^ TOP, found).to(values.dtype, bitcast=True)


@program
def order_mean_by_selection(
    table: tl.int64,
    out: tl.int64,
    d: tl.int64,
    terms: tl.int32,
    n: tl.int32,
    count: tl.int32,
    most_missing: tl.int32,
    KIND: tl.constexpr,
    STATISTIC: tl.constexpr,
    MIXED: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For more rows than a thread has registers: find the kept values' ends, and sum between."""
    columns, i = block_of(tl.program_id(0), BLOCK), tl.arange(0, HEIGHT)[:, None]
    row, inside = tl.minimum(i, n - 1), (columns < d)[None, :]
    if MIXED:
        values = tl.zeros([HEIGHT, BLOCK], tl.float64 if tl.float64 == KIND else tl.float32)
        for k in range(terms):
            term, weight = _term(table, n * terms, row * terms + k, columns[None, :], inside, KIND)
            values += term * weight.to(term.dtype)
    else:
        values = read(table, row, columns[None, :], inside, KIND)
    finite = (i < n) & (tl.abs(values) < INF)
    values, missing = tl.where(finite, values, INF), n - tl.sum(finite.to(tl.int32), 0)
    kept = _kept(n, count, missing, STATISTIC)
    dropped = (n - missing - kept) // 2
    low = _ranked(values, dropped)
    high = low if tl.max(kept) == 1 else _ranked(values, dropped + kept - 1)
    if STATISTIC == "nearest":
        distance = tl.abs(values - (low * 0.5 + high * 0.5)[None, :])
        radius = _ranked(distance, count - 1)[None, :]
        places = count - tl.sum((distance < radius).to(tl.int32), 0)[None, :]
        tied = finite & (distance == radius)
        tied &= tl.cumsum(tied.to(tl.int32), 0) <= places
        mean = tl.sum(tl.where((distance < radius) | tied, values, 0.0).to(tl.float64), 0) / count
    else:
        clamped = tl.minimum(tl.maximum(values, low[None, :]), high[None, :])
        total = tl.sum(tl.where(finite, clamped, 0.0).to(tl.float64), 0)
        mean = (total - dropped * (low.to(tl.float64) + high.to(tl.float64))) / kept
    write(out, columns, tl.where(missing <= most_missing, mean, NAN), columns < d, KIND)


@program
def moments(
    table: tl.int64,
    out: tl.int64,
    out_step: tl.int64,
    d: tl.int64,
    n: tl.int32,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = block_of(tl.program_id(0), BLOCK)
    first = read(table, 0, columns, columns < d, KIND).to(tl.float64)
    sums, squares = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for i in tl.range(1, n, loop_unroll_factor=2):
        offset = read(table, i, columns, columns < d, KIND).to(tl.float64) - first
        sums += offset
        squares += offset * offset
    mean = sums * (1.0 / n.to(tl.float64))
    variance = (squares - sums * mean) * (1.0 / tl.maximum(n - 1, 1).to(tl.float64))
    write(out, columns, first + mean, columns < d, KIND)
    write(out + out_step, columns, tl.sqrt(tl.where(variance < 0, 0, variance)), columns < d, KIND)
