"""Tools, schemas and reasoning in each dialect, through the vendors' SDKs against a real server."""

import json
import re

import anthropic
import httpx
import jsonschema
import numpy as np
import ollama
import openai
import pydantic
import pytest

from stretto.server.dialects.anthropic import Messages
from stretto.server.dialects.openai import Chat
from stretto.text.messages import plain_messages
from tests.support import tiny
from tests.support.serving import LETTERS, server

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["c", "f"]}, "code": {"type": "string", "pattern": r"^\d{3}$"}},
    "required": ["unit", "code"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": f} for f in (FUNCTION, FUNCTION | {"name": "other"})]
READABLE = {"logit_bias": LETTERS, "seed": 1}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    markers = {"tokenizer.ggml.fim_pre_token_id": 4, "tokenizer.ggml.fim_suf_token_id": 5}
    markers["tokenizer.ggml.fim_mid_token_id"] = 6
    path = tiny.rewrite(
        tiny.write_model(folder, template=tiny.THINKING), folder / "m.gguf", markers
    )
    flags = ("-c", 4096, "--hard-limit-reply-budget", 10, "--reasoning-effort-low", 5, "-n", 300)
    with server(path, "--alias", "tiny", *flags) as process:
        yield process.url


@pytest.fixture
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def post(url, route, **body):
    return httpx.post(url + route, json=body, timeout=60).raise_for_status().json()


def events(url, route, **body):
    response = httpx.post(url + route, json=body | {"stream": True}, timeout=60).raise_for_status()
    return re.findall(r"(?m)^data: (\{.*)$", response.text)


def check_arguments(text):
    jsonschema.validate(json.loads(text), SCHEMA)


def test_chat_calls_stream_and_go_back_in(gpt):
    # A bias against ending the turn makes for parallel calls.
    asked = {"model": "", "messages": HI, "tools": TOOLS, "seed": 1, "tool_choice": "required"}
    whole = gpt.chat.completions.create(**asked, logit_bias={"0": -99, "2": -99}).choices[0]
    calls = whole.message.tool_calls
    assert len({call.id for call in calls}) == len(calls) > 1
    with gpt.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == (
        "tool_calls",
        calls[0].function.arguments,
    )
    check_arguments(call.function.arguments)
    history = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    named = {"type": "function", "function": {"name": "other"}}
    again = gpt.chat.completions.create(**asked | {"messages": history, "tool_choice": named})
    assert [call.function.name for call in again.choices[0].message.tool_calls] == ["other"]
    assert again.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    ("fields", "check"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            check_arguments,
        ),
        (
            {"response_format": {"type": "json_object"}, "logit_bias": {"128": 9, "37": 5}},
            lambda t: json.loads(t).keys(),
        ),
        ({"regex": r"\d{2}/[xy]+é"}, lambda text: re.fullmatch(r"\d{2}/[xy]+é", text).group()),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, ["yes!", "no!"].index),
    ],
)
def test_output_follows_its_grammar(url, fields, check):
    for seed in range(3):
        (choice,) = post(url, "/v1/chat/completions", messages=HI, seed=seed, **fields)["choices"]
        assert choice["finish_reason"] == "stop"
        check(choice["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "low"}, 5),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"reasoning_effort": "high"}, 29),  # all but the closing tokens and one more
        ({"reasoning_effort": "high", "max_tokens": 13}, 2),
        ({"reasoning_effort": "none"}, 0),
        ({"thinking_budget_tokens": 6}, 6),
        ({"reasoning_budget_tokens": 6, "reasoning_effort": "none"}, 0),
        ({"thinking": {"type": "between_tools"}}, 0),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 29),
    ],
)
def test_the_thinking_budget(url, fields, thought):
    body = {"messages": HI, "max_tokens": 40, **READABLE, **fields}
    (choice,) = post(url, "/v1/chat/completions", **body)["choices"]
    assert len(choice["message"].get("reasoning_content", "")) == thought
    assert ("finish_details" in choice) == bool(thought)
    if thought and body["max_tokens"] == 40:
        assert len(choice["message"]["content"]) == 40 - thought - 10  # for \n</think>\n\n


def test_a_schema_applies_after_the_reasoning(url):
    body = {"messages": HI, "reasoning_effort": "low", "json_schema": SCHEMA, **READABLE}
    message = post(url, "/v1/chat/completions", **body)["choices"][0]["message"]
    assert len(message["reasoning_content"]) == 5
    check_arguments(message["content"])


