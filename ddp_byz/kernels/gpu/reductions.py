# mypy: disable-error-code="no-untyped-def,assignment,var-annotated,annotation-unchecked"
"""The GPU programs that sum along rows. Each program takes a share of the columns."""

import triton
import triton.language as tl

from ddp_byz.kernels.gpu.memory import block_of, pointer, program, read

# A float32 sum takes RUN terms, and RUNS such sums are added before float64 takes over. With the
# difference, which counts twice, and the total of 128 threads, that makes 32 roundings at most.
RUN, RUNS = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def _corner(table, n, square):
    """The first two rows that a square pairs. The table lists them after the addresses."""
    corner = pointer(table + 8 * n, tl.int32) + 2 * square
    return tl.load(corner), tl.load(corner + 1)


@triton.jit
def _add_square(sums, a, b, is_norm):
    a = a.to(tl.float32)
    difference = a - tl.where(is_norm, a * 0.0, b.to(tl.float32))  # NaN for an infinity's norm
    return sums + difference * difference


@program
def distance_table(
    table: tl.int64,
    out: tl.int64,
    d: tl.int64,
    n: tl.int32,
    KIND: tl.constexpr,
    SQUARES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Squares of 4 x 4 pairs of rows. A thread keeps the sixteen sums of one square.

    The last axis is the threads: BLOCK for each square, on neighbouring columns. Squares that share
    rows meet them in the cache.
    """
    share, shares = tl.program_id(1), tl.num_programs(1)
    thread = tl.arange(0, SQUARES * BLOCK)[None, None, :]
    top, left = _corner(table, n, tl.program_id(0) * SQUARES + thread // BLOCK)
    down, across = tl.arange(0, 4)[:, None, None], tl.arange(0, 4)[None, :, None]
    addresses, step = pointer(table, tl.int64), thread % BLOCK
    a = pointer(tl.load(addresses + tl.minimum(top + down, n - 1)), KIND) + step
    b = pointer(tl.load(addresses + tl.minimum(left + across, n - 1)), KIND) + step
    # Untold, Triton 3.6 gives neighbouring threads different rows, and shuffles them at each step.
    a, b = tl.max_contiguous(a, [1, 1, BLOCK]), tl.max_contiguous(b, [1, 1, BLOCK])
    is_norm, runs = (down == across) & (top == left), tl.cdiv(d, RUN * BLOCK).to(tl.int32)
    zeros = tl.zeros([4, 4, SQUARES * BLOCK], tl.float32)
    total = tl.zeros([4, 4, SQUARES], tl.float64)
    for first in range(share, runs, shares * RUNS):
        of_runs = zeros
        for run in range(first, tl.minimum(first + shares * RUNS, runs), shares):
            start, sums = tl.full([], run, tl.int64) * (RUN * BLOCK), zeros
            if start + RUN * BLOCK <= d:
                for k in tl.static_range(0, RUN * BLOCK, BLOCK):
                    sums = _add_square(
                        sums, tl.load(a + start + k), tl.load(b + start + k), is_norm
                    )
            else:
                for k in range(0, (d - start).to(tl.int32), BLOCK):
                    inside = start + k + step < d
                    last_a = tl.load(a + start + k, inside, 0.0)
                    sums = _add_square(sums, last_a, tl.load(b + start + k, inside, 0.0), is_norm)
            of_runs += sums
        total += tl.sum(of_runs.reshape(4, 4, SQUARES, BLOCK), 3).to(tl.float64)
    top, left = _corner(table, n, tl.program_id(0) * SQUARES + tl.arange(0, SQUARES)[None, None, :])
    i, j = top + down, left + across
    partial = pointer(out, tl.float64) + share.to(tl.int64) * n * n
    tl.store(partial + i * n + j, total, mask=(i <= j) & (j < n))
    tl.store(partial + j * n + i, total, mask=(i < j) & (j < n))


@triton.jit
def _read_wide(table, entry, columns, mask, KIND: tl.constexpr):
    values = read(table, entry, columns, mask, KIND)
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
    HAS_DOT: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One square of the upper triangle, in float64."""
    tiles, share, shares = tl.cdiv(n, SIDE), tl.program_id(1), tl.num_programs(1)
    top, left = tl.program_id(0) // tiles * SIDE, tl.program_id(0) % tiles * SIDE
    if top <= left:
        i, j = top + tl.arange(0, SIDE)[:, None], left + tl.arange(0, SIDE)[:, None]
        total = tl.zeros([SIDE, SIDE], tl.float64)
        for block in range(share, tl.cdiv(d, BLOCK).to(tl.int32), shares):
            columns = block_of(tl.full([], block, tl.int32), BLOCK)
            a = _panel(table, i, n, anchor, columns, d, KIND, CENTRED)
            b = a if SINGLE else _panel(table, j, n, anchor, columns, d, KIND, CENTRED)
            if HAS_DOT:
                total = tl.dot(a, tl.trans(b), total, out_dtype=tl.float64)
            else:
                total += tl.sum(a[:, None, :] * b[None, :, :], 2)
        across = left + tl.arange(0, SIDE)[None, :]
        partial = pointer(out, tl.float64) + share.to(tl.int64) * n * n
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
    SUMMED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One row against the last. Each run of terms is summed as `SUMMED`, and then in float64."""
    i, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    squares = tl.zeros([BLOCK], tl.float64)
    products, distances = squares, squares
    for run in range(share, tl.cdiv(d, RUN * BLOCK).to(tl.int32), shares):
        starts = block_of(tl.full([], run, tl.int32), RUN)[:, None] * BLOCK
        columns = starts + tl.arange(0, BLOCK)[None, :]
        x = read(table, i, columns, columns < d, KIND).to(SUMMED)
        p = read(table, n - 1, columns, columns < d, KIND).to(SUMMED)
        squares += tl.sum(x * x, 0).to(tl.float64)
        products += tl.sum(x * p, 0).to(tl.float64)
        distances += tl.sum((x - p) * (x - p), 0).to(tl.float64)
    partial = pointer(out, tl.float64) + share * 3 * n + i
    tl.store(partial, tl.sum(squares))
    tl.store(partial + n, tl.sum(products))
    tl.store(partial + 2 * n, tl.sum(distances))
