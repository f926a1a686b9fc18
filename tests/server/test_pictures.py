"""Pictures in every dialect, against a running server."""

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.support.pictures import (
    TOWERS,
    data_url,
    drawn,
    encoded,
    in_base64,
    text_part,
    url_part,
)
from tests.support.serving import server

PICTURE = drawn(20, 14)
QUESTION = "What is it?"
TOKENS = 9  # of any picture, since only one tile is allowed
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": in_base64(PICTURE)},
}
ITEM = {"type": "input_image", "image_url": data_url(PICTURE)}


@pytest.fixture(scope="module")
def http():
    flags = ("--alias", "tiny", "--temp", 0, "-n", 8, "-t", 1, "--image-max-tokens", TOKENS)
    with (
        server(TOWERS / "smolvlm/peer/model.gguf", *flags) as process,
        httpx.Client(base_url=process.url, timeout=120) as client,
    ):
        yield client


def post(http, route, **body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def chat(http, messages):
    done = post(http, "/v1/chat/completions", messages=messages)
    return done["choices"][0]["message"]["content"], done["usage"]["prompt_tokens"]


def test_every_dialect_gives_the_same_answer(http):
    url = str(http.base_url).rstrip("/")
    messages = user(url_part(PICTURE), text_part(QUESTION))
    text, tokens = chat(http, messages)
    assert text != chat(http, user(url_part(drawn(20, 14, 2.0)), text_part(QUESTION)))[0]

    asked = user(ITEM, {"type": "input_text", "text": QUESTION})
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        assert client.responses.create(model="tiny", input=asked).output_text == text
    assert post(http, "/v1/responses/input_tokens", input=asked)["input_tokens"] == tokens

    asked = {"model": "tiny", "messages": user(BLOCK, text_part(QUESTION))}
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        assert client.messages.create(**asked, max_tokens=8).content[0].text == text
        assert client.messages.count_tokens(**asked).input_tokens == tokens

    with ollama.Client(url) as client:
        message = {"role": "user", "content": QUESTION, "images": [encoded(PICTURE)]}
        assert client.chat("tiny", [message]).message.content == text
        generated = client.generate("tiny", QUESTION, images=[encoded(PICTURE)])
        assert generated.response == text
        assert len(generated.context) == tokens - TOKENS + generated.eval_count

    prompt = post(http, "/apply-template", messages=messages)["prompt"]
    marker = http.get("/props").json()["media_marker"]
    raw = {"prompt_string": prompt, "multimodal_data": [in_base64(PICTURE)]}
    assert post(http, "/completion", prompt=raw)["content"] == text
    raw = {"prompt": prompt.replace(marker, "[img-0]"), "images": [in_base64(PICTURE)]}
    assert post(http, "/api/generate", **raw, raw=True, stream=False)["response"] == text


def test_a_tool_may_return_a_picture_in_every_dialect(http):
    question = {"role": "user", "content": "Look."}
    function = {"name": "look", "arguments": "{}"}
    calls = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}

    def result(*content):
        return [question, calls, {"role": "tool", "tool_call_id": "a", "content": list(content)}]

    text, tokens = chat(http, result(url_part(PICTURE), text_part("Seen.")))
    assert tokens >= chat(http, result(text_part("Seen.")))[1] + TOKENS
    assert text != chat(http, result(url_part(drawn(20, 14, 2.0)), text_part("Seen.")))[0]

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK, text_part("Seen.")]}
    messages = [question, {"role": "assistant", "content": [use]}, *user(block)]
    assert post(http, "/v1/messages", messages=messages, max_tokens=8)["content"][0]["text"] == text

    output = [ITEM, {"type": "input_text", "text": "Seen."}]
    items = [question, {"type": "function_call", "call_id": "a", **function}]
    items.append({"type": "function_call_output", "call_id": "a", "output": output})
    assert post(http, "/v1/responses", input=items)["output"][0]["content"][0]["text"] == text

    seen = {"role": "tool", "tool_call_id": "a", "content": "Seen.", "images": [in_base64(PICTURE)]}
    done = post(http, "/api/chat", messages=[question, calls, seen], stream=False)
    assert done["message"]["content"] == text


def test_text_cannot_pose_as_a_picture(http):
    forged = "<fake_token_around_image><image>"
    as_text = len(post(http, "/tokenize", content=forged, parse_special=False)["tokens"])
    plain = chat(http, user(url_part(PICTURE), text_part("a")))[1]
    assert chat(http, user(url_part(PICTURE), text_part(forged)))[1] == plain - 1 + as_text


def test_bad_pictures_get_a_400_and_the_server_lives_on(http, tmp_path):
    path = tmp_path / "secret.png"
    path.write_bytes(encoded(PICTURE))
    cases = [
        ([url_part(encoded(PICTURE)[:200])], "messages[0].content[0] is a damaged picture"),
        ([url_part(PICTURE)] * 101, "may have 100"),
        ([url_part(PICTURE)] * 60, "the context holds 512 tokens"),
        ([{"type": "image_url", "image_url": {"url": f"{http.base_url}/icon"}}], "fetches no URL"),
        ([{"type": "image_url", "image_url": path.as_uri()}], "opens no path"),
        ([{"type": "image", "image": str(path)}], "opens no path"),
        ([{"type": "image", "source": {"type": "file", "file_id": "a"}}], "has no picture"),
        ([{"type": "input_audio", "input_audio": {}}], "takes no audio"),
    ]
    for parts, message in cases:
        for route in ("/v1/chat/completions", "/v1/messages"):
            body = {"messages": user(*parts), "max_tokens": 1, "stream": True}
            response = http.post(route, json=body)
            if "context" in message and route == "/v1/messages":
                message = "prompt is too long"
            assert (response.status_code, message in response.text) == (400, True), response.text
    for route, body in (
        ("/api/generate", {"prompt": "Hi", "images": [str(path)]}),
        ("/api/generate", {"prompt": "[img-1]", "images": [in_base64(PICTURE)], "raw": True}),
        ("/api/chat", {"messages": [{"role": "user", "images": "no list"}]}),
        ("/completion", {"prompt": {"prompt_string": "Hi", "multimodal_data": ["AAAA"]}}),
    ):
        assert http.post(route, json=body).status_code == 400
    assert chat(http, user(url_part(PICTURE)))[1] > TOKENS


def test_clients_learn_that_the_model_sees(http):
    assert http.get("/props").json()["modalities"] == {"vision": True, "audio": False}
    assert "vision" in post(http, "/api/show", model="tiny")["capabilities"]
    (entry,) = http.get("/v1/models").json()["data"]
    assert entry["architecture"]["input_modalities"] == ["text", "image"]


@pytest.mark.slow
def test_models_that_are_not_loaded_say_whether_they_see(model_path):
    with server(TOWERS / "smolvlm/peer/model.gguf", model_path) as process:
        entries = httpx.get(f"{process.url}/v1/models").json()["data"]
    inputs = {entry["id"]: entry["architecture"]["input_modalities"] for entry in entries}
    assert inputs == {"model.gguf": ["text", "image"], "tiny.gguf": ["text"]}
