"""The routes that embed and rerank, in the shapes of OpenAI, llama.cpp, Ollama, Jina and Cohere."""

import asyncio
import base64
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import Response

from stretto.base.errors import ClientLeftError, InputError
from stretto.base.pacing import Pause
from stretto.chat.body import Body
from stretto.models.encoders.graphs import file_pooling
from stretto.runtime.embedder import Embedder, not_a_reranker
from stretto.runtime.packing import Vectors
from stretto.server.body import read_body
from stretto.server.dialects.ollama import KeptAlive
from stretto.server.dialects.openai import BOOKKEEPING
from stretto.server.models import Named, service_for
from stretto.server.request_log import record_of
from stretto.server.router import Router
from stretto.server.wire import Json, Service, json_response, large_response, new_id
from stretto.server.workers import client_leaves, in_worker
from stretto.text.encoder_inputs import EncoderInput

router = Router()

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 22  # in all the texts of a request


class Embeddings(Named):
    """The body of `/v1/embeddings`."""

    without_effect = BOOKKEEPING | {"cache_salt"}  # Embeddings never use the prefix cache.
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class NativeEmbeddings(Named):
    """The body of llama-server's `/embedding`."""

    only_neutral: ClassVar = {"embd_normalize": (2,), "encoding_format": ("float",)}
    input: str | list[Any] = Field(validation_alias=AliasChoices("content", "input"))
    dimensions: int | None = None
    truncate: bool = False


class Embed(KeptAlive):
    """The body of `/api/embed`."""

    without_effect = frozenset({"options"})
    input: str | list[str] = ""
    dimensions: int | None = None
    truncate: bool = False  # Ollama's default would drop the end of a text unasked.


class EmbedOne(KeptAlive):
    """The body of `/api/embeddings`."""

    without_effect = Embed.without_effect
    prompt: str = ""
    truncate: bool = False


class Document(Body):
    """A document to rerank, where it is given as an object."""

    text: str


class Rerank(Named):
    """The body of `/v1/rerank`."""

    only_neutral: ClassVar = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
    }
    query: str
    documents: list[str | Document]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False


@dataclass(frozen=True)
class _Results:
    """What the model gave for a request's inputs, and the number of tokens in those."""

    values: Vectors
    tokens: int

    @property
    def usage(self) -> Json:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}


def _embedder(service: Service, named: str | None) -> Embedder:
    """A chat model embeds only if that was clearly meant.

    Its vectors are poor, and useless beside those of the embedding model that a client asks for.
    """
    if service.encoder:
        return service.encoder.embedder
    if service.adapter:
        message = f"embeddings use the default adapters; name {service.offer.name}, not an adapter"
        raise InputError(message, "model")
    if not (service.pooling or file_pooling(service.model.file) or service.is_named(named)):
        asked = f"names {named!r:.80}" if named else "names no model"
        raise InputError(
            f"the request {asked}, but the server has the chat model {service.name}; serve an "
            "embedding model, or to embed with this one, name it or serve it with --pooling",
            "model",
        )
    return service.model.embedder(service.pooling)


async def _run(
    http: Request, embedder: Embedder, tokenize: Callable[[Pause], list[EncoderInput]]
) -> _Results:
    """The inputs that are left when the client leaves are dropped."""
    inputs = await in_worker(http, tokenize)
    started = time.perf_counter()
    running = asyncio.wrap_future(embedder.submit(inputs))
    leaving = asyncio.create_task(client_leaves(http))
    either: list[asyncio.Future[Any]] = [running, leaving]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        has_left = running.cancel()
    if has_left:
        raise ClientLeftError
    results = _Results(running.result(), sum(len(each.ids) for each in inputs))
    record = record_of(http.scope)
    record.prompt_tokens += results.tokens
    record.prefill_ms = 1000 * (time.perf_counter() - started)
    return results


