"""The answers to one HTTP request: they are private to its key, and end when its client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from starlette.requests import Request

from stretto.base.errors import ClientLeftError, StrettoError
from stretto.chat.answers import Update
from stretto.chat.async_answers import AsyncAnswers
from stretto.chat.fields import Salted
from stretto.chat.prepared import Prepared, with_adapter_scales, with_salt
from stretto.server.guard import API_KEY
from stretto.server.request_log import record_of
from stretto.server.wire import service_of, status_of
from stretto.server.workers import client_leaves, in_worker


class HttpAnswers(AsyncAnswers):
    """Answers that are counted in the request's log record."""

    def __init__(self, http: Request, *, streams: bool, n: int) -> None:
        super().__init__(service_of(http).model.engine, streams=streams)
        self._http = http
        self._n = n
        self._watcher: asyncio.Task[None] | None = None

    def watch_client(self) -> None:
        async def watch() -> None:
            await client_leaves(self._http)
            self.fail(ClientLeftError())

        self._watcher = asyncio.create_task(watch())

    async def updates(self) -> AsyncGenerator[Update | None, None]:
        record = record_of(self._http.scope)
        try:
            async with aclosing(super().updates()) as updates:
                async for update in updates:
                    if update and update.piece.completion:
                        record.add(update.done, is_first_choice=update.index % self._n == 0)
                    yield update
        except StrettoError as error:
            record.late_status = status_of(error)
            raise
        finally:
            if self._watcher:
                self._watcher.cancel()


async def start_answers(
    http: Request,
    batch: Sequence[Prepared],
    fields: Salted,
    *,
    streams: bool = False,
    n: int = 1,
) -> HttpAnswers:
    """Submit the requests, `n` for each prompt. An error is raised before a response begins."""
    adapted = with_adapter_scales(batch, service_of(http).adapter_scales(fields))
    answers = HttpAnswers(http, streams=streams, n=n)
    salted = with_salt(adapted, fields.cache_salt, http.scope.get(API_KEY))
    try:
        await in_worker(http, lambda pause: answers.submit(salted, pause))
    except BaseException:
        answers.close()
        raise
    answers.watch_client()
    return answers
