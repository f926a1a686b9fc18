"""Going faster never changes the answer: every comparison here is for equal bits."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.formats.model_file import open_model
from stretto.graph.ops import Norm
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from stretto.models import build_graph
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.programs import limits_for, run, span
from tests.support.tiers import slow_except, target_names

NATIVE = choose_target("native")
FAMILIES = ["granitemoe", "qwen3moe", "gemma4", "gemma4-moe", "deepseek2", "gpt-oss"]
FAMILIES += ["qwen35", "qwen35moe", "nemotron-h-moe", "laguna", "qwen4exp", "deepseek4"]
FAMILIES += ["gemma2", "gpt2", "llama4-chunked"]
TOKENS = np.random.default_rng(1).integers(3, 269, 700).tolist()


@pytest.fixture(
    scope="module",
    params=slow_except(
        ["Q8_0", "F16", "windowed", *FAMILIES], "Q8_0", "F16", "windowed", "granitemoe", "qwen35"
    ),
)
def path(request, tmp_path_factory, windowed_path):
    if request.param == "windowed":
        return windowed_path
    if request.param in FAMILIES:
        return resolve(tiny.FIXTURES / f"{request.param}:Q8_0")
    return tiny.write_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize("cpu_target", target_names(emulated=False))
def test_threads_and_chunk_sizes(path, cpu_target):
    results, chosen = [], {"cpu_target": cpu_target, "ctx_size": 1024}
    for threads, chunk in [(1, 512), (2, 1), (3, 7), (5, 25)]:
        with LLM(path, threads=threads, ubatch_size=chunk, **chosen) as llm:
            results.append(llm.logits(TOKENS).tobytes())
    assert len(set(results)) == 1


def test_batch_mates_and_any_cut(path):
    graph = build_graph(open_model(path), 1024)
    limits = limits_for(graph, 1024, sequences=3)
    (alone,) = run(CpuProgram(graph, limits, NATIVE, ThreadPool(1)), [([span(limits, TOKENS)],)])

    @settings(max_examples=15)
    @given(st.sets(st.integers(1, 699), max_size=9), st.integers(1, 200), st.integers(1, 30))
    def check(cuts, before, after):
        edges = [0, *sorted(cuts), 700]
        for start, end in pairwise(edges):
            mates = (
                span(limits, [7] * before, sequence=1),
                span(limits, [9] * after, 500, sequence=2),
            )
            step = [mates[0], span(limits, TOKENS[start:end], start, text=TOKENS), mates[1]]
            assert (
                program.run(step)["logits"][before:-after].tobytes()
                == alone["logits"][start:end].tobytes()
            )

    with closing(CpuProgram(graph, limits, NATIVE, ThreadPool(3))) as program:
        check()


def test_a_trees_rows_and_its_kept_path_equal_chains(path):
    graph = build_graph(open_model(path), 1024)
    limits = limits_for(graph, 512, tree_rows=12, context=1024)

    @settings(max_examples=15)
    @given(
        st.sampled_from([0, 29, 32, 47, 250]), st.lists(st.integers(0, 99), min_size=1, max_size=12)
    )
    def check(start, choices):
        parents = [choice % (row + 1) - 1 for row, choice in enumerate(choices)]
        tree = span(limits, TOKENS[600:][: len(parents)], start, parents=parents, text=TOKENS)
        last = choices[0] % len(parents)
        if start:
            program.run([span(limits, TOKENS[:start])])
        logits = program.run([tree])["logits"].copy()
        program.commit({0: last})
        text = [*TOKENS[:start], *(tree.tokens[row] for row in tree.path(last))]
        after = program.run([span(limits, [9], len(text), text=text)])["logits"].tobytes()
        for row in range(len(parents)):
            tokens = [*TOKENS[:start], *(tree.tokens[each] for each in tree.path(row)), 9]
            ends = dict.fromkeys((len(tokens) - 2, len(tokens) - 1), SamplingParams())
            chain = program.run([span(limits, tokens, wanted=ends)])["logits"]
            assert chain[0].tobytes() == logits[row].tobytes()
            assert row != last or chain[1].tobytes() == after

    with closing(CpuProgram(graph, limits, NATIVE, ThreadPool(2))) as program:
        check()


def test_a_graph_cut_at_a_hidden_state(model_path):
    whole = build_graph(open_model(model_path), 64)
    hidden = [op.x for op in whole.ops if isinstance(op, Norm)][2]  # between the two layers
    limits = limits_for(whole, 50)
    step = [span(limits, TOKENS[:50])]
    (expected,) = run(CpuProgram(whole, limits, NATIVE, ThreadPool(2)), [(step,)])
    (handed,) = run(CpuProgram(Graph({"x": hidden}), limits, NATIVE, ThreadPool(2)), [(step,)])
    second = Graph(whole.outputs, {"x": hidden})
    assert len(second.caches) == 1
    (actual,) = run(CpuProgram(second, limits, NATIVE, ThreadPool(2)), [(step, handed)])
    assert actual["logits"].tobytes() == expected["logits"].tobytes()


@pytest.mark.parametrize("ctx_size", [1024, 256], ids=["roomy", "preempted"])
def test_answers_alone_batched_and_cached(path, ctx_size):
    def answer(number, **options):
        prompt = TOKENS[:70] + TOKENS[100 * (number % 5) :][: 9 * number]
        sampling = {"temperature": 1.5, "seed": number, "repeat_penalty": 1.2, "logprobs": 2}
        done = llm.generate(prompt, max_tokens=100, ignore_eos=True, **sampling, **options)
        return done.text, done.logprobs

    with LLM(path, threads=2, ctx_size=ctx_size, ubatch_size=48) as llm:
        alone = [answer(number, cache_prompt=False) for number in range(10)]
        with ThreadPoolExecutor(10) as clients:
            assert list(clients.map(answer, range(10))) == alone
            assert list(clients.map(answer, range(10))) == alone


@pytest.mark.parametrize(
    "name", [p.parent.name for p in sorted(tiny.FIXTURES.glob("*/expected.npz"))]
)
def test_every_fixture_in_chunks_from_the_cache_and_with_drafts(name):
    model = tiny.FIXTURES / f"{name}:BF16"
    common = {"threads": 1, "ctx_size": 288}
    options = {"max_tokens": 20, "temperature": 0, "logprobs": 2, "ignore_eos": True}
    with LLM(model, spec_type="none", **common) as llm:
        expected = llm.generate(TOKENS[:70], **options).logprobs
    with LLM(model, model_draft=model, verify_width=4, ubatch_size=19, **common) as llm:
        first, again = (llm.generate(TOKENS[:70], **options) for _ in range(2))
    assert first.logprobs == again.logprobs == expected
    assert first.timings.draft_n_accepted > 0
    assert again.timings.cache_n >= 64
