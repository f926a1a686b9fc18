"""Attention on pages of 16-bit integers."""

from dataclasses import replace

import numpy as np
import pytest

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.layout.integer_pages import stores_integers
from stretto.backends.reference import ReferenceProgram
from stretto.formats.model_file import open_model
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.jit.pool import ThreadPool
from stretto.jit.primitives import has_word_dot
from stretto.models import build_graph
from tests.support import tiny
from tests.support.numerics import NATIVE, normal
from tests.support.programs import limits_for, run, span

pytestmark = pytest.mark.skipif(not has_word_dot(NATIVE), reason="integer pages are for x86")


def attention(heads, kv_heads, key_size, value_size, window=None, **more):
    widths = {"q": heads * key_size, "k": kv_heads * key_size, "v": kv_heads * value_size}
    given = {name: Input(width) for name, width in widths.items()}
    cache = KeyValues(given["k"], given["v"], kv_heads, window, allows_integers=True)
    return Graph({"y": Attention(given["q"], cache, 2 * key_size**-0.5, **more)}, given)


def on_cpu(graph, limits, steps, target=NATIVE):
    return [each["y"] for each in run(CpuProgram(graph, limits, target, ThreadPool(2)), steps)]


def check_as_accurate_as_f16(graph, target, rng, monkeypatch, pinned=0, key_bias=0, ratio=1.25):
    limits = limits_for(graph, 330, context=600, sequences=2, tree_rows=6)
    steps = []
    for spans in (
        [span(limits, [0] * 297), span(limits, [0] * 31, sequence=1)],
        [span(limits, [0], 31, sequence=1), span(limits, [0] * 213, 297)],
        [span(limits, [0] * 6, 510, parents=[-1, 0, 0, -1, 2, 4])],
    ):
        rows = sum(len(each.tokens) for each in spans)
        inputs = {name: normal(rng, rows, op.width) for name, op in graph.inputs.items()}
        inputs["k"][:, ::16] += key_bias
        inputs["v"] *= np.exp(normal(rng, rows, 1))  # so that a scale in the wrong place shows
        steps.append(([replace(each, pinned=pinned) for each in spans], inputs))
    actual = on_cpu(graph, limits, steps, target)
    f16 = run(ReferenceProgram(graph, limits), steps)
    monkeypatch.setattr("stretto.graph.attention.as_half", lambda x: x)
    exact = run(ReferenceProgram(graph, limits), steps)
    for integers, halves, floats in zip(actual, f16, exact, strict=True):
        assert np.std(integers - floats["y"]) < ratio * np.std(halves["y"] - floats["y"])


def test_it_is_as_accurate_as_f16_on_each_target(target, rng, monkeypatch):
    if not has_word_dot(target):
        pytest.skip("this target keeps f16 pages")
    check_as_accurate_as_f16(attention(7, 1, 50, 38), target, rng, monkeypatch)


@pytest.mark.parametrize(
    ("graph", "more"),
    [
        (attention(6, 2, 64, 64), {"key_bias": 50}),
        (attention(2, 2, 32, 96, lossy_window=100, softcap=5.0), {"pinned": 290}),
        pytest.param(attention(4, 2, 32, 32, 256, is_chunked=True), {}, marks=pytest.mark.slow),
        pytest.param(
            attention(2, 1, 512, 256, 45, sinks=np.ones(2, "f4")),
            {"ratio": 1.5},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["outliers", "pinned", "chunked", "wide"],
)
def test_other_masks_and_shapes(graph, more, guard_pages, rng, monkeypatch):
    """A code's share of the length, and so its precision, falls with the root of a key's size."""
    check_as_accurate_as_f16(graph, NATIVE, rng, monkeypatch, **more)


@pytest.mark.parametrize("size", [0, 1e-12, -1, 3e4])
def test_the_largest_sums_do_not_overflow(size):
    """Parallel queries and keys, equal weights, and values whose channels are all at the peak."""
    graph = attention(6, 2, 64, 64)
    limits = limits_for(graph, 330, context=600, sequences=2, tree_rows=6)
    inputs = {name: np.ones((300, op.width), "f4") for name, op in graph.inputs.items()}
    inputs["v"] *= size
    (y,) = on_cpu(graph, limits, [([span(limits, [0] * 300)], inputs)])
    np.testing.assert_allclose(y, size, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_reaches_the_rows_that_read_it_and_no_later_user_of_its_page(name, rng):
    graph = attention(6, 2, 64, 64)
    limits = limits_for(graph, 330, context=600, sequences=2, tree_rows=6)
    clean = {name: normal(rng, 20, op.width) for name, op in graph.inputs.items()}
    damaged = clean | {name: clean[name].copy()}
    damaged[name][10, 3] = np.nan
    steps = [([span(limits, [0] * 20)], damaged)]
    steps.append(([span(limits, [0] * 5)], {name: x[:5] for name, x in clean.items()}))
    first, second = on_cpu(graph, limits, steps)
    assert np.isnan(first[10]).any()
    assert np.isfinite(first[:10]).all()
    assert second.tobytes() == first[:5].tobytes()


def test_only_quantised_models_store_integers(tmp_path):
    for type, expected in (("Q8_0", True), ("F16", False), ("F32", False)):
        graph = build_graph(open_model(tiny.write_model(tmp_path, type)), 64)
        assert {stores_integers(cache, NATIVE) for cache in graph.caches} == {expected}


def test_saved_f16_pages_are_not_read_as_integers_and_age_out(tmp_path, monkeypatch):
    path = tiny.write_model(tmp_path, "Q8_0")
    prompt = list(range(3, 263)) * 12

    def cached_tokens():
        with LLM(path, kv_cache_dir=tmp_path / "kv", kv_cache_budget=1, ctx_size=4096) as llm:
            return llm.generate(prompt, max_tokens=1).timings.cache_n

    with monkeypatch.context() as patch:
        patch.setattr("stretto.backends.layout.integer_pages.has_word_dot", lambda target: False)
        cached_tokens()
    (old,) = (tmp_path / "kv").iterdir()
    assert any(old.iterdir())
    assert cached_tokens() == 0
    assert not any(old.iterdir())
    assert cached_tokens() > 0
