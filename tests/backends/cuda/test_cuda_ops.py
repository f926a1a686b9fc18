"""Each op's PTX, run in the interpreter, against its NumPy definition."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stretto.backends.reference import ReferenceProgram
from stretto.backends.residency import Residency
from stretto.formats.model_file import Stack
from stretto.formats.weights import FORMATS
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.experts import ExpertPruning, Experts, Projection, Route, Routing
from stretto.graph.ops import Input
from stretto.graph.pictures import IsText
from stretto.graph.program import Graph
from stretto.graph.recurrent import Convolution, Recurrence
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import AttentionMask, Limits, Placeholder, Span
from stretto.jit.targets import TARGETS
from tests.support import tiny
from tests.support.cuda.driver import Card
from tests.support.cuda.installing import installed
from tests.support.cuda.programs import program
from tests.support.numerics import HALF_ULP, ULP, normal
from tests.support.programs import limits_for, run, span
from tests.support.quantised_attention import PAIRS, attention, check_against_the_reference
from tests.support.sparse_attention import check_against_the_definition, row_ops
from tests.support.tiers import exhaustive_except

TURING = Card(capability=(7, 5))
F32 = 64 * ULP
F16 = HALF_ULP  # Attention rounds its weights to f16.


@pytest.fixture(autouse=True)
def fake(request):
    with installed(getattr(request, "param", Card())) as driver:
        yield driver


def exact_as_int8(rng, rows, width):
    """Values that lose nothing when each block of 32 is quantised."""
    codes = rng.integers(-127, 128, (rows, width))
    codes[:, ::32] = rng.choice([-127, 127], codes[:, ::32].shape)
    scales = np.repeat(rng.uniform(0.005, 0.02, (rows, -(-width // 32))), 32, axis=1)
    return (codes * scales[:, :width]).astype(np.float32)


def compare(graph, limits, steps, rng, tolerance=F32, values=normal, **more):
    """The tolerance is a share of each output's largest value."""

    def inputs(step):
        rows = sum(len(each.tokens) for each in step)
        logits_rows = sum(len(each.logits_indices) for each in step)
        return {
            name: values(rng, logits_rows if op.only_logits_rows else rows, op.width)
            for name, op in graph.inputs.items()
        }

    steps = [(step, inputs(step)) for step in steps]
    actual = run(program(graph, limits, **more), steps)
    for ours, expected in zip(actual, run(ReferenceProgram(graph, limits), steps), strict=True):
        for name, rows in expected.items():
            most = tolerance * abs(rows).max(initial=0)
            np.testing.assert_allclose(ours[name], rows, rtol=0, atol=most, err_msg=name)


def by_rows(graph, rng, counts, tolerance=F32, values=exact_as_int8, **more):
    limits = limits_for(graph, max(counts))
    steps = [[span(limits, range(count))] for count in counts]
    compare(graph, limits, steps, rng, tolerance, values, **more)


def check_format(name, folder, rng, **more):
    """Its columns end within a chunk and a stage, and its rows within a panel."""
    length = FORMATS[name].length
    columns = {1: 150, 256: 768}.get(length, 11 * length)
    weight, x = tiny.random_tensor(folder, rng, name, 141, columns)[0], Input(columns)
    graph = Graph({"y": ops.Linear(x, weight), "rows": ops.Embed(weight)}, {"x": x})
    by_rows(graph, rng, (3, 70), **more)


@pytest.mark.parametrize("name", exhaustive_except(FORMATS, "Q3_K", "IQ4_XS", "BF16"))
def test_every_weight_format(name, tmp_path, rng):
    check_format(name, tmp_path, rng)


