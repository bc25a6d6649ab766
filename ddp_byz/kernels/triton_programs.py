# ruff: noqa: RUF005  (Triton cannot unpack tuples with *)
# mypy: disable-error-code="no-untyped-def,assignment,var-annotated,annotation-unchecked"
"""The GPU kernels' programs.

Memory is passed as plain 64-bit addresses, so one compilation serves every d and alignment.
`table` holds the addresses of the rows and, where rows are mixed, their weights after.
"""

import inspect

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


def program(function):
    """Compile for the constants alone, never for the value of an argument."""
    arguments = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=arguments)


@triton.jit
def _at(address, KIND: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(KIND))


@triton.jit
def _block(index, BLOCK: tl.constexpr):
    return index.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _read(table, entry, columns, mask, KIND: tl.constexpr):
    """Columns of the row that an entry of the table names, in float32 or wider."""
    row = _at(tl.load(_at(table, tl.int64) + entry), KIND)
    values = tl.load(row + columns, mask=mask, other=0.0)
    return values if tl.float64 == KIND else values.to(tl.float32)


@triton.jit
def _write(address, columns, values, mask, KIND: tl.constexpr):
    if tl.float64 != KIND:
        values = values.to(tl.float32)
    tl.store(_at(address, KIND) + columns, values.to(KIND), mask=mask)


