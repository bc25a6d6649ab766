"""LLVM instructions that turn vectors of 16-bit floats, held as integers, into float32 and back."""

from typing import Any

from llvmlite import ir

from ddp_byz.kernels.cpu.numba_private import FEATURES, IS_X86

# Elsewhere LLVM would call a library function that Numba lacks, and the process would abort.
CONVERTS_FLOAT16 = not IS_X86 or {"+f16c", "+avx"} <= FEATURES
_BIAS = (127 - 15) << 23  # the difference of the exponents' biases, in a float32's bits


def _types(value: Any) -> list[ir.VectorType]:
    elements = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
    return [ir.VectorType(element, value.type.count) for element in elements]


def from_bfloat16(builder: Any, stored: Any) -> Any:
    _, words, _, floats = _types(stored)
    return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)


def to_bfloat16(builder: Any, value: Any) -> Any:
    shorts, words, _, _ = _types(value)
    rounded = _drop_bits(builder, builder.bitcast(value, words), 16)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, words(0x7FC0), rounded), shorts)


def from_float16(builder: Any, stored: Any) -> Any:
    _, words, halves, floats = _types(stored)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, halves), floats)
    bits = builder.zext(stored, words)
    size = builder.and_(bits, words(0x7FFF))
    is_finite = builder.icmp_signed("<", size, words(0x7C00))
    bias = builder.select(is_finite, words(_BIAS), words(2 * _BIAS))
    normal = builder.add(builder.shl(size, words(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), words)
    wide = builder.select(builder.icmp_signed("<", size, words(0x400)), subnormal, normal)
    sign = builder.shl(builder.xor(bits, size), words(16))
    return builder.bitcast(builder.or_(wide, sign), floats)


def to_float16(builder: Any, value: Any) -> Any:
    shorts, words, halves, floats = _types(value)
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, halves), shorts)
    bits = builder.bitcast(value, words)
    size = builder.and_(bits, words(0x7FFFFFFF))
    magnitude = builder.bitcast(size, floats)
    # Adding a half rounds to a multiple of 2^-24, which the sum's low bits then count.
    short = builder.bitcast(builder.fadd(magnitude, floats(0.5)), words)
    normal = _drop_bits(builder, builder.sub(size, words(_BIAS)), 13)
    for least, result in (2.0**-14, normal), (65520.0, words(0x7C00)):
        short = builder.select(builder.fcmp_ordered(">=", magnitude, floats(least)), result, short)
    short = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7E00), short)
    sign = builder.lshr(builder.xor(bits, size), words(16))
    return builder.trunc(builder.or_(short, sign), shorts)


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    """Shift right, rounding to nearest and ties to even."""
    words = bits.type
    odd = builder.and_(builder.lshr(bits, words(count)), words(1))
    below_half = words((1 << count - 1) - 1)
    return builder.lshr(builder.add(builder.add(bits, odd), below_half), words(count))
