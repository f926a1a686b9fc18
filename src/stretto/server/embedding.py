"""Embeddings: a model's last hidden states, pooled and scaled to length 1."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from fastapi import Request as HttpRequest
from numpy.typing import NDArray

from stretto import models
from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.base.pacing import Pause
from stretto.chat.prepared import Prepared
from stretto.engine.request import Request
from stretto.graph.ops import Rows
from stretto.server.answers import start_answers
from stretto.server.wire import Service, service_of
from stretto.server.workers import in_worker

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 22  # in all the texts of a request
_AT_A_TIME = 8  # texts in the engine's queue, which others need too
# The values of the key `pooling_type`, as llama.cpp numbers them. Its 0 means no pooling.
_POOLING_TYPES = {1: "mean", 2: "cls", 3: "last"}
_RERANKER = 4


@dataclass(frozen=True)
class Embeddings:
    """The vectors of a request's texts, and the number of tokens in those texts."""

    vectors: list[NDArray[np.float32]]
    tokens: int


def file_pooling(service: Service) -> str | None:
    """How the model's file says to pool, if it is the file of an embedding model."""
    file = service.model.file
    metadata = file.metadata.under(models.architecture(file))
    number = metadata.integer("pooling_type", 0, least=-1, most=_RERANKER)
    return "rank" if number == _RERANKER else _POOLING_TYPES.get(number)


def _pooling(service: Service, named: str | None) -> str:
    """The flag's pooling, or else the file's. A chat model embeds only if that was clearly meant.

    Its vectors are poor, and useless beside those of the embedding model that a client asks for.
    """
    pooling = service.pooling or file_pooling(service)
    if pooling == "rank":
        raise InputError(f"{service.name} is a reranker, and makes no embeddings", "model")
    if pooling is None and not service.is_named(named):
        asked = f"names {named!r:.80}" if named else "names no model"
        raise InputError(
            f"the request {asked}, but the server has the chat model {service.name}; serve an "
            "embedding model, or to embed with this one, name it or serve it with --pooling",
            "model",
        )
    return pooling or "mean"


class _Pool:
    """Sums the hidden states of the positions that a kind of pooling takes."""

    def __init__(self, pooling: str, length: int, width: int) -> None:
        self._total = np.zeros(width)
        self._next_position = 0
        self._positions = {
            "mean": range(length),
            "cls": range(1),
            "last": range(length - 1, length),
        }[pooling]

    def add(self, position: int, row: Mapping[str, Rows]) -> None:
        if position == self._next_position:  # A preemption makes rows run again.
            self._next_position += 1
            if position in self._positions:
                self._total += row["hidden"]

    def unit_vector(self) -> NDArray[np.float32]:
        length = max(float(np.linalg.norm(self._total)), 1e-30)
        return (self._total / length).astype(np.float32)


def _encode(service: Service, texts: list[str], truncates: bool, pause: Pause) -> list[Request]:
    tokenizer = service.model.tokenizer
    room = service.model.plan.limits.context - len(tokenizer.ending)
    options = Options(max_tokens=0, temperature=0)
    requests = []
    total = 0
    for text in texts:
        if truncates:  # The ending stays, because a last-token embedder pools just that token.
            ids = tokenizer.encode_prompt(text, limit=room, pause=pause)[:room]
        else:
            ids = service.chat.encode(text, pause)
        request = Request(ids + tokenizer.ending, options)
        total += len(service.model.engine.check(request))
        if total > MAX_TOKENS:
            raise InputError(f"input may have {MAX_TOKENS} tokens in all", "input")
        requests.append(request)
    return requests


async def embed(
    http: HttpRequest,
    named: str | None,
    given: str | list[str],
    dimensions: int | None = None,
    *,
    truncates: bool = False,
) -> Embeddings:
    """Embed the texts of a request that names the model `named`."""
    service = service_of(http)
    pooling = _pooling(service, named)
    texts = [given] if isinstance(given, str) else given
    width = service.model.plan.graph.outputs["hidden"].width
    if not 0 < len(texts) <= MAX_INPUTS or not all(texts):
        raise InputError(f"input must be 1 to {MAX_INPUTS} texts, none of them empty", "input")
    if dimensions not in (None, width):
        raise InputError(f"dimensions must be {width}, this model's width", "dimensions")
    requests = await in_worker(http, lambda pause: _encode(service, texts, truncates, pause))
    pools = [_Pool(pooling, len(request.prompt), width) for request in requests]
    batch = [
        Prepared(replace(request, on_row=pool.add))
        for request, pool in zip(requests, pools, strict=True)
    ]
    for first in range(0, len(batch), _AT_A_TIME):
        answers = await start_answers(http, batch[first : first + _AT_A_TIME])
        await answers.whole()
    tokens = sum(len(request.prompt) for request in requests)
    return Embeddings([pool.unit_vector() for pool in pools], tokens)