def test_reasoning_neither_ends_an_owed_answer_nor_meets_stop_strings(url):
    body = {"messages": HI, "reasoning_effort": "low", "regex": "done", "stop": list("abcfgh")}
    body["logit_bias"] = {"2": 99, "100": 50}  # the end of the turn, and then "a"
    message = post(url, "/v1/chat/completions", **body)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("aaaaa", "done")


def test_a_control_token_can_be_a_stop_string_and_the_last_score_is_the_drawn_tokens(url):
    body = {"prompt": "ab", "max_tokens": 3}
    (stopped,) = post(url, "/v1/completions", **body, logit_bias={"1": 99}, stop="<|im_start|>")[
        "choices"
    ]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    (ended,) = post(url, "/v1/completions", **body, logit_bias={"2": 99}, echo=True, logprobs=1)[
        "choices"
    ]
    assert ended["logprobs"]["tokens"] == ["a", "b", "<|im_end|>"]


def test_under_auto_a_model_need_not_call_and_under_none_it_sees_no_tools(url):
    body = {"messages": HI, "tools": TOOLS, "max_tokens": 20, **READABLE}
    assert "tool_calls" not in post(url, "/v1/chat/completions", **body)["choices"][0]["message"]
    assert "weather" not in post(url, "/apply-template", **body, tool_choice="none")["prompt"]


def test_an_assistants_turn_is_continued(url):
    prompt = post(url, "/apply-template", messages=[*HI, {"role": "assistant", "content": "Well"}])
    assert prompt["prompt"].endswith("<|im_start|>assistant\nWell")
    prompt = post(
        url,
        "/apply-template",
        messages=[*HI, {"role": "assistant", "content": "{"}],
        reasoning_effort="low",
    )
    assert prompt["prompt"].endswith("<think>\n\n</think>\n\n{")


def test_echo_scores_the_prompt_as_generation_does(url):
    made = post(url, "/v1/completions", prompt="one", max_tokens=40, logprobs=1, **READABLE)[
        "choices"
    ][0]
    ids = post(url, "/tokenize", content="one")["tokens"] + [ord(c) + 3 for c in made["text"]]
    (echoed,) = post(url, "/v1/completions", prompt=[ids], echo=True, logprobs=1, max_tokens=0)[
        "choices"
    ]
    assert echoed["text"] == "one" + made["text"] == post(url, "/detokenize", tokens=ids)["content"]
    scores = echoed["logprobs"]
    assert (scores["token_logprobs"][0], len(scores["tokens"])) == (None, len(ids))
    for key in ("token_logprobs", "top_logprobs"):
        assert scores[key][-40:] == made["logprobs"][key]


def test_embeddings(gpt, url):
    texts = ["one", "two " * 30, "one"]
    vectors = np.array(
        [each.embedding for each in gpt.embeddings.create(model="tiny", input=texts).data]
    )
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)
    assert vectors[0].tolist() == vectors[2].tolist() != vectors[1].tolist()
    assert ollama.Client(url).embed("tiny", texts[1]).embeddings == [vectors[1].tolist()]


def test_responses_with_reasoning_and_text(gpt):
    asked = {"model": "", "input": "Hi", "reasoning": {"effort": "low"}, "extra_body": READABLE}
    asked["text"] = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
    whole = gpt.responses.create(**asked)
    with gpt.responses.stream(**asked) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == whole.output_text
    )
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    assert (
        gpt.responses.create(model="", input="Hi", max_output_tokens=2, extra_body=READABLE).status
        == "incomplete"
    )


def test_responses_with_codexs_tools(gpt):
    group = {
        "type": "namespace",
        "name": "mcp__sky",
        "description": "",
        "tools": [{"type": "function", **FUNCTION}],
    }
    asked = {"model": "", "tool_choice": "required", "parallel_tool_calls": False, "store": False}
    tools, seeded = [group, {"type": "web_search"}], {"seed": 1}
    with gpt.responses.stream(input="Hi", tools=tools, extra_body=seeded, **asked) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, call.namespace) == ("function_call", "weather", "mcp__sky")
    check_arguments(call.arguments)
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": [{"type": "input_text", "text": "ok"}],
    }
    closing = seeded | {"logit_bias": {"37": 30, "128": 30}}  # a quotation mark and a brace
    history = [
        *HI,
        call.model_dump(include={"type", "name", "namespace", "call_id", "arguments"}),
        result,
    ]
    (custom,) = gpt.responses.create(
        input=history, tools=[{"type": "custom", "name": "patch"}], extra_body=closing, **asked
    ).output
    assert (custom.type, custom.name, custom.status) == ("custom_tool_call", "patch", "completed")


