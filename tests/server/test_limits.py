"""Requests far beyond the usual, and a server without a cache folder."""

import httpx2
import pytest
from pydantic import ValidationError

from stretto.chat.body import Body, validate
from stretto.server import body, routing, wire
from stretto.server.dialects import responses
from tests.support import tiny
from tests.support.commands import refusal
from tests.support.serving import server


@pytest.mark.slow
def test_without_a_cache_folder_a_file_is_served_and_outlives_its_template(
    model_path, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "file/cache"))
    assert "name another with STRETTO_CACHE" in refusal("pull", model_path.parent / "source")
    trap = "{% if messages[0].content == 'trap' %}{{ '%9999999999d' % 1 }}{% endif %}"
    path = tiny.rewrite(model_path, tmp_path / "m.gguf", {"tokenizer.chat_template": trap + "Hi"})
    with server(path, "-t", 1) as process:
        refused, answered = (
            httpx2.post(
                f"{process.url}/v1/chat/completions",
                json={"messages": [{"role": "user", "content": text}], "max_tokens": 2},
                timeout=60,
            )
            for text in ("trap", "Hi")
        )
        crowded = httpx2.post(f"{process.url}/tokenize", json={"a": [{}] * body.MAX_OBJECTS})
    assert (crowded.status_code, "131072 objects" in crowded.text) == (413, True)
    assert process.said.count("cannot cache kernels") == 1
    assert "chat template made more than" in refused.json()["error"]["message"]
    assert answered.status_code == 200


def test_a_list_of_wrong_items_is_described_once():
    class Asked(Body):
        prompt: list[int] | list[list[int]]

    with pytest.raises(ValidationError) as caught:
        Asked.model_validate({"prompt": [None] * 999})
    assert caught.value.error_count() == 2


def test_unknown_fields_cannot_flood_the_log(caplog):
    validate(Body, {f"unknown{n}": 1 for n in range(5000)})
    assert 0 < len(caplog.records) <= 16


def test_a_large_response_is_made_and_written_an_item_at_a_time():
    happened = []

    def rows():
        for number in range(3):
            happened.append("row")
            yield {"index": number, "scores": iter([[0.5, "\u2028"], None]), "none": iter([])}

    def response():
        return {"empty": {}, "inner": {"rows": rows()}, "last": [1]}

    written = "".join(wire._json_parts(response(), lambda: happened.append("pause")))
    assert happened == ["row", "pause", "pause", "pause"] * 3
    assert written == wire.to_json(response())


def test_the_front_of_replicas_parses_no_body_beyond_the_limits():
    def keys(padding):
        return routing.beginnings(b'{"input": "hi", "padding": [%b[]]}' % (b"[]," * padding))

    assert keys(10)
    assert not keys(body.MAX_VALUES)


def test_hosted_tools_cannot_flood_the_log(caplog):
    tools = [{"type": f"hosted_{number}"} for number in range(100)]
    validate(responses.Create, {"input": "hi", "tools": tools}).conversation()
    assert len(caplog.records) == 16