@triton.jit
def _term(table, entries, entry, columns, mask, KIND: tl.constexpr):
    """One term of a weighted sum, as its values and its weight. Zero weights read nothing."""
    weight, mask = tl.broadcast(tl.load(_at(table, tl.float64) + entries + entry), mask)
    return _read(table, entry, columns, mask & (weight != 0), KIND), weight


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
    i, columns = tl.program_id(0) % m, _block(tl.program_id(0) // m, BLOCK)
    total = tl.zeros([BLOCK], tl.float64)
    for first in range(0, terms, UNROLL):
        for step in tl.static_range(UNROLL):
            k, mask = tl.minimum(first + step, terms - 1), (columns < d) & (first + step < terms)
            values, weight = _term(table, m * terms, i * terms + k, columns, mask, KIND)
            total += values.to(tl.float64) * weight
    _write(out + i * out_step, columns, total, columns < d, KIND)
    if COPIED:  # the loop takes registers, which a single result should not pay for
        for copy in range(1, copies):
            _write(out + copy * out_step, columns, total, columns < d, KIND)


@triton.constexpr_function
def _low(wires, swap):
    return ord(wires[2 * swap])


@triton.constexpr_function
def _high(wires, swap):
    return ord(wires[2 * swap + 1])


@triton.constexpr_function
def _swaps(wires):
    return len(wires) // 2


@triton.jit
def _sum_nearest(unsorted, ranked, N: tl.constexpr, COUNT: tl.constexpr):
    median = ranked[(N - 1) // 2] * 0.5 + ranked[N // 2] * 0.5
    radius = tl.maximum(median - ranked[0], ranked[COUNT - 1] - median)
    for i in tl.static_range(1, N - COUNT + 1):
        radius = tl.minimum(radius, tl.maximum(median - ranked[i], ranked[i + COUNT - 1] - median))
    # Values on the radius fill, in the rows' order, the places left by those inside it.
    places = tl.full(median.shape, COUNT, tl.int32)
    for i in tl.static_range(N):
        places -= (tl.abs(ranked[i] - median) < radius).to(tl.int32)
    total = median.to(tl.float64) * 0.0  # not finite if the median is not
    for i in tl.static_range(N):
        distance = tl.abs(unsorted[i] - median)
        tied = (distance == radius) & (places > 0)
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
    values, coming = _zeros(KIND, N, columns.shape[0]), _read(table, 0, columns, inside, KIND)
    weights = _at(table + 8 * terms, coming.dtype)
    for k in range(1, terms + 1):
        term = coming  # the next row loads while this one is added
        coming = _read(table, tl.minimum(k, terms - 1), columns, inside & (k < terms), KIND)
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
    NEAREST: tl.constexpr,
    MIX: tl.constexpr,
    WIRES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each thread sorts whole columns in its registers. `WIRES` spells the network's pairs."""
    columns = _block(tl.program_id(0), BLOCK)
    inside = columns < d
    if MIX == "dense":
        values = _dense_sums(table, terms, columns, inside, KIND, N)
    elif MIX == "sparse":
        values = _sparse_sums(table, terms, columns, inside, KIND, N)
    else:
        values = ()
        for i in tl.static_range(N):
            values = values + (_read(table, i, columns, inside, KIND),)
    ranked = ()
    for i in tl.static_range(N):
        ranked = ranked + (tl.where(values[i] < INF, values[i], INF),)
    unsorted = ranked
    for k in tl.static_range(_swaps(WIRES)):
        a, b = ranked[_low(WIRES, k)], ranked[_high(WIRES, k)]
        ranked = (
            ranked[: _low(WIRES, k)]
            + (tl.minimum(a, b),)
            + ranked[_low(WIRES, k) + 1 : _high(WIRES, k)]
            + (tl.maximum(a, b),)
            + ranked[_high(WIRES, k) + 1 :]
        )
    if NEAREST:
        total = _sum_nearest(unsorted, ranked, N, COUNT)
    else:
        total = ranked[(N - COUNT) // 2].to(tl.float64)
        for i in tl.static_range((N - COUNT) // 2 + 1, (N + COUNT) // 2):
            total += ranked[i].to(tl.float64)
    _write(out, columns, total * (1.0 / tl.full([], COUNT, tl.float64)), inside, KIND)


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
    KIND: tl.constexpr,
    NEAREST: tl.constexpr,
    MIXED: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For more rows than a thread has registers: find the kept values' ends, and sum between."""
    columns, i = _block(tl.program_id(0), BLOCK), tl.arange(0, HEIGHT)[:, None]
    row, inside = tl.minimum(i, n - 1), (columns < d)[None, :]
    if MIXED:
        values = tl.zeros([HEIGHT, BLOCK], tl.float64 if tl.float64 == KIND else tl.float32)
        for k in range(terms):
            term, weight = _term(table, n * terms, row * terms + k, columns[None, :], inside, KIND)
            values += term * weight.to(term.dtype)
    else:
        values = _read(table, row, columns[None, :], inside, KIND)
    values = tl.where((i < n) & (values < INF), values, INF)
    if NEAREST:
        median = _ranked(values, (n - 1) // 2) * 0.5 + _ranked(values, n // 2) * 0.5
        distance = tl.abs(values - median[None, :])
        radius = _ranked(distance, count - 1)[None, :]
        places = count - tl.sum((distance < radius).to(tl.int32), 0)[None, :]
        tied = (distance == radius) & (tl.cumsum((distance == radius).to(tl.int32), 0) <= places)
        total = tl.sum(tl.where((distance < radius) | tied, values, 0.0).to(tl.float64), 0)
        total += median * 0.0
    else:
        dropped = (n - count) // 2
        low = _ranked(values, dropped)
        high = low if count == 1 else _ranked(values, dropped + count - 1)
        clamped = tl.minimum(tl.maximum(values, low[None, :]), high[None, :])
        total = tl.sum(tl.where(i < n, clamped, 0.0).to(tl.float64), 0)
        total -= dropped * (low.to(tl.float64) + high.to(tl.float64))
    _write(out, columns, total / count, columns < d, KIND)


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
    columns = _block(tl.program_id(0), BLOCK)
    first = _read(table, 0, columns, columns < d, KIND).to(tl.float64)
    sums, squares = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for i in tl.range(1, n, loop_unroll_factor=2):
        offset = _read(table, i, columns, columns < d, KIND).to(tl.float64) - first
        sums += offset
        squares += offset * offset
    mean = sums * (1.0 / n.to(tl.float64))
    variance = (squares - sums * mean) * (1.0 / tl.maximum(n - 1, 1).to(tl.float64))
    _write(out, columns, first + mean, columns < d, KIND)
    _write(out + out_step, columns, tl.sqrt(tl.where(variance < 0, 0, variance)), columns < d, KIND)


@triton.jit
def _read_wide(table, entry, columns, mask, KIND: tl.constexpr):
    values = _read(table, entry, columns, mask, KIND)
    if KIND.primitive_bitwidth == 16:
        # Triton fails to compile a float64 dot of 16-bit loads; a sum of one term hides them.
        values = tl.sum(values[:, :, None], 2)
    return values.to(tl.float64)


@triton.jit
def _panel(table, rows, n, anchor, columns, d, KIND: tl.constexpr, CENTRED: tl.constexpr):
    inside = (columns < d)[None, :]
    values = _read_wide(table, tl.minimum(rows, n - 1), columns[None, :], inside & (rows < n), KIND)
    if CENTRED:
        centre = _read_wide(table, anchor, columns[None, :], inside, KIND)
        values = tl.where(rows == anchor, values, values - centre)
    return values


@program
def gram(
    table: tl.int64,
    out: tl.int64,
    d: tl.int64,
    n: tl.int32,
    anchor: tl.int32,
    KIND: tl.constexpr,
    CENTRED: tl.constexpr,
    SINGLE: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One square of the upper triangle, over one share of the columns, on float64 tensor cores."""
    tiles, share, shares = tl.cdiv(n, SIDE), tl.program_id(1), tl.num_programs(1)
    top, left = tl.program_id(0) // tiles * SIDE, tl.program_id(0) % tiles * SIDE
    if top <= left:
        i, j = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[:, None]
        total = tl.zeros([SIDE, SIDE], tl.float64)
        for block in range(share, tl.cdiv(d, BLOCK).to(tl.int32), shares):
            columns = _block(tl.full([], block, tl.int32), BLOCK)
            a = _panel(table, i, n, anchor, columns, d, KIND, CENTRED)
            b = a if SINGLE else _panel(table, j, n, anchor, columns, d, KIND, CENTRED)
            total = tl.dot(a, tl.trans(b), total, out_dtype=tl.float64)
        across = left + tl.arange(0, SIDE)[None, :]
        partial = _at(out, tl.float64) + share.to(tl.int64) * n * n
        tl.store(partial + i * n + across, total, mask=(i < n) & (across < n))
        if not SINGLE and top < left:
            tl.store(partial + across * n + i, total, mask=across < n)


@program
def measure(
    table: tl.int64,
    out: tl.int64,
    d: tl.int64,
    n: tl.int32,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
):
    i, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    squares = tl.zeros([BLOCK], tl.float64)
    products, distances = squares, squares
    for block in range(share, tl.cdiv(d, BLOCK).to(tl.int32), shares):
        columns = _block(tl.full([], block, tl.int32), BLOCK)
        x = _read(table, i, columns, columns < d, KIND).to(tl.float64)
        p = _read(table, n - 1, columns, columns < d, KIND).to(tl.float64)
        squares += x * x
        products += x * p
        distances += (x - p) * (x - p)
    partial = _at(out, tl.float64) + share * 3 * n + i
    tl.store(partial, tl.sum(squares))
    tl.store(partial + n, tl.sum(products))
    tl.store(partial + 2 * n, tl.sum(distances))