def test_anthropic_blocks(claude):
    asked = {"model": "any", "max_tokens": 200, "messages": HI, "extra_body": READABLE}
    asked |= {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
    }
    asked["thinking"] = {"type": "enabled", "budget_tokens": 4}
    whole = claude.messages.create(**asked)
    with claude.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        assert ([b.type for b in message.content], message.stop_reason) == (
            ["thinking", "tool_use"],
            "tool_use",
        )
    assert whole.content[1].input == streamed.content[1].input
    check_arguments(json.dumps(whole.content[1].input))
    counted = claude.messages.count_tokens(**{k: v for k, v in asked.items() if k != "max_tokens"})
    assert (
        counted.input_tokens == streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens
    )
    result = {
        "type": "tool_result",
        "tool_use_id": whole.content[1].id,
        "content": [{"type": "text", "text": "ok"}],
    }
    history = [
        *HI,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [result]},
    ]
    assert claude.messages.create(**asked | {"messages": history}).stop_reason == "tool_use"


def test_claude_codes_billing_header_does_not_defeat_the_cache(claude):
    def ask(number, **more):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}]
        system.append(
            {"type": "text", "text": "Rules. " * 30, "cache_control": {"type": "ephemeral"}}
        )
        return claude.beta.messages.create(
            model="", max_tokens=20, system=system, messages=HI, extra_body=READABLE, **more
        )

    first = ask(1)
    second = ask(2, stop_sequences=[stop := first.content[0].text[5:8]])
    assert (first.stop_reason, second.stop_reason, second.stop_sequence) == (
        "max_tokens",
        "stop_sequence",
        stop,
    )
    assert second.usage.input_tokens == 1


def test_ollama(url):
    client, options = ollama.Client(url), {"seed": 1, "num_predict": 60, "num_ctx": 99}
    whole = client.chat("tiny", HI, format=SCHEMA, think="low", options=options)
    parts = list(client.chat("tiny", HI, format=SCHEMA, think="low", options=options, stream=True))
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert "".join(part.message.thinking or "" for part in parts) == (whole.message.thinking or "")
    assert (parts[-1].done_reason, parts[-1].eval_count) == ("stop", whole.eval_count)
    check_arguments(whole.message.content)
    raw = client.generate("tiny", "one", raw=True, options=options)
    assert raw.response == post(url, "/completion", prompt="one", seed=1, n_predict=60)["content"]
    assert client.generate("tiny", "").done_reason == "load"
    assert (
        [m.model for m in client.list().models] == [m.model for m in client.ps().models] == ["tiny"]
    )
    assert "tools" in client.show("tiny").capabilities
    assert re.fullmatch(r"[\d.]+", httpx.get(f"{url}/api/version").json()["version"])


def test_llama_servers_routes(url):
    body = {"n_predict": 9, "n_probs": 1, **READABLE}
    filled = post(
        url,
        "/infill",
        input_prefix="a",
        input_suffix="b",
        response_fields=["content", "timings/predicted_n"],
        **body,
    )
    whole = post(url, "/completion", prompt=[4, 100, 5, 101, 6], **body)
    assert filled == {"content": whole["content"], "timings/predicted_n": 9}
    assert (whole["stop_type"], len(whole["completion_probabilities"])) == ("limit", 9)
    lines = httpx.post(
        f"{url}/completion", json=body | {"prompt": [4, 100, 5, 101, 6], "stream": True}
    ).text.split()
    assert "".join(json.loads(line)["content"] for line in lines[1::2]) == whole["content"]
    assert (
        post(url, "/completion", prompt="a", regex="x\n  y\n z", n_indent=2)["content"]
        == "x\n  y\n"
    )
    assert httpx.get(f"{url}/props").json()["default_generation_settings"]["n_ctx"] == 4096
    assert re.search(r"(?m)^stretto_tokens_generated_total [1-9]", httpx.get(f"{url}/metrics").text)


CALLS = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
THINKS = {"reasoning": {"effort": "low"}, "max_tokens": 100}
FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CUSTOM = {"type": "custom", "name": "patch"}
HOSTED = {"type": "file_search", "vector_store_ids": ["1"]}
CHAT = openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk
RESPONSE = openai.types.responses.Response, openai.types.responses.ResponseStreamEvent
MESSAGE = anthropic.types.Message, anthropic.types.RawMessageStreamEvent


