"""The routes that embed and rerank, on one server with an embedder, a reranker and a chat model."""

import asyncio
import json

import httpx
import numpy as np
import ollama
import openai
import pytest

from stretto import LLM, AsyncLLM, StrettoError
from tests.support.commands import stretto
from tests.support.encoders import ENCODERS, QUERY, TEXTS, expected, rag_models
from tests.support.serving import server

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def http(tmp_path_factory, model_path):
    files = rag_models(tmp_path_factory.mktemp("rag"), model_path)
    with server(*files, "-t", 1) as process, httpx.Client(base_url=process.url) as client:
        client.timeout = 120
        yield client


def post(http, route, **body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_every_dialect_gives_the_same_vectors(http):
    url = str(http.base_url)
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    reply = gpt.embeddings.create(model="embedder", input=TEXTS)
    vectors = [each.embedding for each in reply.data]
    np.testing.assert_allclose(vectors, expected("bert"), atol=1e-5)
    assert ollama.Client(url).embed("embedder", TEXTS).embeddings == vectors
    native = post(http, "/embedding", model="embedder", content=TEXTS[1])
    assert native == [{"index": 0, "embedding": [vectors[1]]}]

    (short,) = gpt.embeddings.create(model="embedder", input=TEXTS[0], dimensions=8).data
    first = np.array(vectors[0][:8])
    np.testing.assert_allclose(short.embedding, first / np.linalg.norm(first), atol=1e-6)
    assert post(http, "/v1/embeddings", model="embedder", input="a b")["usage"]["total_tokens"] == 4


@pytest.mark.parametrize("route", ["/v1/rerank", "/rerank"])
def test_reranking_gives_the_best_documents_first(http, route):
    scores = expected("xlm-roberta-reranker")
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    asked = {"model": "reranker", "query": QUERY, "documents": documents}
    results = post(http, route, **asked, top_n=3, return_documents=True)["results"]
    best = np.argsort(-scores)[:3].tolist()
    assert [each["index"] for each in results] == best
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in best]
    assert [each["relevance_score"] for each in results] == pytest.approx(scores[best], abs=1e-4)


@pytest.mark.parametrize(
    ("route", "model", "body", "message"),
    [
        ("/v1/chat/completions", "embedder", {"messages": HI}, "generates no text"),
        ("/v1/completions", "embedder", {"prompt": "a"}, "generates no text"),
        ("/v1/responses", "embedder", {"input": "a"}, "generates no text"),
        ("/v1/messages", "reranker", {"messages": HI, "max_tokens": 1}, "generates no text"),
        ("/api/chat", "reranker", {"messages": HI}, "generates no text"),
        ("/completion", "embedder", {"prompt": "a"}, "generates no text"),
        ("/v1/embeddings", "reranker", {"input": "a"}, "is a reranker"),
        ("/v1/embeddings", "embedder", {"input": "a", "dimensions": 33}, "from 1 to 32"),
        ("/v1/embeddings", "embedder", {"input": []}, "1 to 2048 texts"),
        ("/v1/embeddings", "embedder", {"input": ["a", "a " * 700]}, "input[1]: it is longer"),
        ("/embedding", "embedder", {"content": "a", "embd_normalize": -1}, "embd_normalize"),
        ("/v1/rerank", "embedder", {"query": "a", "documents": ["b"]}, "not a reranker"),
        ("/v1/rerank", "chat", {"query": "a", "documents": ["b"]}, "not a reranker"),
        ("/v1/rerank", "reranker", {"query": "a", "documents": [5]}, "documents"),
        ("/v1/rerank", "reranker", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
    ],
)
def test_bad_input_is_named(http, route, model, body, message):
    response = http.post(route, json={"model": model, **body})
    assert response.status_code == 400
    assert message in response.text


def test_an_encoder_is_shown_and_unloaded_like_any_model(http):
    post(http, "/api/embed", model="embedder", input="a")
    assert post(http, "/tokenize", model="embedder", content="a", add_special=True) == {
        "tokens": [2, 4, 3]
    }
    assert post(http, "/detokenize", model="embedder", tokens=[4, 5]) == {"content": "a b"}
    assert post(http, "/api/show", model="embedder")["capabilities"] == ["embedding"]
    assert post(http, "/api/show", model="reranker")["capabilities"] == ["rerank"]
    assert 'stretto_tokens_prompt_total{model="embedder.gguf"}' in http.get("/metrics").text
    assert "embedder.gguf" in [each["name"] for each in http.get("/api/ps").json()["models"]]
    post(http, "/models/unload", model="embedder")
    assert "embedder.gguf" not in [each["name"] for each in http.get("/api/ps").json()["models"]]


def test_a_server_of_one_encoder_answers_to_any_name():
    with server(ENCODERS / "bert/peer.gguf", "-t", 1, "--pooling", "mean") as process:
        with httpx.Client(base_url=process.url, timeout=120) as client:
            (entry,) = post(client, "/v1/embeddings", model="any", input=TEXTS[0])["data"]
            for route in ("/", "/props", "/status/json", "/v1/models", "/api/tags"):
                assert client.get(route).status_code == 200
        assert abs(np.dot(entry["embedding"], expected("bert")[0])) < 0.999  # Its own is cls.


def test_python_has_both_in_either_form():
    async def both():
        async with (
            AsyncLLM(ENCODERS / "bert:F32", threads=1) as embedder,
            AsyncLLM(ENCODERS / "bert-reranker:F32", threads=1) as reranker,
        ):
            return await asyncio.gather(embedder.embed(TEXTS), reranker.rerank(QUERY, TEXTS))

    vectors, scores = asyncio.run(both())
    np.testing.assert_allclose(vectors, expected("bert"), atol=1e-5)
    np.testing.assert_allclose(scores, expected("bert-reranker"), atol=1e-4)
    with LLM(ENCODERS / "bert:F32", threads=1) as llm:
        assert llm.embed([]).shape == (0, 32)
        with pytest.raises(StrettoError, match="generates no text"):
            llm.chat("Hi")
        with pytest.raises(StrettoError, match=r"texts\[1\]: text must be a string"):
            llm.embed(["a", 5])


def test_inspect_describes_an_encoder():
    facts = json.loads(stretto("inspect", ENCODERS / "bert-dense", "--json").stdout)
    assert (facts["task"], facts["pooling"], facts["dimensions"]) == ("embedding", "mean", 24)
