"""Routing and expert layers against their definitions, and the two lossy options."""

from dataclasses import replace

import numpy as np
import pytest

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.base.errors import InputError
from stretto.formats.model_file import Stack
from stretto.graph.experts import ExpertPruning, Experts, Projection, Route, Routing
from stretto.graph.ops import Input, Linear
from stretto.graph.program import Graph
from stretto.jit.pool import ThreadPool
from tests.support.numerics import NATIVE, ULP, normal
from tests.support.programs import limits_for, run, run_both, span
from tests.support.tiny import FIXTURES, random_tensor

pytestmark = pytest.mark.usefixtures("guard_pages")


def routed(routing, logits, target=NATIVE, bias=None, factors=None):
    given, count = Input(routing.experts), routing.experts
    bias = np.zeros(count, "f4") if bias is None else bias
    route = Route(given, routing, bias, np.ones(count, "f4") if factors is None else factors)
    graph = Graph({"route": route}, {"logits": given})
    limits = limits_for(graph, len(logits))
    steps = [([span(limits, [0] * len(logits))], {"logits": np.array(logits, "f4")})]
    return [outputs["route"] for outputs in run_both(graph, limits, target, steps)[0]]


@pytest.mark.parametrize(
    "routing",
    [
        Routing(1, 1),
        Routing(70, 8, normalises=False, scale=2.5, groups=7, groups_used=3),
        Routing(36, 5, scoring="sigmoid", groups=4, groups_used=2, pruning=ExpertPruning(4, 0.7)),
        Routing(33, 6, normalises=False, pruning=ExpertPruning(share=0.5)),
    ],
)
def test_routes(routing, target, rng):
    bias, factors = normal(rng, routing.experts) / 30, normal(rng, routing.experts)
    actual, expected = routed(routing, normal(rng, 40, routing.experts), target, bias, factors)
    np.testing.assert_array_equal(actual[:, : routing.ranks], expected[:, : routing.ranks])
    np.testing.assert_allclose(actual, expected, rtol=32 * ULP)


@pytest.mark.parametrize(
    ("pruning", "expected"),
    [
        (ExpertPruning(), [3, 0, 2, 0.4, 0.2, 0.2]),
        (ExpertPruning(max_experts=2), [3, 0, 0.8 * 2 / 3, 0.8 / 3]),
        (ExpertPruning(share=0.7), [3, 0, -1, 0.8 * 2 / 3, 0.8 / 3, 0]),
        (ExpertPruning(share=0.1), [3, -1, -1, 0.8, 0, 0]),
    ],
)
def test_ties_go_to_the_lowest_id_and_survivors_keep_the_whole_weight(pruning, expected):
    routing = Routing(5, 3, normalises=False, pruning=pruning)
    for (row,) in routed(routing, np.log([[0.2, 0.1, 0.2, 0.4, 0.1]])):
        np.testing.assert_allclose(row, expected, rtol=16 * ULP)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "root_softplus"])
def test_logits_that_are_no_numbers_name_no_expert_beyond_the_last(scoring):
    routing = Routing(6, 3, scoring, groups=2, groups_used=1, pruning=ExpertPruning(share=0.5))
    actual, _ = routed(routing, [[np.nan] * 6, [-np.inf] * 6, [np.inf, 0, np.nan, 1, 2, 3]])
    assert set(actual[:, :3].flat) <= set(range(-1, 6))


def mixture(folder, rng, formats, width, hidden, function, share=1.0):
    def projection(name, rows, columns):
        tensor = random_tensor(folder, rng, name, 5 * rows, columns)[0]
        return Projection(Stack(tensor, 5, 0, rows), normal(rng, 5, rows))

    x, logits = Input(width), Input(5)
    routing = Routing(5, 2, pruning=ExpertPruning(share=share))
    route = Route(logits, routing, np.zeros(5, "f4"), np.ones(5, "f4"))
    ups = tuple(projection(name, hidden, width) for name in formats[:-1])
    op = Experts(x, route, function, ups, projection(formats[-1], width, hidden))
    return op, {"x": x, "logits": logits}


@pytest.mark.parametrize(
    ("function", "formats"), [("clamped_swiglu", ["F32", "F16", "BF16"]), ("relu2", ["F16", "F32"])]
)
def test_experts(function, formats, target, tmp_path, rng):
    op, given = mixture(tmp_path, rng, formats, 33, 45, function, share=0.7)
    graph = Graph({"y": op}, given)
    limits = limits_for(graph, 230)
    steps = []
    for rows in (230, 1):
        inputs = {"x": normal(rng, rows, 33), "logits": normal(rng, rows, 5)}
        inputs["logits"][:, 3] += 3  # so that its rows fill more than one tile
        steps.append(([span(limits, [0] * rows)], inputs))
    for actual, expected in run_both(graph, limits, target, steps):
        tolerance = 45 * ULP * np.abs(expected["y"]).max()  # a rounding for each term of a sum
        np.testing.assert_allclose(actual["y"], expected["y"], rtol=0, atol=tolerance)


def test_a_quantised_expert_gives_the_bits_of_the_same_dense_layer(tmp_path, rng):
    op, given = mixture(tmp_path, rng, ["Q4_K", "Q5_0", "Q6_K"], 256, 256, "multiply")
    op = replace(op, route=replace(op.route, routing=Routing(5, 1)))

    def dense(projection, x):
        return Linear(x, projection.weights[2]) + projection.bias[2]

    alone = dense(op.down, dense(op.ups[0], op.x) * dense(op.ups[1], op.x))
    graph = Graph({"mixed": op, "alone": alone}, given)
    limits = limits_for(graph, 90)
    inputs = {"x": normal(rng, 90, 256), "logits": np.eye(5, dtype="f4")[[2, 4, 2] * 30] * 99}
    (outputs,) = run(
        CpuProgram(graph, limits, NATIVE, ThreadPool(2)), [([span(limits, [0] * 90)], inputs)]
    )
    np.testing.assert_array_equal(outputs["mixed"][::3], outputs["alone"][::3])


@pytest.mark.parametrize("lossy", [{"expert_top_k": 2}, {"adaptive_experts": True}])
def test_a_lossy_option_changes_the_logits_alike_in_any_batch(lossy):
    def logits(**settings):
        with LLM(FIXTURES / "qwen3moe/peer.gguf", **settings) as llm:
            return llm.logits(range(3, 70)).tobytes()

    assert logits(**lossy) == logits(**lossy, ubatch_size=1, moe_expert_cache_size=3) != logits()
    assert logits(expert_top_k=3, adaptive_experts=1.0) == logits()


@pytest.mark.parametrize(
    "bad", [{"expert_top_k": 4}, {"adaptive_experts": 0}, {"adaptive_experts": 1.1}]
)
def test_a_lossy_option_out_of_range_is_refused(bad):
    with pytest.raises(InputError) as caught:
        LLM(FIXTURES / "qwen3moe/peer.gguf", **bad)
    assert caught.value.field in bad
