"""Each op in WGSL against its NumPy definition."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stretto.backends.reference import ReferenceProgram
from stretto.backends.webgpu import heaps
from stretto.backends.webgpu.kernels.functions import FUNCTIONS as IN_WGSL
from stretto.formats.model_file import Stack, open_model
from stretto.formats.weights import FORMATS
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.experts import ExpertPruning, Experts, Projection, Route, Routing
from stretto.graph.functions import FUNCTIONS
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams, Slot
from stretto.graph.step import AttentionMask, Limits, Span
from stretto.models import build_graph
from stretto.store.resolve import resolve
from tests.support import gpus, tiny
from tests.support.families import OURS, check, on_back_end
from tests.support.programs import limits_for, run, span
from tests.support.quantised_attention import PAIRS, attention, check_against_the_reference
from tests.support.sampling import rows_with_every_filter
from tests.support.sparse_attention import (
    attentions,
    check_against_the_definition,
    choices,
    row_ops,
)

pytestmark = pytest.mark.gpu

ULP = 2.0**-23


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def compare(graph, limits, steps, rng, on=None, ulps=64, **more):
    """Within so many roundings of each output's largest value."""

    def inputs(step):
        counts = [
            sum(len(s.logits_indices if only else s.tokens) for s in step) for only in (False, True)
        ]
        return {
            name: normal(rng, counts[op.only_logits_rows], op.width)
            for name, op in graph.inputs.items()
        }

    steps = [(step, inputs(step)) for step in steps]
    actual = run(gpus.program(graph, limits, on, **more), steps)
    for ours, expected in zip(actual, run(ReferenceProgram(graph, limits), steps), strict=True):
        for name, rows in expected.items():
            most = ulps * ULP * abs(rows).max(initial=0)
            np.testing.assert_allclose(ours[name], rows, rtol=0, atol=most, err_msg=name)


def by_rows(graph, rng, counts=(1, 6, 70), **more):
    limits = limits_for(graph, max(counts))
    compare(graph, limits, [[span(limits, range(n))] for n in counts], rng, **more)


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_format(name, tmp_path, rng):
    columns = 50 if FORMATS[name].length == 1 else 512
    weight, x = tiny.random_tensor(tmp_path, rng, name, 77, columns)[0], Input(columns)
    graph = Graph({"y": ops.Linear(x, weight), "rows": ops.Embed(weight)}, {"x": x})
    by_rows(graph, rng, (1, 20))


