"""The elementwise functions and activations, as they are defined in NumPy."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# The constants of GELU's approximation by tanh.
GELU_SLOPE = float(np.sqrt(2 / np.pi))
GELU_CUBIC = 0.044715
# Abramowitz and Stegun's 7.1.26: erfc(z) is t * polynomial(t) * exp(-z * z) within 1.5e-7, where
# t = 1 / (1 + ERFC_SLOPE * z) and z >= 0.
ERFC_SLOPE = 0.3275911
ERFC_POLYNOMIAL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# gpt-oss's SwiGLU clamps its arguments, and has a steeper sigmoid.
CLAMP = 7.0
CLAMPED_SLOPE = 1.702
LEAST_SQUARE = 1e-6  # `signed_root` raises any smaller magnitude to this, unless it is 0.
LIMITS = ("minimum", "clip")  # the functions that clamp a gated activation's gate and its up
UNGATED = ("gelu", "relu2")  # the activations of an MLP that has no gate projection


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Any) -> Any:
    return x / 2 * (1 + np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x**3)))


def _gelu_erf(x: Any) -> Any:
    erfc = np.vectorize(math.erfc, otypes=[np.asarray(x).dtype])
    return x / 2 * erfc(-x * math.sqrt(0.5))


def _clamped_swiglu(gate: Any, up: Any) -> Any:
    gate = np.minimum(gate, CLAMP)
    return gate * sigmoid(CLAMPED_SLOPE * gate) * (np.clip(up, -CLAMP, CLAMP) + 1)


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clip": lambda x, limit: np.clip(x, -limit, limit),
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(0, x),
    "root_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "gelu_erf": _gelu_erf,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "signed_root": lambda x: np.sign(x) * np.sqrt(np.maximum(abs(x), LEAST_SQUARE)),
    # The gated activations take the results of the gate and up projections.
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "geglu_erf": lambda gate, up: _gelu_erf(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
}
