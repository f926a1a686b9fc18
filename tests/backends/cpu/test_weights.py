"""Every weight format against the gguf package, and its kernels on every target."""

import gguf
import numpy as np
import pytest

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.layout.panels import packed_size
from stretto.formats.blocks import FloatFormat
from stretto.formats.weights import FORMATS
from stretto.graph.ops import Embed, Input, Linear
from stretto.graph.program import Graph
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import TARGETS
from tests.support.programs import limits_for, run, span
from tests.support.tiny import random_tensor

ULP = 2.0**-23
every_format = pytest.mark.parametrize("name", FORMATS)


@every_format
def test_the_declaration_equals_gguf(name, tmp_path, rng):
    sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (FORMATS[name].length, FORMATS[name].size) == sizes
    tensor, expected = random_tensor(tmp_path, rng, name, 64, 512)
    np.testing.assert_array_equal(tensor.values(), expected)


def as_bytes(x):
    """Activations as an integer product sees them: 255 levels for each 32 values."""
    blocks = x.reshape(-1, 32)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (codes * largest.astype("f8") / 127).reshape(x.shape)


@every_format
def test_rows_and_products(name, target, tmp_path, rng, guard_pages):
    length = FORMATS[name].length
    check_products(name, 77 if length == 1 else max(96, 2 * length), target, tmp_path, rng)


@pytest.mark.parametrize(("name", "columns"), [("F16", 3301), ("Q8_0", 3232), ("Q4_K", 4864)])
def test_a_deep_panel_is_read_in_stretches(name, columns, target, tmp_path, rng, guard_pages):
    check_products(name, columns, target, tmp_path, rng)


def check_products(name, columns, target, tmp_path, rng):
    rows, is_float = 67, isinstance(FORMATS[name], FloatFormat)
    tensor, weights = random_tensor(tmp_path, rng, name, rows, columns)
    given = Input(columns)
    graph = Graph({"rows": Embed(tensor), "y": Linear(given, tensor)}, {"x": given})
    limits = limits_for(graph, 205)
    x = rng.standard_normal((205, columns)).astype(np.float32)
    x[0], x[1], x[2] = 1, -1, 0  # the extremes of every integer sum
    counts = [205, *range(1, 14), 29, 43]
    steps = [([span(limits, np.arange(n) % rows)], {"x": x[:n]}) for n in counts]
    whole, *parts = run(CpuProgram(graph, limits, target, ThreadPool(2)), steps)

    np.testing.assert_array_equal(whole["rows"][:rows], weights)
    seen = x.astype("f8") if is_float else as_bytes(x)
    # An f32 sum of n terms is off by at most n ulps of their sizes, and a block is a few terms.
    sizes = np.abs(seen) @ np.abs(weights).max(axis=1, keepdims=True).repeat(columns, axis=1).T
    terms = columns if is_float else columns // 8
    assert (np.abs(whole["y"] - seen @ weights.T.astype("f8")) <= terms * ULP * sizes).all()
    for count, part in zip(counts[1:], parts, strict=True):
        np.testing.assert_array_equal(part["y"], whole["y"][:count])


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name[:3] not in ("IQ1", "IQ2", "IQ3")]
)
def test_panels_are_about_as_large_as_the_file(name, tmp_path, rng):
    tensor, _ = random_tensor(tmp_path, rng, name, 32, 256)
    assert tensor.size <= packed_size(tensor, TARGETS["generic"]) <= 1.06 * tensor.size
