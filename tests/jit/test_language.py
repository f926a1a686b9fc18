"""The vector language's functions, on every target."""

from dataclasses import dataclass

import numpy as np
import pytest

from stretto.jit import kernel, maths, primitives
from stretto.jit.flow import loop
from stretto.jit.module import Module
from stretto.jit.targets import TARGETS
from stretto.jit.values import constant, f16, f32, f64, i32

ULP = 2.0**-23
FUNCTIONS = {
    "exp": (maths.exp, f32, f32),
    "log": (maths.log, f32, f32),
    "sine": (maths.sine_of_turns, f64, f32),
    "nearest": (maths.nearest, f32, i32),
    "widen": (primitives.widen, f16, f32),
    "to_half": (primitives.to_half, f32, f16),
}


@dataclass(frozen=True)
class Each:
    name: str

    def trace(self, tile, frame):
        function, given, result = FUNCTIONS[self.name]
        for i in loop(0, frame.integer("count"), 16):
            frame.pointer("out", result)[i] = function(frame.pointer("x", given).load(i, 16))


def apply(name, x, dtype, target):
    padded = np.pad(x, (0, -len(x) % 16), "edge")
    out = np.zeros(len(padded), dtype)
    kernel.compile_kernel(Each(name), target).bind(x=padded, out=out, count=len(padded))(0)
    return out[: len(x)]


def test_exp(target):
    x = np.linspace(-80, 87, 20_001, dtype=np.float32)
    # The series stops before r**7 / 7!, which is one ulp at most; its roundings add three.
    np.testing.assert_allclose(apply("exp", x, "f4", target), np.exp(x.astype("f8")), rtol=4 * ULP)
    edges = apply("exp", np.array([0, -81, -np.inf, 1e30, np.nan], "f4"), "f4", target)
    assert edges[:3].tolist() == [1, 0, 0]
    assert 1e38 < edges[3] < np.inf
    assert np.isnan(edges[4])


def test_log_is_accurate_near_one_too(target):
    x = np.r_[np.geomspace(1e-30, 1e30, 5001), 1 - ULP * np.arange(1, 99) / 2].astype("f4")
    np.testing.assert_allclose(apply("log", x, "f4", target), np.log(x.astype("f8")), rtol=4 * ULP)


def test_sine_keeps_the_fraction_of_a_large_angle(target, rng):
    turns = rng.uniform(0, 1, 4000) * 10.0 ** rng.integers(0, 7, 4000)
    expected = np.sin(2 * np.pi * (turns % 1))
    np.testing.assert_allclose(apply("sine", turns, "f4", target), expected, atol=3 * ULP, rtol=0)


def test_nearest_rounds_ties_to_even(target):
    x = np.arange(-600, 600, dtype=np.float32) / 4
    np.testing.assert_array_equal(apply("nearest", x, "i4", target), np.rint(x))


def test_every_half_widens_exactly(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply("widen", halves, "f4", target), halves.astype("f4"))


def test_to_half_rounds_like_numpy_and_saturates(target):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype("f4")
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, np.float32(way)) for way in (0, 1e9)]
    x = np.concatenate([exact, ties, -ties, *near, np.array([1e9, -np.inf, np.nan], "f4")])
    expected = x.clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(apply("to_half", x, "f2", target), expected)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: constant(1, f32) + constant(1, i32),
        lambda: constant(1, f32, 4) + constant(1, f32, 8),
        lambda: constant(1, i32) * 0.5,
        lambda: bool(constant(1, i32) > 0),
    ],
)
def test_mistakes_are_caught_while_tracing(mistake):
    with Module(TARGETS["generic"]).function("f", [], exported=True), pytest.raises(TypeError):
        mistake()
