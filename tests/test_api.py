"""The Python interface."""

import subprocess
import sys
import time

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.graph.cache_kinds import FULL
from tests.support import tiny

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 20}


def test_greedy_generation_follows_the_logits(llm):
    prompt = llm.tokenize("the start")
    done = llm.generate(prompt, **GREEDY, logprobs=2)
    logits = llm.logits(prompt + done.tokens)[len(prompt) - 1 : -1]
    assert logits.dtype == np.float32
    logprobs = logits - np.logaddexp.reduce(logits.astype("f8"), axis=1, keepdims=True)
    np.testing.assert_allclose(
        [each.logprob for each in done.logprobs], logprobs[range(20), done.tokens], atol=1e-5
    )
    logits[:, [0, 2]] = -np.inf  # ignore_eos bans the ends of a turn
    assert done.tokens == logits.argmax(axis=1).tolist()
    assert done.finish_reason == "length"
    assert dict(done.usage) == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 20,
        "total_tokens": len(prompt) + 20,
    }


def test_chat_and_stream_are_generate_on_the_template(llm):
    expected = llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", **GREEDY)
    assert llm.chat(HI, **GREEDY).tokens == expected.tokens
    assert "".join(piece.text for piece in llm.stream(HI, **GREEDY)) == expected.text


def test_a_seed_fixes_the_answer(llm):
    a, b, c, d, e = (
        llm.chat(HI, max_tokens=30, ignore_eos=True, seed=s).tokens for s in (1, 1, 2, None, None)
    )
    assert a == b != c
    assert d != e


def test_the_end_of_a_turn_and_stop_strings(llm):
    ended = llm.generate("a", logit_bias={2: 100})
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [], "stop")
    letters = {
        "logit_bias": dict.fromkeys(llm.tokenize("abcdefgh"), 50),
        "seed": 1,
        "max_tokens": 30,
    }
    text = llm.generate("a", **letters).text
    stopped = llm.generate("a", **letters, stop=text[10:13])
    assert (stopped.text, stopped.finish_reason) == (text.partition(text[10:13])[0], "stop")


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repeat_penalty"])
def test_penalties_follow_their_definitions(llm, penalty):
    prompt = llm.tokenize("abcabc")
    done = llm.generate(prompt, **GREEDY | {penalty: 1.7, "max_tokens": 80, "repeat_last_n": 9})
    history = prompt + done.tokens
    for position, row in list(enumerate(llm.logits(history)))[len(prompt) - 1 : -1]:
        counts = np.bincount(history[len(prompt) : position + 1], minlength=len(row))
        recent = history[: position + 1][-9:]
        if penalty == "repeat_penalty":
            row[recent] = np.where(row[recent] > 0, row[recent] / 1.7, row[recent] * 1.7)
        else:
            row -= 1.7 * (counts if penalty == "frequency_penalty" else counts > 0)
        row[[0, 2]] = -np.inf
        assert row.argmax() == history[position + 1]
    assert done.tokens != llm.generate(prompt, **GREEDY | {"max_tokens": 80}).tokens


def test_a_conversation_is_not_read_twice(llm):
    prompt = list(range(100, 200))
    assert llm.generate(prompt, max_tokens=1).timings.cache_n == 0
    again = llm.generate([*prompt, 5], max_tokens=1).timings
    assert (again.cache_n, again.prompt_n) == (96, 5)
    assert llm.generate(prompt, max_tokens=1, cache_prompt=False).timings.cache_n == 0


def test_the_context_is_never_silently_cut(model_path):
    with LLM(model_path, ctx_size=50, temp=0, ignore_eos=True) as llm:
        with pytest.raises(StrettoError, match="has 50 tokens and the context holds 50"):
            llm.generate([5] * 50)
        done = llm.generate([5] * 47, max_tokens=10)
        assert (len(done.tokens), done.finish_reason) == (3, "length")
        assert llm.logits([5] * 50).shape == (50, len(tiny.TOKENS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate([269]), "269 is not a token id"),
        (lambda llm: llm.logits([-1]), "-1 is not a token id"),
        (lambda llm: llm.detokenize([1.5]), "1.5 is not a token id"),
        (lambda llm: llm.generate(None), "NoneType"),
        (lambda llm: llm.generate("a" * 10**6), "1000000 characters"),
        (lambda llm: llm.generate("a", temprature=1), "did you mean 'temperature'"),
        (lambda llm: llm.generate("a", temperature=float("nan")), "temperature"),
        (lambda llm: llm.generate("a", max_tokens=True), "max_tokens"),
        (lambda llm: llm.stream("a", top_p=2), "top_p"),
        (lambda llm: llm.generate("a", logit_bias={269: 1}), "logit_bias"),
        (lambda llm: llm.chat([]), "messages"),
        (lambda llm: llm.chat([{"role": "wizard", "content": ""}]), "role"),
        (lambda llm: LLM("x.gguf", device="tpu"), "device must be auto, cpu, gpu"),
        (lambda llm: LLM("x.gguf", thread=2), "did you mean 'threads'"),
        (lambda llm: LLM("folder/x.gguf"), "does not exist"),
    ],
)
def test_a_mistake_is_named_and_the_model_lives_on(llm, call, message):
    with pytest.raises(StrettoError, match=message):
        call(llm)
    assert llm.generate("a", **GREEDY).tokens


def test_an_abandoned_stream_frees_its_pages(model_path):
    with LLM(model_path, ctx_size=1_000_000) as llm:
        stream, pool = llm.stream("a", ignore_eos=True), llm._model.engine.pools[FULL]
        next(stream)
        stream.close()
        for _ in range(500):
            time.sleep(0.01 * pool.held)
        assert not pool.held


def test_closing_ends_calls_under_way_and_refuses_new_ones(model_path):
    llm = LLM(model_path, ctx_size=1_000_000)
    stream = llm.stream("a", ignore_eos=True)
    next(stream)
    llm.close()
    for call in (lambda: list(stream), lambda: llm.generate("a")):
        with pytest.raises(StrettoError, match="closed"):
            call()


def test_a_program_may_end_in_the_middle_of_an_answer(model_path):
    code = "import sys, stretto; s = stretto.LLM(sys.argv[1]).stream('a', ignore_eos=True); next(s)"
    done = subprocess.run(
        [sys.executable, "-c", code, model_path], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")
