"""Packed keys and values, and attention with a limited reach."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends.cpu.program import CpuProgram
from stretto.base.settings import CACHE_TYPES, Settings
from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.chat.settings import ChatSettings
from stretto.formats.caches import CACHE_FORMATS, basis_for, packed
from stretto.formats.model_file import open_model
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from stretto.loading import load_model
from stretto.planning.fitting import make_plan
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.numerics import normal
from tests.support.programs import limits_for, run, span
from tests.support.quantised_attention import PAIRS, attention, check_against_the_reference

NATIVE = choose_target("native")
TOKENS = np.random.default_rng(1).integers(3, 269, 700).tolist()
PAIRS += [("tcq3", "turbo4"), ("qjl", "tcq3"), ("f16", "turbo4")]


def error(name, x, is_keys):
    return ((packed(CACHE_FORMATS[name], x, is_keys=is_keys) - x) ** 2).mean()


def test_the_settings_name_the_declared_formats():
    assert tuple(CACHE_FORMATS) == CACHE_TYPES
    aliases = {"TBQ4_0": "turbo4", "q4_polar": "turbo4", "tbq3_0": "turbo3", "qjl1_256": "qjl"}
    assert {name: Settings(cache_type_k=name).lossy.cache_type_k for name in aliases} == aliases
    with pytest.raises(StrettoError, match="keys only"):
        Settings(cache_type_v="qjl1_256")


@pytest.mark.parametrize("is_keys", [True, False])
def test_errors_on_gaussians_are_those_of_theory(is_keys, rng):
    """Uniform steps, Lloyd-Max's 0.0095 and 0.0345, and a trellis that gains a decibel on that."""
    x = normal(rng, 32, 512)
    limits = {"q8_0": 4e-5, "q4_0": 0.008, "turbo4": 0.01, "turbo3": 0.036, "tcq3": 0.027}
    for name, most in limits.items():
        assert 0.6 * most < error(name, x, is_keys) < most, name


@pytest.mark.parametrize("name", ["q4_0", "turbo4", "turbo3", "tcq3", "qjl"])
def test_a_bias_on_the_keys_costs_nothing(name, rng):
    x = normal(rng, 32, 128)
    assert error(name, x + 10 * normal(rng, 128), True) < 1.1 * error(name, x, True)


def test_sketched_scores_are_unbiased(rng):
    matrix, keys = basis_for(CACHE_FORMATS["qjl"], 256).matrix, normal(rng, 32, 256)
    sketched = packed(CACHE_FORMATS["qjl"], keys @ matrix, is_keys=True)
    assert (sketched * (keys @ matrix)).sum() / (keys**2).sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("size", [8, 64, 80, 192, 512])
@pytest.mark.parametrize("name", ["turbo4", "qjl"])
def test_a_basis_keeps_dot_products_and_spreads_an_outlier(name, size):
    matrix = basis_for(CACHE_FORMATS[name], size).matrix
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
    assert abs(matrix).max() <= 32**-0.5 + 1e-6


def on_cpu(target):
    return lambda graph, limits: CpuProgram(graph, limits, target, ThreadPool(2))


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_each_format_on_each_target(names, target, rng):
    check_against_the_reference(attention(names, 6, 2, (64, 64)), on_cpu(target), rng)


@pytest.mark.parametrize(
    ("names", "heads", "sizes", "more"),
    [
        (("turbo4", "tcq3"), 1, (512, 512), {}),
        (("q4_0", "turbo3"), 7, (80, 40), {"window": 150}),
        (("qjl", "q8_0"), 2, (192, 128), {}),
        (("f16", "q4_0"), 2, (50, 96), {}),
        (("turbo4", "turbo4"), 3, (192, 128), {"is_latent": True}),
    ],
)
def test_other_shapes(names, heads, sizes, more, guard_pages, rng):
    check_against_the_reference(attention(names, heads, 1, sizes, **more), on_cpu(NATIVE), rng)


