"""Attention on a quantised KV cache, and its check on any back end."""

from dataclasses import replace

from stretto.backends.reference import ReferenceProgram
from stretto.formats.caches import CACHE_FORMATS, F16
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from tests.support.numerics import normal
from tests.support.programs import limits_for, run, span

PAIRS = [("q8_0", "q4_0"), ("q4_0", "q8_0"), ("turbo4", "turbo3"), ("turbo3", "f16")]


def attention(
    names, heads, kv_heads, sizes, window=None, lossy_window=None, is_latent=False, is_chunked=False
):
    given = {"q": Input(heads * sizes[0]), "k": Input(kv_heads * sizes[0])}
    given |= {} if is_latent else {"v": Input(kv_heads * sizes[1])}
    formats = (CACHE_FORMATS[name] for name in names)
    cache = KeyValues(given["k"], given.get("v", sizes[1]), kv_heads, window, *formats)
    return Graph(
        {
            "y": Attention(
                given["q"],
                cache,
                sizes[0] ** -0.5,
                lossy_window=lossy_window,
                is_chunked=is_chunked,
            )
        },
        given,
    )


def check_against_the_reference(graph, make_program, rng, pinned=0):
    limits = limits_for(graph, 330, context=600, sequences=2, tree_rows=6)
    steps = [
        [span(limits, [0] * 297), span(limits, [0] * 31, sequence=1)],
        [span(limits, [0], 31, sequence=1), span(limits, [0] * 212, 297)],
        [span(limits, [0], 509)],
        [span(limits, [0] * 6, 510, parents=[-1, 0, 0, -1, 2, 4])],
    ]
    steps = [[replace(each, pinned=pinned) for each in step] for step in steps]
    sizes = [sum(len(each.tokens) for each in step) for step in steps]
    inputs = [{name: normal(rng, n, op.width) for name, op in graph.inputs.items()} for n in sizes]
    steps = list(zip(steps, inputs, strict=True))
    (op,) = graph.outputs.values()
    plain = replace(op, cache=replace(op.cache, key_format=F16, value_format=F16))
    plain = Graph({"y": plain}, graph.inputs)
    exact = run(ReferenceProgram(plain, limits_for(plain, 330, 600, 2, tree_rows=6)), steps)
    both = (run(make(graph, limits), steps) for make in (make_program, ReferenceProgram))
    for actual, expected, unpacked in zip(*both, exact, strict=True):
        # A value within a rounding of a threshold may take either code, at a far smaller cost.
        cost = abs(expected["y"] - unpacked["y"]).mean()
        assert (cost > 1e-4) == op.cache.is_packed
        assert abs(actual["y"] - expected["y"]).mean() < 0.03 * cost + 1e-5
