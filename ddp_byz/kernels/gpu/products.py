# mypy: disable-error-code="no-untyped-def,assignment,var-annotated,annotation-unchecked"
"""The GPU programs that sum products along rows."""

import triton
import triton.language as tl

from ddp_byz.kernels.gpu.memory import block_of, pointer, program, read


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
            columns = block_of(tl.full([], block, tl.int32), BLOCK)
            a = _panel(table, i, n, anchor, columns, d, KIND, CENTRED)
            b = a if SINGLE else _panel(table, j, n, anchor, columns, d, KIND, CENTRED)
            total = tl.dot(a, tl.trans(b), total, out_dtype=tl.float64)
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
    BLOCK: tl.constexpr,
):
    i, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    squares = tl.zeros([BLOCK], tl.float64)
    products, distances = squares, squares
    for block in range(share, tl.cdiv(d, BLOCK).to(tl.int32), shares):
        columns = block_of(tl.full([], block, tl.int32), BLOCK)
        x = read(table, i, columns, columns < d, KIND).to(tl.float64)
        p = read(table, n - 1, columns, columns < d, KIND).to(tl.float64)
        squares += x * x
        products += x * p
        distances += (x - p) * (x - p)
    partial = pointer(out, tl.float64) + share * 3 * n + i
    tl.store(partial, tl.sum(squares))
    tl.store(partial + n, tl.sum(products))
    tl.store(partial + 2 * n, tl.sum(distances))