def test_panels_with_offset_bytes(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("stretto.backends.layout.panels.wants_signed_bytes", lambda target: False)
    weight, x = tiny.random_tensor(tmp_path, rng, "Q8_0", 32, 64)[0], Input(64)
    by_rows(Graph({"y": ops.Linear(x, weight)}, {"x": x}), rng, (1,))


DEVICES = {
    "whole": lambda: gpus.in_f32(),
    "split": lambda: gpus.in_f32(binding_limit=40_000),
    "plain": lambda: gpus.device(features=frozenset()),
    "halves": lambda: gpus.device(),
}


@pytest.mark.parametrize("kind", DEVICES)
def test_fused_products(kind, tmp_path, rng):
    x = Input(1056)
    h = ops.Norm(x, normal(rng, 1056), 0.1)
    a, b, c, d = (
        tiny.random_tensor(tmp_path, rng, n, 100, 1056)[0] for n in ("Q4_0", "Q8_0", "Q5_1", "Q4_0")
    )
    gated = ops.Elementwise("geglu", ops.Linear(h, a) + normal(rng, 100), ops.Linear(h, b)) * 0.5
    outputs = {
        "gated": gated,
        "c": ops.Linear(h, c) + normal(rng, 100),
        "d": ops.Linear(h, d),
        "rows": ops.Embed(a),
    }
    by_rows(
        Graph(outputs, {"x": x}), rng, on=DEVICES[kind](), ulps=2**13 if kind == "halves" else 64
    )


def test_the_unrolled_form_that_hardware_gets(tmp_path, rng):
    weight, x = tiny.random_tensor(tmp_path, rng, "Q4_K", 40, 512)[0], Input(512)
    by_rows(Graph({"y": ops.Linear(x, weight)}, {"x": x}), rng, (1,), on=gpus.in_f32(kind="other"))


def test_row_by_row_ops(tmp_path, rng):
    assert IN_WGSL.keys() == FUNCTIONS.keys()
    x, y, one = Input(90), Input(90), Input(1)
    takes_two = ("add", "multiply", "minimum", "maximum", "swiglu", "geglu", "clamped_swiglu")
    takes_two += ("geglu_erf",)
    outputs = {
        n: ops.Elementwise(n, x * 4.0, y * 5.0 if n in takes_two else None)
        for n in FUNCTIONS
        if n in takes_two or _takes_one(n)
    }
    outputs["divide"] = ops.Elementwise("divide", x, y * y + 0.5)
    outputs["clip"] = ops.Elementwise("clip", x, 0.5)
    stack = Stack(tiny.random_tensor(tmp_path, rng, "F16", 3 * 21, 30)[0], 3, 0, 21)
    outputs |= {
        "scalar": x * one,
        "norm": ops.Norm(x, normal(rng, 90), 0.1, is_centred=True) + y,
        "heads": ops.Norm(x, normal(rng, 30), 0.1),
        "biased": ops.Norm(x, normal(rng, 90), 0.1, True, normal(rng, 90)),
        "centred heads": ops.Norm(x, normal(rng, 30), 0.1, is_centred=True),
        "spliced": ops.Concat(ops.Slice(x, 3, 20, 3), y, 3),
        "matrices": ops.HeadLinear(x, stack),
        "wanted": ops.Overlay(x, ops.GatherRows(y) * 2.0),
    }
    graph = Graph(outputs, {"x": x, "y": y, "one": one})
    limits = limits_for(graph, 40)
    compare(
        graph,
        limits,
        [
            [span(limits, [0] * n, wanted={n - 1: SamplingParams(), 0: SamplingParams()})]
            for n in (3, 40)
        ],
        rng,
    )


def _takes_one(name):
    try:
        FUNCTIONS[name](np.ones(1))
    except TypeError:
        return False
    return True


def test_angles_keep_their_digits_at_far_positions(rng):
    graph = Graph({"angles": Rotations(10000.0 ** -np.linspace(0, 1, 19), 1.1, 0.1, 100)})
    steps = [[Span([0, 0], start, {}, {})] for start in (0, 4_000_000)]
    compare(graph, Limits(2, 1, 2**22, {}), steps, rng, ulps=256)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes", "rotated", "interleaved", "window"),
    [
        (4, 2, (80, 80), 38, False, 45),
        (7, 1, (50, 37), 34, True, None),
        (2, 1, (2, 1), 2, False, 3),
    ],
)
def test_attention(heads, kv_heads, sizes, rotated, interleaved, window, rng):
    given = {
        "q": Input(heads * sizes[0]),
        "k": Input(kv_heads * sizes[0]),
        "v": Input(kv_heads * sizes[1]),
    }
    angles = Rotations(100.0 ** -np.linspace(0, 1, rotated // 2))
    q, k = (
        Rope(ops.Norm(given[n], normal(rng, sizes[0]), 0.01), angles, sizes[0], interleaved)
        for n in "qk"
    )
    y = Attention(
        q,
        KeyValues(k, given["v"], kv_heads, window),
        sizes[0] ** -0.5,
        normal(rng, heads),
        softcap=1.5 if window == 45 else 0.0,
    )
    graph = Graph({"y": y}, given)
    limits = limits_for(graph, 330, context=1200, sequences=2, tree_rows=40)
    steps = [
        [span(limits, [0] * 297), span(limits, [0] * 31, sequence=1)],
        [span(limits, [0], 31, sequence=1), span(limits, [0] * 213, 297)],
        [
            span(limits, [0] * 6, 510, parents=[-1, 0, 0, -1, 2, 4]),
            span(limits, [0], 32, sequence=1),
        ],
        [span(limits, [0] * 40, 510, parents=[-1, -1, *range(38)])],
        [span(limits, [0], 1100)],
    ]
    # A key that lies within an f32 rounding of a tie may be stored one f16 step apart.
    compare(graph, limits, steps, rng, ulps=2**13)


@pytest.mark.parametrize("mask", AttentionMask)
def test_what_logits_rows_see_of_a_latent_cache(mask, rng):
    q, k, block = Input(3 * 44, is_gathered=True), Input(44), Input(44, is_gathered=True)
    y = Attention(q, KeyValues(ops.Overlay(k, block), 37, 1, 21), 0.2, None, mask)
    graph = Graph({"y": y}, {"q": q, "k": k, "block": block})
    limits, parts = (
        limits_for(graph, 250, context=300),
        ((0, 240, []), (240, 40, range(10, 40)), (280, 3, [2, 0])),
    )
    compare(
        graph,
        limits,
        [
            [span(limits, [0] * n, at, wanted=dict.fromkeys(w, SamplingParams()))]
            for at, n, w in parts
        ],
        rng,
    )


@pytest.mark.parametrize(
    ("names", "sizes", "more"),
    [
        *((names, (64, 64), {}) for names in PAIRS[1:]),
        (("q8_0", "q4_0"), (80, 40), {"lossy_window": 100}),
        (("turbo4", "turbo4"), (192, 128), {"is_latent": True}),
        (("q8_0", "q8_0"), (32, 32), {"window": 256, "is_chunked": True}),
    ],
    ids=str,
)
def test_packed_caches(names, sizes, more, rng):
    graph = attention(names, 2, 1, sizes, **more)
    check_against_the_reference(graph, gpus.program, rng, pinned=45)


@pytest.mark.parametrize(
    ("routing", "kind"),
    [
        (Routing(70, 3), "whole"),
        (
            Routing(
                36,
                5,
                scoring="sigmoid",
                groups=4,
                groups_used=2,
                scale=2,
                pruning=ExpertPruning(4, 0.7),
            ),
            "split",
        ),
        (Routing(3, 2, normalises=False, pruning=ExpertPruning(share=0.5)), "whole"),
    ],
)
def test_experts(routing, kind, tmp_path, rng):
    count, x, logits = routing.experts, Input(64), Input(routing.experts)
    route = Route(logits, routing, 0.01 * normal(rng, count), normal(rng, count))

    def projection(name, rows, columns):
        tensor = tiny.random_tensor(tmp_path, rng, name, count * rows, columns)[0]
        return Projection(Stack(tensor, count, 0, rows), normal(rng, count, rows))

    ups = projection("Q4_0", 40, 64), projection("Q8_0", 40, 64)
    y = Experts(x, route, "swiglu", ups, projection("F16", 70, 40))
    graph = Graph({"y": y, "route": route}, {"x": x, "logits": logits})
    by_rows(graph, rng, (1, 5, 150), on=DEVICES[kind]())


def test_sampling(rng):
    width, allowed = 3001, rng.bytes(200)
    adjustments = {5: (1.0, 3.0), 6: (2.0, 0.0), 7: (1.0, -math.inf), 3000: (0.5, 1.0)}
    kinds = [
        SamplingParams(alternatives=20),
        SamplingParams(allowed=bytes(8)),
        SamplingParams(temperature=1, allowed=bytes(8)),
        SamplingParams(temperature=1.5),
        SamplingParams(top_k=40, top_p=0.9, min_p=0.05, temperature=0.8, alternatives=0),
        SamplingParams(top_k=700, temperature=5, allowed=allowed),
        SamplingParams(top_k=300, top_p=0.99, temperature=5, allowed=b"\7"),
        SamplingParams(top_p=0.5, temperature=3),
        SamplingParams(adjustments, min_p=0.2, temperature=2, alternatives=3),
    ]
    draws = [
        replace(kind, key=int(rng.integers(2**63)) * 2 + 1) for kind in kinds for _ in range(12)
    ]
    logits = np.round(normal(rng, len(draws), width) * 32) / 16  # with ties
    logits[0, 9] = np.nan
    x = Input(width, is_gathered=True)
    graph, limits = Graph({"sample": ops.Sample(x)}, {"x": x}), Limits(128, 128, 128, {})
    steps = [([Span([0] * len(draws), 0, {}, dict(enumerate(draws)))], {"x": logits})]
    ours, expected = (
        run(make(graph, limits), steps)[0]["sample"] for make in (gpus.program, ReferenceProgram)
    )
    assert ours[:, Slot.TOKEN].tolist() == expected[:, Slot.TOKEN].tolist()
    np.testing.assert_allclose(ours[1:], expected[1:], atol=1e-5)


@pytest.mark.parametrize("width", [5, 1500])
def test_every_filter_in_any_order(width, rng):
    logits, params = rows_with_every_filter(rng, 128, width)
    x = Input(width, is_gathered=True)
    graph, limits = Graph({"sample": ops.Sample(x)}, {"x": x}), Limits(128, 128, 128, {})
    steps = [([Span([0] * len(params), 0, {}, dict(enumerate(params)))], {"x": logits})]
    ours, expected = (
        run(make(graph, limits), steps)[0]["sample"] for make in (gpus.program, ReferenceProgram)
    )
    assert ours[:, Slot.TOKEN].tolist() == expected[:, Slot.TOKEN].tolist()


VARIANTS = ("laguna-capped:BF16", "qwen4exp-silu:BF16", "deepseek4-rates:BF16")  # with no other op
VARIANTS += ("granite4:BF16", "granite4-nope:BF16", "granite-hybrid-moe:BF16")
VARIANTS += ("lfm2moe:BF16", "gemma3n-streams:BF16")


@pytest.mark.parametrize("name", [name for name in OURS if name not in VARIANTS])
def test_every_family(name):
    check(name, on_back_end(name, gpus.program))


@pytest.mark.parametrize("name", ["qwen35", "nemotron-h-moe", "gpt2", "lfm2"])
def test_a_tree_and_its_kept_path(name):
    graph = build_graph(open_model(resolve(tiny.FIXTURES / f"{name}:BF16")), 128)
    limits, results = limits_for(graph, 64, tree_rows=6), []
    for make in (gpus.program, ReferenceProgram):
        with closing(make(graph, limits)) as program:
            program.run([span(limits, range(3, 33))])
            tree = program.run([span(limits, range(40, 46), 30, parents=[-1, 0, 0, 2, 1, 3])])[
                "logits"
            ].copy()
            program.commit({0: 5})
            results.append(np.vstack([tree, program.run([span(limits, [9], 34)])["logits"]]))
    np.testing.assert_allclose(*results, atol=2**-9 * abs(results[1]).max())


def test_vulkan_tells_its_free_memory():
    if (adapter := gpus.adapter()).api != "vulkan":
        pytest.skip("needs Vulkan")
    assert (
        heaps.free_memory()[adapter.handle.info["vendor_id"], adapter.handle.info["device_id"]][0]
        > 1 << 26
    )


def test_sparse_attention_and_streams(rng):
    for op in (*choices(), *attentions(rng), *row_ops(rng)):
        check_against_the_definition(op, gpus.program, rng)
