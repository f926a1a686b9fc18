"""Recurrent ops against their definitions, and their states in the prefix cache."""

import numpy as np
import pytest

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.reference import ReferenceProgram
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.graph.recurrent import Convolution, Recurrence
from stretto.jit.pool import ThreadPool
from tests.support.numerics import ULP, normal
from tests.support.programs import limits_for, span
from tests.support.tiny import FIXTURES

HYBRID = FIXTURES / "qwen35/peer.gguf"
ASKED = {"max_tokens": 70, "seed": 1, "logprobs": 1, "ignore_eos": True}
TOKENS = np.random.default_rng(3).integers(3, 269, 600).tolist()


@pytest.mark.parametrize(
    ("heads", "groups", "key_size", "value_size", "is_delta"),
    [(4, 2, 7, 64, True), (6, 3, 12, 3, False)],
)
def test_ops(heads, groups, key_size, value_size, is_delta, target, guard_pages, rng):
    widths = [groups * key_size] * 2 + [heads * value_size, heads, heads]
    given = dict(zip("qkvds", map(Input, widths), strict=True))
    outputs = {
        "recurred": Recurrence(*given.values(), groups, is_delta, is_tiled=is_delta),
        "convolved": Convolution(given["v"], normal(rng, 3, widths[2]), normal(rng, widths[2])),
    }
    graph = Graph(outputs, given)
    limits = limits_for(graph, 80, 128, sequences=2, tree_rows=9)
    steps = [
        ([span(limits, [0] * 30), span(limits, [0] * 45, sequence=1)], {}),
        (
            [
                span(limits, [0] * 3, 45, sequence=1, parents=[-1, 0, 1]),
                span(limits, [0] * 6, 30, parents=[-1, 0, 0, -1, 2, 4]),
            ],
            {1: 5, 0: 1},
        ),
        ([span(limits, [0], 34), span(limits, [0] * 20, 47, sequence=1)], {}),
    ]
    programs = CpuProgram(graph, limits, target, ThreadPool(2)), ReferenceProgram(graph, limits)
    for step, kept in steps:
        rows = sum(len(each.tokens) for each in step)
        inputs = {
            name: rng.uniform(-0.4, 0.9, (rows, op.width)).astype("f4")
            for name, op in given.items()
        }
        inputs["k"] /= key_size**0.5
        actual, expected = (program.run(step, inputs) for program in programs)
        for name in outputs:
            np.testing.assert_allclose(actual[name], expected[name], 32 * ULP, 32 * ULP)
        for program in programs:
            program.commit(kept)
    programs[0].close()


@pytest.fixture(scope="module", params=["qwen35", "nemotron-h-moe"])
def hybrid(request):
    with LLM(FIXTURES / request.param / "peer.gguf", ctx_size=2048, ubatch_size=100) as llm:
        yield llm


def computed(llm, prompt):
    done = llm.generate(prompt, **ASKED)
    assert done.logprobs == llm.generate(prompt, **ASKED, cache_prompt=False).logprobs
    return done.timings.prompt_n, done.tokens


@pytest.mark.parametrize("length", [319, 320, 321, 335])
def test_the_next_turn_reads_only_what_is_new(hybrid, length):
    prompt = [length % 256, *TOKENS[1:length]]
    first, answer = computed(hybrid, prompt)
    assert first == length
    assert computed(hybrid, prompt + answer + TOKENS[:10])[0] <= 32 + 10
    # A template that drops the reasoning rewrites the answer and the end of the prompt.
    assert computed(hybrid, prompt[:-25] + TOKENS[:40])[0] < 32 + 40
    assert computed(hybrid, prompt)[0] <= 32


def test_a_shared_beginning_is_kept_from_the_second_request_on(hybrid):
    counts = [computed(hybrid, TOKENS[7:263] + [n] * 150)[0] for n in (3, 4, 5, 6)]
    assert counts == [406, 406, 150, 150]


def test_states_outlive_the_process_and_only_checkpoints_are_saved(tmp_path):
    results = []
    for _ in range(2):
        with LLM(HYBRID, ctx_size=1024, kv_cache_dir=tmp_path, ubatch_size=40) as llm:
            results.append(computed(llm, TOKENS[:300]))
    assert results == [(300, results[0][1]), (12, results[0][1])]
    assert len(list(tmp_path.glob("*/*--1.kv"))) == 2