@pytest.mark.parametrize("fake", [TURING], indirect=True)
def test_turing_and_panels_with_offset_bytes(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("stretto.backends.layout.panels.wants_signed_bytes", lambda target: False)
    unsigned = replace(TARGETS["generic"], name="generic with unsigned bytes")
    check_format("Q8_0", tmp_path, rng, target=unsigned)


def test_a_norm_rides_on_merged_matmuls_of_several_formats(tmp_path, rng, fake):
    weight = rng.uniform(0.5, 2, 288).astype(np.float32)
    x = Input(288)
    normed = ops.Norm(x, weight, 0.1)
    a, b = (tiny.random_tensor(tmp_path, rng, name, 45, 288)[0] for name in ("Q4_0", "Q8_0"))
    outputs = {"a": ops.Linear(normed, a) + normal(rng, 45), "b": ops.Linear(normed, b)}
    graph = Graph(outputs, {"x": x})
    by_rows(graph, rng, (1, 40), values=lambda *arguments: exact_as_int8(*arguments) / weight)
    assert [launch.name for launch in fake.launches] == [
        *("Pointwise", "StreamMatmul"),
        *("Pointwise", "TileMatmul"),
    ]


def test_more_chunks_than_a_block_has_threads_for(tmp_path, rng):
    weight, x = tiny.random_tensor(tmp_path, rng, "Q4_0", 5, 8480)[0], Input(8480)
    by_rows(Graph({"y": ops.Linear(x, weight)}, {"x": x}), rng, (3,))


def test_a_value_that_is_not_a_number_is_not_lost_in_int8(tmp_path, rng):
    weight, x = tiny.random_tensor(tmp_path, rng, "Q4_0", 5, 8480)[0], Input(8480)
    graph = Graph({"y": ops.Linear(x, weight)}, {"x": x})
    limits = limits_for(graph, 3)
    rows = normal(rng, 3, 8480)
    rows[1, 77] = np.nan
    (outputs,) = run(program(graph, limits), [([span(limits, range(3))], {"x": rows})])
    assert np.isnan(outputs["y"]).all(axis=1).tolist() == [False, True, False]


def test_row_by_row_ops(tmp_path, rng):
    x, y, one = Input(90), Input(90), Input(1)
    stack = Stack(tiny.random_tensor(tmp_path, rng, "F16", 3 * 21, 30)[0], 3, 0, 21)
    outputs = {
        "scalar": ops.Elementwise("swiglu", x * one, y + normal(rng, 90)),
        "heads": ops.Norm(x, normal(rng, 30), 0.1) + y,
        "biased": ops.Norm(x, normal(rng, 90), 0.1, True, normal(rng, 90)),
        "spliced": ops.Concat(ops.Slice(x, 3, 20, 3), y, 3),
        "matrices": ops.HeadLinear(x, stack),
        "overlaid": ops.Overlay(x, ops.GatherRows(y) * 2.0),
    }
    graph = Graph(outputs, {"x": x, "y": y, "one": one})
    limits = limits_for(graph, 7)
    wanted = {6: SamplingParams(), 0: SamplingParams()}
    compare(graph, limits, [[span(limits, [0] * 7, wanted=wanted)]], rng)


def test_angles_keep_their_digits_at_far_positions(rng):
    graph = Graph({"angles": Rotations(10000.0 ** -np.linspace(0, 1, 19), 1.1, 0.1, 100)})
    steps = [[Span([0, 0], start, {}, {})] for start in (0, 4_000_000)]
    compare(graph, Limits(2, 1, 2**22, {}), steps, rng)


def attention_graph(rng, heads, kv_heads, sizes, rotated, window):
    key_size, value_size = sizes
    given = {
        "q": Input(heads * key_size),
        "k": Input(kv_heads * key_size),
        "v": Input(kv_heads * value_size),
    }
    angles = Rotations(100.0 ** -np.linspace(0, 1, rotated // 2))
    q, k = (
        Rope(ops.Norm(given[name], normal(rng, key_size), 0.01), angles, key_size, not window)
        for name in "qk"
    )
    cache = KeyValues(k, given["v"], kv_heads, window)
    softcap = 1.5 if window else 0.0
    y = Attention(q, cache, key_size**-0.5, normal(rng, heads), softcap=softcap)
    return Graph({"y": y}, given)


@pytest.mark.parametrize(
    ("fake", "shape"),
    [(Card(), (7, 1, (50, 37), 34, None)), (TURING, (4, 2, (80, 136), 38, 45))],
    indirect=["fake"],
)
def test_attention(shape, rng):
    graph = attention_graph(rng, *shape)
    limits = limits_for(graph, 130, context=1200, sequences=2, tree_rows=40)
    steps = [
        [span(limits, [0] * 97), span(limits, [0] * 31, sequence=1)],
        [span(limits, [0] * 6, 97, parents=[-1, 0, 0, -1, 2, 4]), span(limits, [0], 31, 1)],
        [span(limits, [0] * 40, 97, parents=[-1, -1, *range(38)])],
        [span(limits, [0], 1100)],  # where a class has two pages
    ]
    compare(graph, limits, steps, rng, F16)


@pytest.mark.parametrize("mask", exhaustive_except(list(AttentionMask), AttentionMask.BLOCK))
def test_what_logits_rows_see_of_a_latent_cache(mask, rng):
    q, k, block = Input(3 * 44, is_gathered=True), Input(44), Input(44, is_gathered=True)
    y = Attention(q, KeyValues(ops.Overlay(k, block), 37, 1, 21), 0.2, None, mask)
    graph = Graph({"y": y}, {"q": q, "k": k, "block": block})
    limits = limits_for(graph, 90, context=300)
    parts = ((0, 90, []), (90, 40, range(10, 40)), (130, 3, [2, 0]))
    steps = [
        [span(limits, [0] * count, start, wanted=dict.fromkeys(wanted, SamplingParams()))]
        for start, count, wanted in parts
    ]
    compare(graph, limits, steps, rng, F16)


def test_a_pictures_rows_see_each_other(rng):
    q, k = Input(16), Input(16)
    y = Attention(q * IsText() + q, KeyValues(k, 16, 1), 0.2, sees_whole_pictures=True)
    graph = Graph({"y": y}, {"q": q, "k": k})
    limits = limits_for(graph, 50)
    picture = Placeholder(20, 4, 5, b"", is_bidirectional=True)
    compare(graph, limits, [[replace(span(limits, [0] * 50), pictures=[picture])]], rng, F16)


QUANTISED_CACHES = {
    **{" ".join(names): (names, (64, 64), {}) for names in PAIRS},
    "trellis and sketches": (("qjl", "tcq3"), (40, 32), {}),
    "trellis keys": (("tcq3", "q8_0"), (64, 32), {}),
    "pinned": (("q4_0", "turbo3"), (80, 40), {"lossy_window": 100}),
    "latent": (("turbo4", "turbo4"), (192, 128), {"is_latent": True}),
    "chunked": (("q4_0", "q4_0"), (32, 32), {"window": 256, "is_chunked": True}),
}


@pytest.mark.parametrize("name", exhaustive_except(QUANTISED_CACHES, "pinned"))
def test_quantised_caches(name, rng):
    names, sizes, more = QUANTISED_CACHES[name]
    check_against_the_reference(attention(names, 2, 1, sizes, **more), program, rng, pinned=45)


ROUTINGS = {
    "softmax": Routing(70, 40, normalises=False, pruning=ExpertPruning(share=0.5)),
    "groups": Routing(
        36, 5, scoring="sigmoid", groups=4, groups_used=2, scale=2, pruning=ExpertPruning(4, 0.7)
    ),
    "hashed": Routing(9, 3, scoring="root_softplus"),
}


def route_of(name, rng):
    routing = ROUTINGS[name]
    count = routing.experts
    table = None
    if name == "hashed":
        table = np.array([rng.permutation(count)[:3] for _ in range(50)], np.int32)
    return Route(Input(count), routing, 0.01 * normal(rng, count), normal(rng, count), table)


@pytest.mark.parametrize("name", ROUTINGS)
def test_routing(name, rng):
    route = route_of(name, rng)
    by_rows(Graph({"route": route}, {"logits": route.logits}), rng, (50,), values=normal)


def test_logits_that_are_not_numbers_choose_experts_that_exist(rng):
    route = route_of("groups", rng)
    graph = Graph({"route": route}, {"logits": route.logits})
    limits = limits_for(graph, 1)
    logits = np.full((1, 36), np.nan, np.float32)
    (outputs,) = run(program(graph, limits), [([span(limits, [0])], {"logits": logits})])
    assert set(outputs["route"][0, :4]) <= set(range(-1, 36))


def experts_of(x, route, formats, intermediate_size, folder, rng):
    count = route.routing.experts

    def projection(name, rows, columns):
        tensor = tiny.random_tensor(folder, rng, name, count * rows, columns)[0]
        return Projection(Stack(tensor, count, 0, rows), normal(rng, count, rows))

    ups = tuple(projection(name, intermediate_size, x.width) for name in formats[:2])
    return Experts(x, route, "swiglu", ups, projection(formats[2], 70, intermediate_size), 3.0)


def test_experts_of_several_formats(tmp_path, rng):
    route, x = route_of("groups", rng), Input(64)
    y = experts_of(x, route, ("F32", "Q8_0", "F16"), 40, tmp_path, rng)
    by_rows(Graph({"y": y}, {"x": x, "logits": route.logits}), rng, (5, 250), 4 * F32)


@pytest.mark.parametrize(
    ("formats", "intermediate_size"),
    [
        (("Q2_K", "Q2_K", "Q8_0"), 96),
        pytest.param(("BF16", "IQ4_XS", "F16"), 70, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_experts_on_the_cpu_give_the_gpus_bits(formats, intermediate_size, tmp_path, rng):
    route, x = route_of("hashed", rng), Input(1280)
    y = experts_of(
        ops.Norm(x, normal(rng, 1280) / 99, 0.1), route, formats, intermediate_size, tmp_path, rng
    )
    graph = Graph({"y": y}, {"x": x, "logits": route.logits})
    limits = limits_for(graph, 3)
    inputs = {"x": normal(rng, 3, 1280), "logits": normal(rng, 3, 9)}
    steps = [([span(limits, range(first, first + 3))], inputs) for first in (0, 3)]
    resident = run(program(graph, limits), steps)
    hybrid = program(graph, limits, Residency(slots=3))
    assert [each["y"].tobytes() for each in run(hybrid, steps)] == [
        each["y"].tobytes() for each in resident
    ]
    assert (
        hybrid.traffic.misses
        > 2 * hybrid.traffic.bytes_read / hybrid._lowered.mixtures[0].slot_bytes
    )


@pytest.mark.parametrize(("is_delta", "key_size"), [(True, 37), (False, 128)])
def test_recurrences_with_a_tree_and_its_accepted_path(is_delta, key_size, rng):
    given = {"qk": Input(4 * key_size), "v": Input(4 * 5), "gates": Input(8)}
    mixed = Convolution(
        given["qk"], 0.2 * normal(rng, 4, 4 * key_size), normal(rng, 4 * key_size) / 9
    )
    queries, keys = (ops.Slice(mixed, first, 2 * key_size) for first in (0, 2 * key_size))
    decay, strength = (ops.Elementwise("sigmoid", ops.Slice(given["gates"], n, 4)) for n in (0, 4))
    y = Recurrence(queries, keys, given["v"], decay, strength, 2, is_delta, is_tiled=is_delta)
    graph = Graph({"y": y}, given)
    limits = limits_for(graph, 50, 64, sequences=2, tree_rows=6)
    steps = [
        [span(limits, [0] * 30), span(limits, [0] * 3, sequence=1)],
        [span(limits, [0] * 6, 30, parents=[-1, 0, 0, 2, 1, 3])],
        [span(limits, [0], 3, sequence=1), span(limits, [0] * 2, 34)],
    ]
    reference = ReferenceProgram(graph, limits)
    with closing(program(graph, limits)) as ours:
        for step in steps:
            rows = sum(len(each.tokens) for each in step)
            inputs = {name: normal(rng, rows, op.width) for name, op in given.items()}
            actual, expected = (each.run(step, inputs)["y"] for each in (ours, reference))
            np.testing.assert_allclose(actual, expected, atol=F32 * abs(expected).max())
            for each in (ours, reference) if step[0].parents else ():
                each.commit({0: 5})


def test_pooling_and_the_ops_of_residual_streams(rng):
    for op in row_ops(rng):
        check_against_the_definition(op, program, rng)
