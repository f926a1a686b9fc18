"""Every weight format against the gguf package, and its kernels on every target."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.layout.panels import packed_size
from stretto.base.tuning import Tuning
from stretto.bench.tuner import candidates
from stretto.formats.blocks import FloatFormat
from stretto.formats.weights import FORMATS
from stretto.graph.ops import Embed, Input, Linear
from stretto.graph.program import Graph
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import TARGETS, choose_target
from tests.support.programs import limits_for, run, span
from tests.support.tiers import MATMUL_TARGETS, slow_except
from tests.support.tiny import random_tensor

ROUNDING = 2.0**-24  # the largest relative error of one operation in f32
every_format = pytest.mark.parametrize("name", FORMATS)


@every_format
def test_the_declaration_equals_gguf(name, tmp_path, rng):
    sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (FORMATS[name].length, FORMATS[name].size) == sizes
    tensor, expected = random_tensor(tmp_path, rng, name, 64, 512)
    np.testing.assert_array_equal(tensor.values(), expected)


def test_nvfp4_reads_every_subscale_byte_as_gguf(rng):
    blocks = rng.integers(0, 256, (64, 36), dtype=np.uint8)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    np.testing.assert_array_equal(FORMATS["NVFP4"].dequantise(blocks), expected.ravel())


def as_bytes(x):
    """Activations as an integer matmul sees them: 255 levels for each 32 values."""
    blocks = x.reshape(-1, 32)
    largest = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (codes * largest.astype("f8") / 127).reshape(x.shape)


def minima_of(tensor):
    """What each weight would be with a code of 0."""

    def without_codes(source):
        block = tensor.format.unpack(source)
        return replace(block, quads=[quad & 0 for quad in block.quads])

    return replace(tensor, format=replace(tensor.format, unpack=without_codes)).values()


def rounding_bound(x, tensor, weights):
    """How far rounding can move each result of `x @ weights.T`, summed in column order in f32.

    Each addition errs by at most one rounding of the sum so far, and each term by a few roundings
    of its own magnitude. Within a group, the sum so far is at most what it was before the group
    plus the magnitudes of the group's terms.
    """
    magnitudes = np.abs(weights)
    if isinstance(tensor.format, FloatFormat):
        group = additions = 16
        term_roundings = 1
    else:
        group = tensor.format.group
        additions = 1  # A group's dot product is exact.
        # Two in each of the weights' scale, the activations' scale, the products of those with the
        # dot product, and the expected weight.
        term_roundings = 8
        if tensor.format.has_minimum:  # It is a term of its own, which may cancel the codes' term.
            minima = minima_of(tensor)
            magnitudes = np.abs(weights - minima) + np.abs(minima)
            additions = 2
    total = bound = 0
    for first in range(0, x.shape[1], group):
        own = np.s_[:, first : first + group]
        terms = np.abs(x[own]) @ magnitudes[own].T
        bound += additions * (np.abs(total) + terms) + term_roundings * terms
        total += x[own] @ weights[own].T
    return ROUNDING * bound


@every_format
def test_rows_and_matmul(name, target, tmp_path, rng, guard_pages):
    length = FORMATS[name].length
    check_matmul(name, 77 if length == 1 else max(96, 2 * length), target, tmp_path, rng)


@pytest.mark.parametrize(("name", "columns"), [("F16", 3301), ("Q8_0", 3232), ("Q4_K", 4864)])
def test_a_deep_panel_is_read_in_chunks(name, columns, target, tmp_path, rng, guard_pages):
    check_matmul(name, columns, target, tmp_path, rng)


@pytest.mark.emulator
@pytest.mark.parametrize("target", MATMUL_TARGETS, indirect=True)
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_NL"])
def test_other_ways_to_multiply_bytes(name, target, tmp_path, rng, guard_pages):
    """Few rows use the vector instructions, so a matrix unit must give their very bits."""
    check_matmul(name, 2816 if name == "Q5_K" else 512, target, tmp_path, rng)


@pytest.mark.parametrize("name", slow_except(["Q4_K", "Q8_0", "F16"], "Q4_K"))
def test_no_tuning_changes_a_bit(name, tmp_path, rng, guard_pages):
    tensor, _ = random_tensor(tmp_path, rng, name, 32 * 21 + 5, 512)
    given = Input(512)
    graph = Graph({"y": Linear(given, tensor)}, {"x": given})
    limits = limits_for(graph, 110)
    x = rng.standard_normal((110, 512)).astype(np.float32)
    steps = [([span(limits, np.zeros(n, int))], {"x": x[:n]}) for n in (110, 1, 7, 15, 16)]
    default = choose_target("native", Tuning())
    expected = run(CpuProgram(graph, limits, default, ThreadPool(1)), steps[:1])[0]["y"]

    tile_rows = [value for choice, value, _ in candidates(default) if choice == "tile_rows"]
    tunings = [
        Tuning(streams=8, prefetch_level=4, tile_rows=tile_rows[0], streamed_rows=7, threads=1),
        Tuning(streams=2, prefetch_distance=9216, tile_rows=tile_rows[-1], threads=5),
    ]
    for tuning in tunings:
        target = choose_target("native", tuning)
        for result in run(CpuProgram(graph, limits, target, ThreadPool(tuning.threads)), steps):
            np.testing.assert_array_equal(result["y"], expected[: len(result["y"])])


def check_matmul(name, columns, target, tmp_path, rng):
    rows, is_float = 67, isinstance(FORMATS[name], FloatFormat)
    tensor, weights = random_tensor(tmp_path, rng, name, rows, columns)
    given = Input(columns)
    graph = Graph({"rows": Embed(tensor), "y": Linear(given, tensor)}, {"x": given})
    limits = limits_for(graph, 205)
    x = rng.standard_normal((205, columns)).astype(np.float32)
    x[0], x[1], x[2] = 1, -1, 0  # the extremes of every integer sum
    counts = [205, *range(1, 14), 15, 16, 29, 43]
    steps = [([span(limits, np.arange(n) % rows)], {"x": x[:n]}) for n in counts]
    whole, *parts = run(CpuProgram(graph, limits, target, ThreadPool(2)), steps)

    np.testing.assert_array_equal(whole["rows"][:rows], weights)
    seen = x.astype("f8") if is_float else as_bytes(x)
    error = np.abs(whole["y"] - seen @ weights.T.astype("f8"))
    assert (error <= rounding_bound(seen, tensor, weights)).all()
    for count, part in zip(counts[1:], parts, strict=True):
        np.testing.assert_array_equal(part["y"], whole["y"][:count])


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name[:3] not in ("IQ1", "IQ2", "IQ3")]
)
def test_panels_are_about_as_large_as_the_file(name, tmp_path, rng):
    tensor, _ = random_tensor(tmp_path, rng, name, 32, 256)
    # TQ1_0's codes get two bits each, and NVFP4's blocks an f32 for the matrix's scale.
    growth = {"TQ1_0": 66 / 54, "NVFP4": 40 / 36}.get(name, 1.06)
    assert tensor.size <= packed_size(tensor, TARGETS["generic"]) <= round(growth * tensor.size)
