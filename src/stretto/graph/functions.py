"""What is computed value by value, in NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

GELU_SLOPE, GELU_CUBIC = float(np.sqrt(2 / np.pi)), 0.044715
CLAMP, CLAMPED_SLOPE = 7.0, 1.702  # of gpt-oss's gate
LEAST_SQUARE = 1e-6  # of a signed root that is not 0
LIMITS = ("minimum", "clip")  # the functions that limit a gate, and what it lets through


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Any) -> Any:
    return x / 2 * (1 + np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x**3)))


def _clamped_swiglu(gate: Any, up: Any) -> Any:
    gate = np.minimum(gate, CLAMP)
    return gate * sigmoid(CLAMPED_SLOPE * gate) * (np.clip(up, -CLAMP, CLAMP) + 1)


FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "multiply": np.multiply,
    "minimum": np.minimum,
    "clip": lambda x, limit: np.clip(x, -limit, limit),
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(0, x),
    "root_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "signed_root": lambda x: np.sign(x) * np.sqrt(np.maximum(abs(x), LEAST_SQUARE)),
    # Of a gate and what it lets through:
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
}
