"""Elementary functions and reductions, written in the vector language so that none is imported."""

import math
import operator
from collections.abc import Callable, Sequence

from stretto.jit.flow import loop
from stretto.jit.primitives import fma
from stretto.jit.values import Index, Operand, Pointer, Value, constant, f32, i32, i64, select

# Adding this leaves a small f32's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS = 23  # of an f32
_EXPONENT_BIAS = 127
# Between these, e**x is a normal f32.
_MIN_EXP_ARGUMENT = -80.0
_MAX_EXP_ARGUMENT = 88.0
# The cubic with the least relative error from 2**x, for |x| <= 1/2.
_EXP2_MINIMAX = (0.99992807, 0.69326099, 0.24261114, 0.05517167)


def maximum(a: Value, b: Operand) -> Value:
    return select(a > b, a, b)


def minimum(a: Value, b: Operand) -> Value:
    return select(a < b, a, b)


def ceil_divide(a: Value, b: Index) -> Value:
    return (a + b - 1) // b


def reduce(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a power of two of lanes into one, by halves, in the same order on every target."""
    while x.lanes > 1:
        x = combine(*x.split(x.lanes // 2))
    return x


def lane_sum(x: Value) -> Value:
    return reduce(x, operator.add)


def lane_max(x: Value) -> Value:
    return reduce(x, maximum)


def transpose(square: Pointer, size: int, spare: Pointer, out: Pointer) -> None:
    """Transpose a square whose `size` is a power of two, in log2(size) perfect shuffles.

    The rounds write to `spare` and `out` in turn, so that the last writes to `out`.
    """
    rounds = size.bit_length() - 1
    for number in range(rounds):
        to = out if (rounds - number) % 2 else spare
        for row in loop(0, size * size // 2, size):
            upper = square.load(row, size)
            lower = square.load(row + size * size // 2, size)
            to[2 * row] = upper.interleave(lower)
        square = to


def nearest(x: Value) -> Value:
    """The nearest i32, ties to even, for |x| < 2**22."""
    return (x + _ROUNDER).view(i32) - constant(_ROUNDER, f32).view(i32)


def nearest_product(a: Value, b: Value) -> Value:
    """`nearest(a * b)`, in one step fewer."""
    return fma(a, b, _ROUNDER).view(i32) - constant(_ROUNDER, f32).view(i32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """coefficients[0] + coefficients[1] * x + ..."""
    result = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """e**x, as 2**n * e**r with |r| <= ln(2) / 2.

    It is exactly 1 at 0, exactly 0 below -80, and constant above 88.
    """
    bounded = select(x > _MAX_EXP_ARGUMENT, _MAX_EXP_ARGUMENT, x)
    shifted = fma(bounded, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, bounded))
    power_of_two = ((shifted.view(i32) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(f32)
    series = polynomial(r, [1 / math.factorial(k) for k in range(7)])
    return select(x < _MIN_EXP_ARGUMENT, 0.0, series * power_of_two)


def rough_exp2(x: Value) -> Value:
    """2**x for |x| < 125, to a relative error of 8e-5, which is a sixth of an f16's rounding."""
    shifted = x + _ROUNDER
    power = polynomial(x - (shifted - _ROUNDER), _EXP2_MINIMAX)
    return (power.view(i32) + (shifted.view(i32) << _MANTISSA_BITS)).view(f32)


def log(x: Value) -> Value:
    """ln x for a positive normal x, as n ln 2 + 2 artanh((m - 1) / (m + 1)) with m near 1."""
    n = (x.view(i32) - constant(math.sqrt(0.5), f32).view(i32)) >> _MANTISSA_BITS
    m = (x.view(i32) - (n << _MANTISSA_BITS)).view(f32)
    s = (m - 1.0) / (m + 1.0)
    return fma(n.to(f32), math.log(2), s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))


def sine_of_turns(turns: Value) -> Value:
    """sin(2 pi turns) as f32, for f64 `turns` >= 0: a large angle keeps its fraction."""
    half_turns = (turns * 2.0 + 0.5).to(i64)
    angle = ((turns * 2.0 - half_turns.to(turns.type)) * math.pi).to(f32)  # in [-pi/2, pi/2]
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sine = angle * polynomial(angle * angle, series)
    return select((half_turns & 1).equals(0), sine, -sine)
