"""What a client sees when an answer breaks its schema, or its grammar is too slow."""

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.support import tiny
from tests.support.serving import server

HI = [{"role": "user", "content": "Hi"}]
# The grammar can only write [1, 1], which the final check refuses.
REPEATS = {
    "type": "array",
    "items": {"const": 1},
    "minItems": 2,
    "maxItems": 2,
    "uniqueItems": True,
}
SCHEMA = {"type": "object", "properties": {"tags": REPEATS}, "required": ["tags"]}
BROKEN = r"\$\.tags"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with server(tiny.write_model(tmp_path_factory.mktemp("schemas")), "-c", 4096) as process:
        yield process.url


def test_a_response_that_breaks_its_schema_is_an_error(url):
    with pytest.raises(ollama.ResponseError, match=BROKEN):
        ollama.Client(url).chat("tiny", HI, format=SCHEMA)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        asked = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
        stream = client.chat.completions.create(
            model="", messages=HI, response_format=asked, stream=True
        )
        with pytest.raises(openai.APIError, match=BROKEN):
            list(stream)


def test_only_a_strict_call_that_breaks_its_schema_is_an_error(url):
    def call(strict):
        return client.messages.create(
            model="",
            max_tokens=200,
            messages=HI,
            tools=[{"name": "f", "input_schema": SCHEMA, "strict": strict}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        )

    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
        assert call(strict=False).content[0].input == {"tags": [1, 1]}
        with pytest.raises(anthropic.InternalServerError, match=BROKEN):
            call(strict=True)


@pytest.mark.slow
def test_an_ambiguous_grammar_fails_its_own_request(url):
    def complete(**fields):
        return httpx.post(f"{url}/completion", json={"prompt": "a", **fields}, timeout=120)

    grammar = 'root ::= s "!"\ns ::= s s | s s s | "a"'
    (ending,) = httpx.post(f"{url}/tokenize", json={"content": "!"}).json()["tokens"]
    response = complete(grammar=grammar, n_predict=3000, logit_bias={ending: -100})
    assert response.status_code == 400
    assert "grammar is too slow" in response.text
    assert complete(grammar='root ::= "yes"').json()["content"] == "yes"