@pytest.mark.parametrize("chunk", [130, 256])
@pytest.mark.parametrize("name", ["f16", "q8_0"])
def test_chunked_attention(name, chunk, guard_pages, rng):
    """With 256, a draft tree lies across the end of a chunk, which also ends a segment."""
    graph = attention((name, name), 4, 2, (32, 32), chunk, is_chunked=True)
    check_against_the_reference(graph, on_cpu(NATIVE), rng)


@pytest.mark.parametrize("name", ["f16", "turbo4"])
@pytest.mark.parametrize(("lossy_window", "pinned"), [(1, 70), (40, 45), (130, 4), (100, 290)])
def test_a_limited_reach(name, lossy_window, pinned, guard_pages, rng):
    graph = attention((name, name), 6, 2, (64, 64), lossy_window=lossy_window)
    check_against_the_reference(graph, on_cpu(NATIVE), rng, pinned)


def test_a_row_sees_the_pinned_and_the_near_and_reads_the_first_and_newest_exactly():
    """With equal scores and one-hot values, the result lists the weight of each position."""
    values, zeros = np.eye(256, dtype="f4"), np.zeros((256, 64), "f4")

    def weights(name, lossy_window):
        graph = attention(("f16", name), 1, 1, (64, 256), lossy_window=lossy_window)
        limits = limits_for(graph, 256)
        step = [replace(span(limits, [0] * 256), pinned=10)]
        inputs = {"q": zeros, "k": zeros, "v": values}
        return run(CpuProgram(graph, limits, NATIVE, ThreadPool(2)), [(step, inputs)])[0]["y"]

    assert weights("f16", 20)[200].nonzero()[0].tolist() == [*range(10), *range(181, 201)]
    values = normal(np.random.default_rng(0), 256, 256)
    values[32:160] = 0  # Zeros pack without loss, and the last row reads all the rest as f16.
    exact, lossy = weights("f16", None), weights("turbo3", None)
    np.testing.assert_allclose(lossy, exact, atol=2e-3)
    values[159] = 30 * values[0]
    errors = abs(weights("turbo3", None) - weights("f16", None)).max(axis=1)
    assert np.flatnonzero(errors > 2e-3).tolist() == list(range(224, 256))


def test_a_tree_too_deep_for_the_tail_is_refused():
    graph = attention(("q8_0", "q8_0"), 1, 1, (64, 64))
    limits = limits_for(graph, 100, tree_rows=100)
    with pytest.raises(ValueError, match="deep"):
        limits.check([span(limits, [0] * 66, parents=range(-1, 65))], 1)


def lossy(names, **more):
    return {"cache_type_k": names[0], "cache_type_v": names[1], **more}


@pytest.mark.parametrize(
    ("family", "keywords"),
    [
        *((None, lossy(names)) for names in PAIRS),
        (None, {"fa_window": 50}),
        (None, lossy(PAIRS[2], fa_window=120)),
        ("gemma4", lossy(PAIRS[2])),
        ("qwen35", lossy(PAIRS[2])),
    ],
    ids=str,
)
@pytest.mark.slow
def test_chunks_batches_caches_and_drafts_change_no_bit(family, keywords, model_path, tmp_path):
    path = resolve(tiny.FIXTURES / f"{family}:Q8_0") if family else model_path
    keywords = keywords | {"ctx_size": 800, "threads": 2}

    def answer(number, **options):
        prompt = TOKENS[:170] + TOKENS[200 + 50 * (number % 3) :][: 30 * number]
        sampling = {"temperature": 0.3, "seed": number, "logprobs": 2, "ignore_eos": True}
        return llm.generate(prompt, max_tokens=110, **sampling, **options)

    def scores(answers):
        return [done.logprobs for done in answers]

    with LLM(path, ctx_size=800, threads=2) as llm:
        lossless = answer(0)
    with LLM(path, spec_type="none", **keywords) as llm:
        alone = scores(answer(number, cache_prompt=False) for number in range(5))
    assert alone[0] != lossless.logprobs
    keywords |= {"ubatch_size": 47, "verify_width": 7, "kv_cache_dir": tmp_path}
    with LLM(path, model_draft=path, **keywords) as llm, ThreadPoolExecutor(5) as clients:
        assert scores(clients.map(answer, range(5))) == alone
        again = answer(4), answer(4)
        assert scores(again) == alone[4:] * 2
        assert again[1].timings.cache_n >= 256
        assert again[1].timings.draft_n_accepted
    with LLM(path, **keywords) as llm:
        restored = answer(4)
        assert (restored.timings.cache_n, restored.logprobs) == (288, alone[4])


