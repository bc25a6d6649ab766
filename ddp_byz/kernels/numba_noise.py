"""torch's float32 noise on a CPU, many values at a time where torch makes them one by one.

A seed gives the stream of the Mersenne Twister MT19937 (Matsumoto and Nishimura 1998). The low 24
bits of a word are a uniform value. Box and Muller's transform turns each 16 of those into normal
ones, pairing each of the first eight with the value eight places on.
"""

import math

import numpy as np
from numpy import float32, int32, uint32, uint64

from ddp_byz.kernels.compiling import compiled, inlined
from ddp_byz.kernels.lanes import move

Array = np.ndarray
STATE, MIDDLE = 624, 397
GROUP, HALF = 16, 8
CHUNK = 2048
UNIT = 2.0**-24
# Taylor series in the square of their argument, from the highest power down.
ARTANH = tuple(float32(1 / k) for k in (9, 7, 5, 3, 1))
SINE = tuple(float32((-1) ** k / math.factorial(2 * k + 1)) for k in (4, 3, 2, 1, 0))
COSINE = tuple(float32((-1) ** k / math.factorial(2 * k)) for k in (5, 4, 3, 2, 1, 0))


@inlined
def _seed(words: Array, seed: int) -> None:
    words[0] = seed
    for i in range(1, STATE):
        words[i] = 1812433253 * (words[i - 1] ^ (words[i - 1] >> 30)) + i


@inlined
def _uniform(words: Array, count: int, out: Array) -> None:
    """The next values of the stream, whose last words are at the start of `words`."""
    for i in range(count):
        joined = uint32(words[i] & 0x80000000 | words[i + 1] & 0x7FFFFFFF)
        word = uint32(words[i + MIDDLE] ^ joined >> 1 ^ -(joined & 1) & 0x9908B0DF)
        words[i + STATE] = word
    for i in range(count):
        word = words[i + STATE]
        word = uint32(word ^ word >> 11)
        word = uint32(word ^ word << 7 & 0x9D2C5680)
        word = uint32(word ^ word << 15 & 0xEFC60000)
        out[i] = float32(int32((word ^ word >> 18) & 0xFFFFFF)) * float32(UNIT)
    for i in range(STATE):
        words[i] = words[uint64(i + count)]


@inlined
def _series(terms: tuple[float32, ...], square: float32) -> float32:
    total = terms[0]
    for term in terms[1:]:
        total = total * square + term
    return total


@inlined
def _log(x: float32) -> float32:
    """With x = m 2^e and m near 1, e log 2 + 2 artanh((m - 1) / (m + 1))."""
    bits = float32(x).view(int32)
    exponent = int32(bits - 0x3F3504F3) >> 23  # the bits of the root of a half
    m = int32(bits - (exponent << 23)).view(float32)
    ratio = (m - float32(1)) / (m + float32(1))
    artanh = ratio * _series(ARTANH, ratio * ratio)
    return float32(int32(exponent)) * float32(math.log(2)) + float32(2) * artanh


@inlined
def _on_circle(turns: float32) -> tuple[float32, float32]:
    """The cosine and the sine, from those of the angle past the nearest quarter turn."""
    quarters = int32(turns * float32(4) + float32(0.5))
    angle = (turns - float32(quarters) * float32(0.25)) * float32(math.tau)
    x, y = _series(COSINE, angle * angle), angle * _series(SINE, angle * angle)
    x, y = (-y, x) if quarters & 1 else (x, y)
    return (-x, -y) if quarters & 2 else (x, y)


@inlined
def _move_half(to: Array, at: int, source: Array, origin: int) -> None:
    """As a loop, this would be compiled to slow gathers."""
    move(to.ctypes.data + 4 * at, source.ctypes.data + 4 * origin, 4 * HALF)


@inlined
def _make_normal(values: Array, groups: int, firsts: Array, seconds: Array) -> None:
    for g in range(groups):
        _move_half(firsts, g * HALF, values, g * GROUP)
        _move_half(seconds, g * HALF, values, g * GROUP + HALF)
    for i in range(groups * HALF):
        radius = np.sqrt(float32(-2) * _log(float32(1) - firsts[i]))
        x, y = _on_circle(seconds[i])
        firsts[i], seconds[i] = radius * x, radius * y
    for g in range(groups):
        _move_half(values, g * GROUP, firsts, g * HALF)
        _move_half(values, g * GROUP + HALF, seconds, g * HALF)


@compiled
def draw(seed: int, normal: bool, size: int, start: int, out: Array) -> None:
    """Fill `out` with the values from `start` on, of a draw of `size`: at least one group."""
    words, values = np.empty(STATE + CHUNK, uint32), np.empty(CHUNK, float32)
    firsts, seconds = np.empty(CHUNK // 2, float32), np.empty(CHUNK // 2, float32)
    _seed(words, seed)
    stop = start + len(out)
    # If the groups leave some values over, the last 16 are drawn anew, as one more group.
    again = normal and size % GROUP != 0 and stop > size - GROUP
    end = size if again else min(size, -(-stop // GROUP) * GROUP)
    for chunk in range(0, end + again * CHUNK, CHUNK):
        first, count = (chunk, min(CHUNK, end - chunk)) if chunk < end else (size - GROUP, GROUP)
        _uniform(words, count, values)
        low, high = max(first, start), min(first + count, stop)
        if normal and low < high:
            _make_normal(values, count // GROUP, firsts, seconds)
        for i in range(high - low):
            out[uint64(low - start + i)] = values[uint64(low - first + i)]
