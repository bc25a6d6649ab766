"""SIMD vectors for Numba, so that a CPU kernel reads like scalar code on many columns at once.

LLVM splits each vector into the registers that the processor has. Memory is named by its
address and a `kind`: a scalar whose type tells how the numbers there are stored.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from ddp_byz.kernels.cpu import half_floats
from ddp_byz.kernels.cpu.numba_private import FEATURES, IS_X86, call, instruction

# Numba has no 16-bit floats, so two integer types stand for them.
KINDS: dict[torch.dtype, np.generic] = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.float16: np.int16(0),
    torch.bfloat16: np.uint16(0),
}
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {
    types.float64: (ir.DoubleType(), 8),
    types.float32: (ir.FloatType(), 4),
    types.int16: (_I16, 2),
    types.uint16: (_I16, 2),
    types.boolean: (ir.IntType(1), 1),
}
_WIDEN = {types.int16: half_floats.from_float16, types.uint16: half_floats.from_bfloat16}
_NARROW = {types.int16: half_floats.to_float16, types.uint16: half_floats.to_bfloat16}
_BYTES = ir.IntType(8).as_pointer()
TILE = 64  # columns in a vector of the per-column kernels
BLOCK_ROWS = 8  # tiles that are sorted in registers
REGISTER_BYTES = 64 if "+avx512f" in FEATURES else 32
USUAL, FLUSHING = 0x1F80, 0x9FC0  # x86's modes: subnormal floats are kept, or taken for zero


class Vector(types.Type):
    def __init__(self, dtype: types.Type, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Vector({dtype}, {length})")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(_STORED[self.dtype][0], self.length)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _mangled(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _splat(builder: Any, value: ir.Value, length: int) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, length)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, length)(None))


def _cast(builder: Any, value: ir.Value, to: ir.VectorType) -> ir.Value:
    """A float or a vector of floats, as a vector of the floats of `to`."""
    if not isinstance(value.type, ir.VectorType):
        value = _splat(builder, value, to.count)
    if value.type == to:
        return value
    return builder.fpext(value, to) if to.element == ir.DoubleType() else builder.fptrunc(value, to)


def _pointer(builder: Any, address: Any, column: Any, kind: types.Type, length: int) -> ir.Value:
    element = _STORED[kind][0]
    # Indexing, unlike adding to the address, lets a loop over many rows share one index.
    first = builder.gep(builder.inttoptr(address, element.as_pointer()), [column])
    return builder.bitcast(first, ir.VectorType(element, length).as_pointer())


def _before(builder: Any, column: ir.Value, stop: ir.Value, length: int) -> ir.Value:
    left = _splat(builder, builder.trunc(builder.sub(stop, column), _I32), length)
    return builder.icmp_signed("<", ir.VectorType(_I32, length)(list(range(length))), left)


def _reader(length: Callable[..., int]) -> Any:
    """`read(address, column, stop, kind)`: the next values; with a `stop`, zeros from there on."""

    def result(address: Any, column: Any, stop: Any, kind: Any, *more: Any) -> Vector:
        return Vector(types.float64 if kind == types.float64 else types.float32, length(*more))

    @instruction(result)
    def read(builder: Any, signature: Any, address: Any, column: Any, stop: Any, *_: Any) -> Any:
        kind, count = signature.args[3], signature.return_type.length
        pointer = _pointer(builder, address, column, kind, count)
        stored = ir.VectorType(_STORED[kind][0], count)
        if signature.args[2] is types.none:
            value = builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{_mangled(stored)}.p0"
            mask = _before(builder, column, stop, count)
            value = call(builder, name, stored, pointer, _I32(1), mask, stored(None))
        return _WIDEN[kind](builder, value) if kind in _WIDEN else value

    return read


read_tile, read_four = _reader(lambda: TILE), _reader(lambda: 4)
# A fifth argument, another kind, says how many values to read: a register's worth of those.
read_register = _reader(lambda working: REGISTER_BYTES // _STORED[working][1])


@instruction(lambda *_: types.none)
def write(builder: Any, signature: Any, address: Any, column: Any, stop: Any, *rest: Any) -> None:
    """`write(address, column, stop, kind, vector)`, rounding to nearest."""
    kind, length, value = signature.args[3], signature.args[4].length, rest[1]
    stored = ir.VectorType(_STORED[kind][0], length)
    if kind in _NARROW:
        value = _NARROW[kind](builder, _cast(builder, value, ir.VectorType(ir.FloatType(), length)))
    else:
        value = _cast(builder, value, stored)
    pointer = _pointer(builder, address, column, kind, length)
    if signature.args[2] is types.none:
        builder.store(value, pointer, align=1)
    else:
        name = f"llvm.masked.store.{_mangled(stored)}.p0"
        mask = _before(builder, column, stop, length)
        call(builder, name, ir.VoidType(), value, pointer, _I32(1), mask)


@instruction(lambda *_: types.none)
def prefetch(builder: Any, signature: Any, address: Any) -> None:
    """Ask for a line of memory, which need not exist."""
    line = builder.inttoptr(address, _BYTES)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))


@instruction(lambda _: types.int64)
def swap_float_mode(builder: Any, signature: Any, mode: Any) -> Any:
    """Set this thread's mode on x86, and return the one that it had."""
    if not IS_X86:
        return mode
    slot = builder.alloca(_I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))
    before = builder.load(slot)
    builder.store(builder.trunc(mode, _I32), slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(slot, _BYTES))
    return builder.zext(before, _I64)