@pytest.mark.parametrize(
    ("route", "body", "types"),
    [
        ("/v1/chat/completions", {"messages": HI, "logprobs": True}, CHAT),
        ("/chat/completions", {"messages": HI, **CALLS}, CHAT),
        ("/v1/responses", {"input": "Hi", "tools": [HOSTED]}, RESPONSE),
        ("/v1/responses", {"input": "Hi", **CALLS, "tools": FLAT}, RESPONSE),
        ("/v1/responses", {"input": "Hi", "tools": [CUSTOM], "tool_choice": CUSTOM}, RESPONSE),
        ("/v1/messages", {"messages": HI, "tools": [{"type": "mcp_toolset"}]}, MESSAGE),
        (
            "/v1/messages",
            {"messages": HI, "tools": [FUNCTION], "tool_choice": {"type": "any"}},
            MESSAGE,
        ),
    ],
)
def test_answers_and_events_have_all_that_the_sdks_types_require(url, route, body, types):
    body = body | THINKS | READABLE
    whole, each = map(pydantic.TypeAdapter, types)
    whole.validate_json(json.dumps(post(url, route, **body)), strict=True)
    assert [each.validate_json(text, strict=True) for text in events(url, route, **body)]


def test_one_list_of_models_serves_both_sdks(url):
    (model,) = httpx.get(f"{url}/models").json()["data"]
    assert openai.types.Model.model_validate(model).id == "tiny"
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == 4096


@pytest.mark.parametrize("name", ["weather", "other"])
def test_allowed_tools_narrow_the_choice(url, gpt, name):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    asked = CALLS | {"model": "", "extra_body": {"seed": 1}}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    answer = gpt.chat.completions.create(messages=HI, **asked | {"tool_choice": choice})
    assert [call.function.name for call in answer.choices[0].message.tool_calls] == [name]
    choice = {"type": "allowed_tools", **allowed, "tools": [{"type": "function", "name": name}]}
    items = [{"type": "additional_tools", "role": "developer", "tools": FLAT[1:]}, *HI]
    asked |= {"tool_choice": choice, "tools": FLAT[:1]}
    assert [call.name for call in gpt.responses.create(input=items, **asked).output] == [name]


def test_responses_count_their_input(gpt):
    asked = {"model": "", "input": "Hi", "instructions": "Be brief.", "tools": FLAT}
    used = gpt.responses.create(**asked, max_output_tokens=1).usage
    assert gpt.responses.input_tokens.count(**asked).input_tokens == used.input_tokens


def test_other_servers_ways_to_continue_and_to_keep_reasoning_in_the_text(url):
    body = {"messages": [*HI, {"role": "assistant", "content": "Well"}]}
    flags = {"add_generation_prompt": False, "continue_final_message": True}
    assert post(url, "/apply-template", **body, **flags) == post(url, "/apply-template", **body)
    body = {"messages": HI, "reasoning_format": "none", **THINKS, **READABLE}
    assert (
        "</think>" in post(url, "/v1/chat/completions", **body)["choices"][0]["message"]["content"]
    )


def test_earlier_reasoning_is_taken_under_either_name():
    turn = {"role": "assistant", "content": "Yes", "reasoning": "Hm"}
    assert Chat(messages=[turn]).conversation().messages[0]["reasoning_content"] == "Hm"


def test_the_drawn_token_is_among_a_text_completions_alternatives(url):
    body = {"prompt": "a", "max_tokens": 1, "logprobs": 0, "logit_bias": {"100": 99}}
    scores = post(url, "/v1/completions", **body)["choices"][0]["logprobs"]
    assert scores["top_logprobs"] == [{"a": scores["token_logprobs"][0]}]


def test_anthropics_blocks_of_text_and_runs_of_one_role():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [{"text": "found"}]}
    result = [{"type": "tool_reference", "tool_name": "f"}, found]
    document = {"type": "document", "title": "D", "source": {"type": "text", "data": "read"}}
    messages = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": each}]} for each in "ab"
    ]
    messages.append({"role": "user", "content": [{"type": "tool_result", "content": result}]})
    messages.append({"role": "user", "content": [document]})
    assert plain_messages(Messages(messages=messages).conversation().messages) == [
        {"role": "assistant", "reasoning_content": "a\nb", "content": ""},
        {"role": "tool", "content": "The tool f is available.\nT\nS\nfound"},
        {"role": "user", "content": "D\nread"},
    ]


