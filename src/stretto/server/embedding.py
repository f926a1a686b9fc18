"""Embeddings: a model's last hidden states, pooled and scaled to length 1."""

import asyncio
from collections.abc import Mapping

import numpy as np
from fastapi import Request as HttpRequest
from numpy.typing import NDArray

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.chat.prepared import Prepared
from stretto.engine.request import Request
from stretto.graph.ops import Rows
from stretto.server.answers import Answers
from stretto.server.wire import service_of

MAX_INPUTS = 2048
_AT_A_TIME = 8


class _Pooled:
    def __init__(self, pooling: str, length: int, width: int) -> None:
        self.total, self._next = np.zeros(width), 0
        self._positions = {
            "mean": range(length),
            "cls": range(1),
            "last": range(length - 1, length),
        }[pooling]

    def add(self, position: int, row: Mapping[str, Rows]) -> None:
        if position == self._next:  # not one that is run again after a preemption
            self._next += 1
            self.total += row["hidden"] * (position in self._positions)


async def embed(
    http: HttpRequest, given: str | list[str], dimensions: int | None
) -> tuple[list[NDArray[np.float32]], int]:
    """The vectors, and the count of tokens."""
    service, texts = service_of(http), [given] if isinstance(given, str) else given
    model = service.model
    width, options = model.plan.graph.outputs["hidden"].width, Options(max_tokens=0, temperature=0)
    if not 0 < len(texts) <= MAX_INPUTS or not all(texts):
        raise InputError(f"input must be 1 to {MAX_INPUTS} texts, none of them empty", "input")
    if dimensions not in (None, width):
        raise InputError(f"dimensions must be {width}, this model's width", "dimensions")
    prompts = await asyncio.to_thread(
        lambda: [[*model.prompt(text), *model.tokenizer.ending] for text in texts]
    )
    pools = [_Pooled(service.pooling, len(prompt), width) for prompt in prompts]
    requests = [
        Request(prompt, options, on_row=pool.add)
        for prompt, pool in zip(prompts, pools, strict=True)
    ]
    for request in requests:
        model.engine.check(request)
    for first in range(0, len(requests), _AT_A_TIME):
        await Answers(
            http, list(map(Prepared, requests[first : first + _AT_A_TIME])), streams=False
        ).whole()
    vectors = [pool.total / max(float(np.linalg.norm(pool.total)), 1e-30) for pool in pools]
    return [vector.astype(np.float32) for vector in vectors], sum(map(len, prompts))
