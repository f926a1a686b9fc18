"""The CPU's kernels against each op's NumPy definition, at awkward sizes."""

from dataclasses import replace

import numpy as np
import pytest

from stretto.backends.cpu.lowering import Lowering
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.cpu.tables import StepTables
from stretto.formats.model_file import open_model
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.cache_kinds import FULL
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import AttentionMask
from stretto.jit.pool import ThreadPool
from stretto.models import build_graph
from stretto.models.rope import plain_frequencies
from tests.support.numerics import HALF_ULP, NATIVE, ULP, normal
from tests.support.programs import limits_for, run, run_both, span
from tests.support.tiny import random_tensor

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("width", [1, 33, 94])
def test_row_by_row_ops(width, target, rng):
    x, y = Input(width), Input(width)
    outputs = {
        "norm": ops.Norm(x, normal(rng, width), 0.1),
        "layer norm": ops.Norm(x, normal(rng, width), 0.1, True, normal(rng, width)),
        "centred heads": ops.Norm(ops.Concat(x, y), normal(rng, width), 0.1, is_centred=True),
        "gated": ops.Elementwise("silu", x) * y + normal(rng, width),
        "gelu": ops.Elementwise("gelu", x * 3.0),
        "tanh": ops.Elementwise("tanh", x + y),
        "picked": ops.GatherRows(x),
        "angles": Rotations(plain_frequencies(1e4, 2 * width), 1.2, growth=0.1, period=9),
    }
    graph = Graph(outputs, {"x": x, "y": y})
    limits = limits_for(graph, 7, context=100_000)
    step = [
        span(limits, [0] * 3, wanted={2: SamplingParams(), 0: SamplingParams()}),
        span(limits, [0] * 4, 99_000),
    ]
    inputs = {"x": normal(rng, 7, width), "y": normal(rng, 7, width)}
    inputs["x"][5] *= 100
    ((actual, expected),) = run_both(graph, limits, target, [(step, inputs)])
    for name in outputs:  # Each is a handful of roundings of values near 1 or larger.
        np.testing.assert_allclose(actual[name], expected[name], 16 * ULP, 16 * ULP, err_msg=name)


def test_one_value_serves_consumers_of_different_forms(tmp_path, rng):
    names, x = ("Q4_0", "Q6_K", "Q4_K", "F16"), Input(256)
    tensors = {name: random_tensor(tmp_path, rng, name, 40, 256)[0] for name in names}
    normed = ops.Norm(x, normal(rng, 256), 1e-5)
    products = {name: ops.Linear(normed, tensor) for name, tensor in tensors.items()}
    data = normal(rng, 5, 256)

    def results(outputs):
        graph = Graph(outputs, {"x": x})
        limits = limits_for(graph, 5)
        return run(
            CpuProgram(graph, limits, NATIVE, ThreadPool(2)),
            [([span(limits, [0] * 5)], {"x": data})],
        )[0]

    together = results(products)
    for name in names:
        np.testing.assert_array_equal(together[name], results({name: products[name]})[name])
    fused = results({"y": products["Q4_0"] * products["F16"]})["y"]
    np.testing.assert_array_equal(fused, together["Q4_0"] * together["F16"])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size", "rotated", "interleaved", "normed", "window"),
    [
        (3, 3, 64, 64, 64, True, False, None),
        (7, 1, 50, 38, 34, True, True, None),
        (4, 2, 80, 80, 38, False, True, 45),
        (2, 1, 2, 1, 2, False, False, 300),
        (18, 2, 16, 48, 16, False, False, None),
    ],
)
def test_attention(
    heads, kv_heads, key_size, value_size, rotated, interleaved, normed, window, target, rng
):
    given = {
        "q": Input(heads * key_size),
        "k": Input(kv_heads * key_size),
        "v": Input(kv_heads * value_size),
    }
    angles = Rotations(plain_frequencies(100.0, rotated))
    q, k = (ops.Norm(given[n], normal(rng, key_size), 0.01) if normed else given[n] for n in "qk")
    q, k = (Rope(x, angles, key_size, interleaved) for x in (q, k))
    cache = KeyValues(k, given["v"], kv_heads, window)
    softcap = 1.5 if window else 0.0
    graph = Graph({"y": Attention(q, cache, key_size**-0.5, softcap=softcap)}, given)
    limits = limits_for(graph, 330, context=600, sequences=2, tree_rows=6)
    steps = [
        [span(limits, [0] * 297), span(limits, [0] * 31, sequence=1)],
        [span(limits, [0] * 1, 31, sequence=1), span(limits, [0] * 213, 297)],
        [
            span(limits, [0] * 6, 510, parents=[-1, 0, 0, -1, 2, 4]),
            span(limits, [0], 32, sequence=1),
        ],
    ]
    sizes = [sum(len(each.tokens) for each in step) for step in steps]
    inputs = [{name: normal(rng, n, op.width) for name, op in given.items()} for n in sizes]
    for actual, expected in run_both(graph, limits, target, list(zip(steps, inputs, strict=True))):
        # A key that lies within an f32 rounding of a tie may be stored one f16 step apart.
        np.testing.assert_allclose(actual["y"], expected["y"], rtol=0, atol=2 * HALF_ULP)
        assert np.abs(actual["y"] - expected["y"]).mean() < 32 * ULP