def test_anthropics_reasoning_is_signed_and_counted_and_a_full_context_is_named(url):
    body = {"messages": HI, "thinking": {"type": "enabled", "budget_tokens": 4}, **READABLE}
    sent = list(map(json.loads, events(url, "/v1/messages", **body, max_tokens=30)))
    first_stop = [each["type"] for each in sent].index("content_block_stop")
    assert sent[first_stop - 1]["delta"]["type"] == "signature_delta"
    assert 4 <= sent[-2]["usage"]["output_tokens_details"]["thinking_tokens"] < 30
    full = post(url, "/v1/messages", messages=[HI[0] | {"content": "x" * 4070}], **READABLE)
    assert full["stop_reason"] == "model_context_window_exceeded"


def test_ollamas_logprobs_and_older_embeddings(url):
    client, options = ollama.Client(url), {"seed": 1, "num_predict": 3}
    made = client.generate("tiny", "one", raw=True, options=options, logprobs=True, top_logprobs=2)
    same = post(url, "/completion", prompt="one", logprobs=2, **options)["completion_probabilities"]
    assert [(each.logprob, len(each.top_logprobs)) for each in made.logprobs] == [
        (each["logprob"], 2) for each in same
    ]
    assert [client.embeddings("tiny", "one").embedding] == client.embed("tiny", "one").embeddings
    assert client.embed("tiny").embeddings == []


@pytest.mark.parametrize("samplers", [["top_k", "temperature"], ["Top-K", "temp"], "kt"])
def test_samplers_in_each_spelling(url, samplers):
    body = {"prompt": "a", "n_predict": 1, "top_k": 3, "top_p": 0.5, "temperature": 2}
    answer = post(url, "/completion", **body, samplers=samplers)
    used = answer["generation_settings"]
    assert (answer["prompt"], used["top_k"], used["top_p"], used["temperature"]) == ("a", 3, 1, 2)


LONG = [{"role": "user", "content": "x" * 5000}]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/chat/completions", {"messages": HI, "json_schema": {"type": "wat"}}, "json_schema"),
        ("/v1/chat/completions", {"messages": HI, "regex": "("}, "regex"),
        ("/v1/chat/completions", {"messages": HI, "grammar": "root ::= x"}, "grammar"),
        ("/v1/chat/completions", {"messages": HI, "tool_choice": "required"}, "tool_choice"),
        (
            "/v1/chat/completions",
            {"messages": HI, "tools": [{"function": {}}]},
            "tools[0].function.name",
        ),
        (
            "/v1/chat/completions",
            {"messages": [*HI, {"role": "assistant", "tool_calls": [1]}]},
            "tool_calls",
        ),
        (
            "/v1/chat/completions",
            {"messages": [*HI, {"role": "assistant"}], "continue_final_message": False},
            "continue_final_message",
        ),
        ("/v1/completions", {"prompt": "a", "guided_choice": ["b"]}, "guided_choice"),
        ("/completion", {"prompt": "a", "n_cmpl": 2}, "n_cmpl"),
        ("/completion", {"prompt": "a", "adaptive_target": 0.5}, "adaptive_target"),
        ("/completion", {"prompt": "a", "samplers": "ke", "repeat_penalty": 2}, "order"),
        ("/completion", {"prompt": [999]}, "prompt"),
        (
            "/v1/responses",
            {"input": [{"type": "additional_tools", "tools": [{"name": "f"}]}]},
            "input[0].tools[0].type",
        ),
        ("/v1/messages", {"messages": HI, "tools": [{}]}, "needs a name"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "input must be text"),
        (
            "/v1/responses",
            {"input": "Hi", "previous_response_id": "resp_1"},
            "previous_response_id",
        ),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input_image",
        ),
        ("/v1/messages", {"messages": LONG}, "prompt is too long: 5018 tokens > 4095 maximum"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "'image'",
        ),
        ("/api/chat", {"messages": [HI[0] | {"images": ["AA=="]}]}, "'image', but this model"),
        ("/api/generate", {"prompt": "a", "options": {"mirostat": 1}}, "mirostat"),
        ("/detokenize", {"tokens": [999]}, "999"),
    ],
)
def test_bad_input_is_named_in_the_dialects_shape(url, route, body, message):
    response = httpx.post(url + route, content=json.dumps(body))
    assert response.status_code == 400
    error = response.json()["error"]
    assert message in (error if route.startswith("/api/") else error["message"])
    assert (response.json().get("type") == "error") == (route == "/v1/messages")