def test_an_assistant_drafts_from_packed_pages():
    path, assistant = (tiny.FIXTURES / name for name in ("gemma4:F32", "drafters/gemma4:F32"))
    answers = []
    for drafting in ({"spec_type": "none"}, {"model_draft": assistant, "verify_width": 4}):
        with LLM(path, ctx_size=512, **lossy(PAIRS[2]), **drafting) as llm:
            answers.append(
                llm.generate(TOKENS[:150], max_tokens=60, temperature=0, ignore_eos=True)
            )
    assert answers[0].tokens == answers[1].tokens
    assert answers[1].timings.draft_n_accepted


def test_true_bits_and_memory_that_grows_with_them(tmp_path):
    file = open_model(tiny.write_model(tmp_path, head_dim=128))

    def plan(name, context):
        return make_plan(file, Settings(ctx_size=context, **lossy((name, name))))

    bits = {"f16": 16, "q8_0": 8.5, "q4_0": 4.6875, "turbo4": 4.3125, "tcq3": 3.3125}
    assert {name: plan(name, 512).cache_bits for name in bits} == bits
    small, middle, large = (plan("turbo4", n).footprint.total for n in (24576, 32768, 40960))
    assert large - middle == middle - small
    assert 2 * plan("turbo4", 24576).footprint.cache < plan("f16", 24576).footprint.cache


def test_a_latent_cache_that_cannot_be_packed_is_refused():
    with pytest.raises(StrettoError, match=r"latent.*--cache-type-k"):
        LLM(tiny.FIXTURES / "deepseek2:F32", cache_type_k="qjl")


def test_the_window_keeps_instructions_in_view(model_path):
    system = {"role": "system", "content": "Answer in verse. " * 5}
    messages = [system, {"role": "user", "content": "Why? " * 30}]
    with closing(load_model(model_path, {"fa_window": 16})) as model:
        request = ChatModel(model, ChatSettings()).prepare(Conversation(messages)).request
        pinned = model.tokenizer.decode(request.prompt[: request.pinned])
        assert system["content"].strip() in pinned
        assert "Why" not in pinned

        def first_scores(request):
            options = request.options.changed({"max_tokens": 1, "logprobs": 3, "temperature": 0})
            return model.engine.complete(replace(request, options=options)).logprobs

        def changed(place):
            prompt = list(request.prompt)
            prompt[place] += 1
            return first_scores(replace(request, prompt=prompt))

        assert changed(request.pinned - 1) != first_scores(request) == changed(request.pinned)
        assert first_scores(replace(request, pinned=0)) != first_scores(request)


def test_a_conversation_resumes_from_disk_after_turns_that_were_generated(model_path, tmp_path):
    keywords = lossy(PAIRS[2], kv_cache_dir=tmp_path)
    with LLM(model_path, **keywords) as llm:
        said = llm.generate(TOKENS[:20], max_tokens=200, ignore_eos=True, seed=1).tokens
        second = [*TOKENS[:20], *said, 5, 6]
        expected = llm.generate(second, max_tokens=3, logprobs=1, seed=1)
    with LLM(model_path, **keywords) as llm:
        done = llm.generate(second, max_tokens=3, logprobs=1, seed=1)
    assert (done.timings.cache_n, done.logprobs) == (192, expected.logprobs)