@pytest.mark.parametrize("mask", AttentionMask)
@pytest.mark.parametrize("window", [None, 21])
def test_what_logits_rows_see_of_a_latent_cache(mask, window, guard_pages, rng):
    q, k, block = Input(3 * 44, is_gathered=True), Input(44), Input(44, is_gathered=True)
    cache = KeyValues(ops.Overlay(k, block), 37, 1, window)
    y = Attention(q, cache, 0.2, normal(rng, 3), mask)
    graph = Graph({"y": y}, {"q": q, "k": k, "block": block})
    limits, steps = limits_for(graph, 250, context=300), []
    for start, rows, wanted in ((0, 240, []), (240, 40, range(10, 40)), (280, 3, [2, 0])):
        each = span(limits, [0] * rows, start, wanted=dict.fromkeys(wanted, SamplingParams()))
        sizes = {"q": (len(wanted), 132), "k": (rows, 44), "block": (len(wanted), 44)}
        steps.append(([each], {name: normal(rng, *size) for name, size in sizes.items()}))
    for actual, expected in run_both(graph, limits, NATIVE, steps):
        np.testing.assert_allclose(actual["y"], expected["y"], rtol=0, atol=64 * ULP)


def test_a_llama_layer_is_fused_into_eleven_jobs(model_path):
    graph = build_graph(open_model(model_path), 64)
    limits = limits_for(graph, 8)
    jobs = Lowering(graph, limits, StepTables(limits, 0), NATIVE).jobs
    # Besides: embedding, angles, two gathers of rows, the last norm (2), logits and sampling (2).
    assert len(jobs) == 2 * 11 + 9


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [269]},
        {"tokens": [-1]},
        {"tokens": [0] * 9},
        {"tokens": []},
        {"start": 64},
        {"start": -1},
        {"pages": {FULL: []}},
        {"pages": {FULL: [2]}},
        {"pages": {FULL: [-1]}},
        {"logits_indices": {1: SamplingParams()}},
        {"logits_indices": {0: SamplingParams({269: (1, 0)})}},
        {"parents": [0]},
        {"tokens": [0, 0], "parents": [-1, -1]},
    ],
)
def test_a_step_out_of_bounds_never_reaches_a_kernel(change, model_path):
    graph = build_graph(open_model(model_path), 64)
    limits = limits_for(graph, 8, context=64)
    with pytest.raises(ValueError, match=r"step|span|token|page|row|logits index"):
        run(
            CpuProgram(graph, limits, NATIVE, ThreadPool(1)),
            [([replace(span(limits, [5]), **change)],)],
        )


def test_a_malformed_op_is_named():
    with pytest.raises(ValueError, match="malformed Elementwise"):
        Input(4) + Input(5)