async def _embed(
    http: Request,
    service: Service,
    body: Embeddings | NativeEmbeddings | Embed | EmbedOne,
    given: str | list[Any],
    dimensions: int | None = None,
) -> _Results:
    texts = [given] if isinstance(given, str) else given
    if not all(isinstance(each, str) for each in texts):
        raise InputError(
            "input must be text: clients send another model's token ids "
            "(in LangChain, set check_embedding_ctx_length=False)",
            "input",
        )
    if not 0 < len(texts) <= MAX_INPUTS:
        raise InputError(f"input must be 1 to {MAX_INPUTS} texts", "input")
    embedder = _embedder(service, body.model)
    width = embedder.checked_dimensions(dimensions)

    def tokenize(pause: Pause) -> list[EncoderInput]:
        return embedder.texts(
            texts, "input", truncate=body.truncate, most_tokens=MAX_TOKENS, pause=pause
        )

    pooled = await _run(http, embedder, tokenize)
    return _Results(embedder.unit_vectors(pooled.values, width), pooled.tokens)


@router.post("/v1/embeddings")
async def openai_embeddings(http: Request) -> Response:
    body = await read_body(http, Embeddings)
    service = await service_for(http, body.model)
    result = await _embed(http, service, body, body.input, body.dimensions)

    def entry(index: int) -> Json:
        vector = result.values[index]
        is_base64 = body.encoding_format == "base64"
        encoded = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector
        return {"object": "embedding", "index": index, "embedding": encoded}

    data = map(entry, range(len(result.values)))
    return await large_response(
        http, {"object": "list", "data": data, "model": service.name, "usage": result.usage}
    )


@router.post("/embedding")
@router.post("/embeddings")
async def native_embeddings(http: Request) -> Response:
    """llama-server gives each text a list of vectors, which has one after pooling."""
    body = await read_body(http, NativeEmbeddings)
    service = await service_for(http, body.model)
    result = await _embed(http, service, body, body.input, body.dimensions)
    entries = (
        {"index": index, "embedding": vector[None]} for index, vector in enumerate(result.values)
    )
    return await large_response(http, entries)


@router.post("/api/embed")
async def ollama_embed(http: Request) -> Response:
    """Without input, it only loads the model."""
    body = await read_body(http, Embed)
    service = await service_for(http, body.model, body.keep_alive)
    fields: Json = {"model": service.name, "embeddings": [], "prompt_eval_count": 0}
    if body.input:
        result = await _embed(http, service, body, body.input, body.dimensions)
        fields["embeddings"] = iter(result.values)
        fields["prompt_eval_count"] = result.tokens
    return await large_response(http, fields)


@router.post("/api/embeddings")
async def ollama_embed_one(http: Request) -> Response:
    """Ollama's older route, for one text."""
    body = await read_body(http, EmbedOne)
    service = await service_for(http, body.model, body.keep_alive)
    if not body.prompt:
        return json_response({"embedding": []})
    result = await _embed(http, service, body, body.prompt)
    return json_response({"embedding": result.values[0].tolist()})


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
@router.post("/v2/rerank")
async def rerank(http: Request) -> Response:
    """The documents from the best to the worst. Equal scores keep their order."""
    body = await read_body(http, Rerank)
    service = await service_for(http, body.model)
    if not (service.encoder and service.encoder.embedder.reranks):
        raise not_a_reranker(service.name)
    embedder = service.encoder.embedder
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    if not 0 < len(texts) <= MAX_INPUTS:
        raise InputError(f"documents must be 1 to {MAX_INPUTS} texts", "documents")

    def tokenize(pause: Pause) -> list[EncoderInput]:
        return embedder.pairs(
            body.query, texts, truncate=body.truncate, most_tokens=MAX_TOKENS, pause=pause
        )

    result = await _run(http, embedder, tokenize)
    scores = embedder.scores(result.values)

    def entry(index: int) -> Json:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    best_first = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
    return await large_response(
        http,
        {
            "id": new_id("rerank-"),
            "object": "list",
            "model": service.name,
            "results": map(entry, best_first),
            "usage": result.usage,
        },
    )
