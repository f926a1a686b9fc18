"""The OpenAI dialect, through the official SDK against a running server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.serving import LETTERS, server

HI = [{"role": "user", "content": "Hi"}]
SEEDED = {"seed": 4, "temperature": 1.5, "max_tokens": 25}


@pytest.fixture(scope="module")
def url(model_path):
    with server(model_path, "--alias", "tiny", "-c", 512) as process:
        yield process.url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


def chat(client, messages=HI, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, **fields)


def test_health_and_models(client, url):
    assert httpx.get(f"{url}/health").json() == {"status": "ok"}
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_chat_equals_the_python_interface(client, llm):
    expected = llm.chat(HI, **SEEDED, ignore_eos=True, top_k=9, logprobs=2)
    answer = chat(
        client, **SEEDED, logprobs=True, top_logprobs=2, extra_body={"ignore_eos": True, "top_k": 9}
    )
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == "length"
    assert answer.usage.model_dump(include=set(expected.usage)) == dict(expected.usage)
    assert answer.timings["predicted_n"] == 25
    assert [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content] == [
        [logprob for _, logprob in each.top] for each in expected.logprobs
    ]


def test_a_stream_equals_the_whole_and_ends_with_usage(client):
    whole = chat(client, **SEEDED, n=2, logit_bias=LETTERS)
    *chunks, last = chat(
        client,
        **SEEDED,
        n=2,
        logit_bias=LETTERS,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for expected in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == expected.index]
        assert "".join(c.delta.content or "" for c in own) == expected.message.content
        assert own[0].delta.role == "assistant"
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 50)


def test_completions_take_text_ids_and_batches(client, llm):
    def complete(prompt, **more):
        return client.completions.create(
            model="tiny", prompt=prompt, logit_bias=LETTERS, **SEEDED, **more
        )

    texts = [llm.generate(prompt, logit_bias=LETTERS, **SEEDED).text for prompt in ("one", "two")]
    for batch in (["one", "two"], [llm.tokenize("one"), llm.tokenize("two")]):
        assert [choice.text for choice in complete(batch).choices] == texts
    chunks = complete(llm.tokenize("one"), stream=True, stop=texts[0][9:12])
    assert "".join(c.choices[0].text for c in chunks) == texts[0].partition(texts[0][9:12])[0]
    assert complete("one", logprobs=1).choices[0].logprobs.tokens == list(texts[0])


def test_answers_are_the_same_alone_and_among_eight(client):
    def answer(number):
        messages = [{"role": "user", "content": "word " * (5 * number)}]
        return chat(client, messages, **SEEDED, logprobs=True).choices

    alone = [answer(number) for number in range(8)]
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(answer, range(8))) == alone


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_only_slot(model_path, stream):
    with server(model_path, "-np", 1, "-c", 1_000_000) as process:
        route, endless = f"{process.url}/v1/completions", {"prompt": "a", "ignore_eos": True}
        try:
            with httpx.stream(
                "POST", route, json=endless | {"stream": stream}, timeout=1
            ) as response:
                next(response.iter_lines())
        except httpx.ReadTimeout:
            pass
        assert httpx.post(route, json=endless | {"max_tokens": 2}, timeout=60).status_code == 200


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": "Hi"}, "messages"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": IMAGE}]},
            "messages[0].content",
        ),
        ("chat/completions", {"messages": HI, "temperature": -1}, "temperature"),
        ("chat/completions", {"messages": HI, "max_tokens": "9"}, "max_tokens"),
        ("chat/completions", {"messages": HI, "stream": 1}, "stream"),
        ("chat/completions", {"messages": HI, "n": 0}, "n"),
        ("chat/completions", {"messages": HI, "mirostat": 2}, "mirostat"),
        ("chat/completions", {"messages": HI, "logit_bias": {"999": 1}}, "logit_bias"),
        ("completions", {"prompt": [5, 269]}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": "a", "best_of": 3}, "best_of"),
    ],
)
def test_a_bad_field_is_named(url, route, body, field):
    response = httpx.post(f"{url}/v1/{route}", json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field
    assert field in response.json()["error"]["message"]


def test_a_long_prompt_is_refused_with_both_sizes(client):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*holds 512") as caught:
        client.completions.create(model="tiny", prompt=[5] * 600, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"{", 400), (b"\xff", 400), (b"[]", 400), (b"[" * 10**5, 400), (b" " * (17 << 20), 413)],
    ids=["cut", "binary", "array", "deep", "large"],
)
def test_a_bad_body(url, content, status):
    response = httpx.post(f"{url}/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["type"]) == (
        status,
        "invalid_request_error",
    )
