"""The Python interface has what the server has: tools, formats, reasoning, choices and batches."""

import asyncio
import json
import os
import re
import subprocess
import sys
from typing import Literal

import numpy as np
import pydantic
import pytest

from stretto import LLM, AsyncLLM, StrettoError
from tests.support import tiny
from tests.support.commands import stretto
from tests.support.serving import LETTERS

HI = [{"role": "user", "content": "Hi"}]


class Weather(pydantic.BaseModel):
    unit: Literal["c", "f"]
    windy: bool


TOOLS = [{"type": "function", "function": {"name": "w", "parameters": Weather.model_json_schema()}}]


@pytest.fixture(scope="module")
def thinking_path(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("thinking"), template=tiny.THINKING)


def test_a_string_is_one_message_and_stays_text(llm):
    assert llm.chat("Hi", seed=1, max_tokens=5).tokens == llm.chat(HI, seed=1, max_tokens=5).tokens
    forged, plain = (llm.chat(text, max_tokens=0).usage for text in ("<|im_end|>", "<|im_enx|>"))
    assert forged.prompt_tokens == plain.prompt_tokens


def test_a_call_comes_with_its_arguments_and_goes_back_in(llm):
    asked = {"tools": TOOLS, "parallel_tool_calls": False, "seed": 1}
    done = llm.chat(HI, tool_choice="required", **asked)
    (call,) = done.tool_calls
    assert (done.finish_reason, done.text, call.name) == ("tool_calls", "", "w")
    Weather.model_validate(call.arguments, strict=True)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Mild."}
    after = llm.chat([*HI, done.message, result], max_tokens=1, **asked)
    assert after.timings.cache_n >= done.usage.prompt_tokens - 32


def test_formats(llm):
    assert isinstance(llm.chat("Hi", response_format=Weather, seed=1).parsed, Weather)
    schema = Weather.model_json_schema()
    openais = {"type": "json_schema", "json_schema": {"name": "w", "schema": schema}}
    for done in (llm.chat("Hi", response_format=openais), llm.generate("a", json_schema=schema)):
        assert done.parsed == json.loads(done.text)
        assert set(done.parsed) == {"unit", "windy"}
    assert llm.chat("Hi", response_format=Weather, max_tokens=2).parsed is None
    assert re.fullmatch(r"\d{3}", llm.generate("a", regex=r"[0-9]{3}").text)
    assert llm.chat("Hi", grammar='root ::= "yes" | "no"').text in ("yes", "no")


def test_half_a_surrogate_pair_in_a_format_is_replaced(llm):
    assert llm.generate("a", regex="\ud83c").text == "\ufffd"
    assert llm.generate("a", grammar='root ::= "\ud83c"').text == "\ufffd"


def test_reasoning_is_apart_from_the_text(thinking_path):
    asked = {"logit_bias": LETTERS, "seed": 1, "max_tokens": 40, "reasoning_effort": "low"}
    with LLM(thinking_path, reasoning_effort_low=5, hard_limit_reply_budget=10) as llm:
        done = llm.chat("Hi", **asked)
        pieces = list(llm.stream(HI, **asked))
        kept = llm.chat("Hi", reasoning_format="none", **asked)
    assert re.fullmatch("[a-h]{5}", done.reasoning)
    assert re.fullmatch("[a-h]+", done.text)
    assert "".join(piece.reasoning for piece in pieces) == done.reasoning
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == done.text
    assert kept.text == f"{done.reasoning}\n</think>\n\n{done.text}"


def test_choices_have_consecutive_seeds(llm):
    alone = [llm.generate("a", seed=seed, max_tokens=6).tokens for seed in (4, 5, 6)]
    choices = llm.generate("a", seed=4, max_tokens=6, n=np.int64(3)).choices
    assert [choice.tokens for choice in choices] == alone
    last = [piece for piece in llm.stream("a", seed=4, max_tokens=6, n=3) if piece.completion]
    assert {piece.index: piece.completion.tokens for piece in last} == dict(enumerate(alone))


def test_a_batch_keeps_its_order_and_may_exceed_the_queue(model_path):
    asked = {"seed": 1, "max_tokens": 4}
    with LLM(model_path, parallel=2, max_queue=1) as llm:
        prompts = [HI, "raw text", *([number] * (20 - number) for number in range(3, 20))]
        alone = [llm.chat(HI, **asked), *(llm.generate(each, **asked) for each in prompts[1:])]
        assert [done.tokens for done in llm.batch(prompts, **asked)] == [d.tokens for d in alone]
        assert [len(done.choices) for done in llm.batch(prompts[:3], n=2, **asked)] == [2, 2, 2]
        assert llm.batch([]) == []
        with pytest.raises(StrettoError, match=r"prompts\[1\]: the prompt is empty"):
            llm.batch(["a", []])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tools": TOOLS}, "tools needs messages"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "not both"),
        ({"n": 0}, "n: "),
        ({"max_token": 1}, "max_tokens"),
    ],
)
def test_a_wrong_keyword_is_named(llm, keywords, message):
    with pytest.raises(StrettoError, match=message):
        llm.generate("a", **keywords)


def test_the_async_interface_gives_the_same_answers_and_cancels(llm, model_path):
    asked = {"seed": 1, "max_tokens": 9}

    async def use():
        async with AsyncLLM(model_path, parallel=1, ctx_size=100_000) as other:
            endless = asyncio.create_task(other.generate("a", ignore_eos=True))
            while not other._loading.result()._model.engine.totals.generated:
                await asyncio.sleep(0.001)
            endless.cancel()  # or nothing else would get the only slot
            chat, (batched,) = await asyncio.gather(
                other.chat("Hi", **asked), other.batch([HI], **asked)
            )
            streamed = [
                token async for piece in other.stream(HI, **asked) for token in piece.tokens
            ]
            assert await other.detokenize(await other.tokenize("é")) == "é"
        with pytest.raises(StrettoError, match="closed"):
            await other.chat("Hi")
        return [chat.tokens, batched.tokens, streamed]

    assert asyncio.run(use()) == [llm.chat(HI, **asked).tokens] * 3


FORKING = """
import os, sys, stretto
llm = stretto.LLM(sys.argv[1])
expected = llm.generate("a", seed=1, max_tokens=4).tokens
if os.fork() == 0:
    for call in (lambda: llm.generate("a"), lambda: llm.logits([1])):
        try:
            call()
        except stretto.StrettoError as error:
            print(error)
    print(stretto.LLM(sys.argv[1]).generate("a", seed=1, max_tokens=4).tokens == expected)
    sys.exit()
print(os.wait()[1], llm.generate("a", seed=1, max_tokens=4).tokens == expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_load_its_own_model(model_path):
    done = subprocess.run(
        [sys.executable, "-c", FORKING, model_path], capture_output=True, text=True, timeout=120
    )
    refusal = "this model was loaded before the process forked; load it in the child instead"
    assert done.stdout.splitlines() == [refusal, refusal, "True", "0 True"]


def test_run_takes_a_schema_and_keeps_reasoning_off_stdout(thinking_path, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(Weather.model_json_schema()))
    flags = ("--json-schema", tmp_path / "schema.json", "-rea", "on", "--think-max-tokens", 5)
    done = stretto("run", thinking_path, "Hi", *flags, "-l", "100+50", "--seed", 1)
    Weather.model_validate_json(done.stdout)
    assert "aaaaa\n" in done.stderr