@instruction(lambda kind: types.int64)
def size_of(builder: Any, signature: Any, _: Any) -> Any:
    return _I64(_STORED[signature.args[0]][1])


@instruction(lambda *_: types.none)
def move(builder: Any, signature: Any, to: Any, source: Any, size: Any) -> None:
    """Copy some bytes by `memmove`, which writes long runs without reading what they replace."""
    to, source = (builder.inttoptr(address, _BYTES) for address in (to, source))
    call(builder, "llvm.memmove.p0.p0.i64", ir.VoidType(), to, source, size, ir.IntType(1)(0))


@instruction(lambda vector: Vector(types.float64, vector.length))
def wide(builder: Any, signature: Any, vector: Any) -> Any:
    return _cast(builder, vector, signature.return_type.llvm)


@instruction(lambda vector, kind: Vector(kind, vector.length))
def as_kind(builder: Any, signature: Any, vector: Any, _: Any) -> Any:
    return _cast(builder, vector, signature.return_type.llvm)


@instruction(lambda like, value: like)
def full_like(builder: Any, signature: Any, like: Any, value: Any) -> Any:
    return _cast(builder, value, like.type)


@instruction(lambda mask, chosen, other: chosen)
def where(builder: Any, signature: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return builder.select(mask, chosen, _cast(builder, other, chosen.type))


@instruction(lambda vector: vector)
def sqrt(builder: Any, signature: Any, vector: Any) -> Any:
    return call(builder, f"llvm.sqrt.{_mangled(vector.type)}", vector.type, vector)


@instruction(lambda vector: vector)
def absolute(builder: Any, signature: Any, vector: Any) -> Any:
    return call(builder, f"llvm.fabs.{_mangled(vector.type)}", vector.type, vector)


@instruction(lambda vector: vector.dtype)
def total(builder: Any, signature: Any, vector: Any) -> Any:
    half = vector.type.count
    while half := half // 2:
        halves = (ir.VectorType(_I32, half)(list(range(i, i + half))) for i in (0, half))
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, part) for part in halves))
    return builder.extract_element(vector, _I32(0))


@instruction(lambda *vectors: Vector(vectors[0].dtype, 4))
def four_totals(builder: Any, signature: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The totals of four vectors, for little more than the cost of one."""

    def halve(first: Any, second: Any, size: int, run: int) -> Any:
        """Of `size` values of the two, add each run to the next."""
        picks = ([i for i in range(size) if i // run % 2 == odd] for odd in (0, 1))
        masks = (ir.VectorType(_I32, size // 2)(pick) for pick in picks)
        return builder.fadd(*(builder.shuffle_vector(first, second, mask) for mask in masks))

    length = a.type.count
    halves = halve(a, b, 2 * length, length // 2), halve(c, d, 2 * length, length // 2)
    sums = halve(*halves, 2 * length, length // 4)
    while sums.type.count > 4:
        sums = halve(sums, sums, sums.type.count, 1)
    return sums


def network_in_registers(pairs: np.ndarray, sources: Sequence[int]) -> Any:
    """`apply(first, second, kind)`: a sorting network on a register's width of two blocks of tiles.

    Tiles are counted through the first block and on through the second. Wire k is read from tile
    `sources[k]`, and written to tile k.
    """

    @instruction(lambda *_: types.none)
    def apply(builder: Any, signature: Any, first: Any, second: Any, _: Any) -> None:
        kind = signature.args[2]

        def place(tile: int) -> ir.Value:
            block, column = (first, second)[tile // BLOCK_ROWS], _I64(tile % BLOCK_ROWS * TILE)
            return _pointer(builder, block, column, kind, REGISTER_BYTES // _STORED[kind][1])

        wires = [builder.load(place(tile), align=1) for tile in sources]
        for i, j in pairs:
            a, b = wires[i], wires[j]
            wires[i], wires[j] = _minimum(builder, a, b), _maximum(builder, b, a)
        for tile, wire in enumerate(wires):
            builder.store(wire, place(tile), align=1)

    return apply


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _define(function: Any, emit: Callable[..., ir.Value], compares: bool = False) -> None:
    """Let `function(vector, vector or float)` work value by value."""

    @instruction(lambda a, b: Vector(types.boolean, a.length) if compares else a)
    def apply(builder: Any, signature: Any, a: Any, b: Any) -> Any:
        return emit(builder, a, _cast(builder, b, a.type))

    @overload(function)
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the lambda's signature
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None


def minimum(a: Any, b: Any) -> Any:
    """`a` where it is less than `b`, else `b`: so NaN in `a` gives `b`."""


def maximum(a: Any, b: Any) -> Any:
    """`a` where it is greater than `b`, else `b`."""


# Only "contract", for fused multiply-add: other fast-math flags assume that there is no NaN.
_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), compares=True)
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)
_define(minimum, _minimum)
_define(maximum, _maximum)
