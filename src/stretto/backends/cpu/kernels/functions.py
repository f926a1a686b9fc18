"""The elementwise functions that `graph/functions.py` defines, in the vector language."""

import math
import operator
from collections.abc import Callable, Mapping

from stretto.graph.functions import (
    CLAMP,
    CLAMPED_SLOPE,
    ERFC_POLYNOMIAL,
    ERFC_SLOPE,
    GELU_CUBIC,
    GELU_SLOPE,
    LEAST_SQUARE,
)
from stretto.jit.maths import exp, log, maximum, polynomial
from stretto.jit.primitives import absolute, sqrt
from stretto.jit.values import Value, select


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    return 1.0 - 2.0 / (1.0 + exp(2.0 * x))


def _gelu(x: Value) -> Value:
    """The tanh approximation, written as a sigmoid."""
    return x / (1.0 + exp(-2 * GELU_SLOPE * (x + GELU_CUBIC * x * x * x)))


def _gelu_erf(x: Value) -> Value:
    """The exact GELU, as max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2))."""
    size = absolute(x)
    t = 1.0 / (1.0 + ERFC_SLOPE * math.sqrt(0.5) * size)
    half_erfc = t * polynomial(t, [each / 2 for each in ERFC_POLYNOMIAL]) * exp(-0.5 * x * x)
    return maximum(x, 0.0) - size * half_erfc


def _softplus(x: Value) -> Value:
    """log(1 + exp(x)), as max(x, 0) + log(1 + small)."""
    small = exp(-absolute(x))
    # Near 0, adding 1 would round most of `small` away, so a Taylor series takes its place.
    series = small * polynomial(small, [(-1) ** k / (k + 1) for k in range(8)])
    return maximum(x, 0.0) + select(small < 0.125, series, log(1.0 + small))


def _at_most(x: Value, limit: Value) -> Value:
    return select(x > limit, limit, x)  # NaN stays NaN


def _signed_root(x: Value) -> Value:
    root = sqrt(maximum(absolute(x), LEAST_SQUARE))
    return select(x > 0.0, root, select(x < 0.0, -root, x))


def _clamped_swiglu(gate: Value, up: Value) -> Value:
    gate = select(gate > CLAMP, CLAMP, gate)
    up = select(up > CLAMP, CLAMP, select(up < -CLAMP, -CLAMP, up))
    return gate / (1.0 + exp(-CLAMPED_SLOPE * gate)) * (up + 1.0)


FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": _at_most,
    "maximum": lambda x, floor: select(x < floor, floor, x),  # NaN stays NaN
    "clip": lambda x, limit: _at_most(select(x < -limit, -limit, x), limit),
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": _softplus,
    "root_softplus": lambda x: sqrt(_softplus(x)),
    "silu": silu,
    "gelu": _gelu,
    "gelu_erf": _gelu_erf,
    "relu2": lambda x: select(x < 0.0, 0.0, x * x),
    "signed_root": _signed_root,
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "geglu_erf": lambda gate, up: _gelu_erf(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
}
