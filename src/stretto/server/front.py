"""The one address of several replicas. It passes requests on, and their responses back."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from stretto.base.errors import BusyError, ClusterError, InputError, StrettoError
from stretto.cluster.replicas import Replicas
from stretto.server import adapters, status
from stretto.server.body import read_bytes
from stretto.server.guard import API_KEY
from stretto.server.metrics import as_metrics
from stretto.server.refusals import last_event, refusal
from stretto.server.routing import Routes, beginnings
from stretto.server.wire import Json, json_response, status_of

_PASSED = ("type", "asgi", "http_version", "method", "scheme", "path", "query_string", "headers")
_RESPONSE_ID = re.compile(rb'"id":"(resp_[0-9a-f]+)"')  # at the start of a stored response
_RETRY_SECONDS = 0.5
_ALL_LOST = "every replica was lost and is being started again; try again shortly"


class Front:
    """An ASGI application that routes each request to a replica that is up."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._routes = Routes(len(replicas))
        self._down: dict[int, asyncio.Task[None]] = {}  # each with the task that awaits its return

    @property
    def _up(self) -> list[int]:
        return [number for number in range(len(self._replicas)) if number not in self._down]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        scope = {name: scope[name] for name in (*_PASSED, API_KEY)}
        try:
            if scope["path"] in ("/status/json", "/metrics") and scope["method"] == "GET":
                now = await self._status(scope | {"path": "/status/json"})
                response = as_metrics(now) if scope["path"] == "/metrics" else json_response(now)
                await response(scope, receive, send)
                return
            if scope["path"] == adapters.PATH and scope["method"] == "POST":
                raise InputError(
                    "replicas keep the scales of their flags; give lora in each request"
                )
            passing = asyncio.create_task(self._pass_on(scope, await read_bytes(request), send))
            leaving = asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: passing.cancel())
            await asyncio.wait([passing])
            leaving.cancel()
            if not passing.cancelled():
                passing.result()
        except StrettoError as error:
            await refusal(request, error, status_of(error))(scope, receive, send)

    async def _ask(self, number: int, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """One replica's response. A replica that is lost is marked as down until it returns."""
        self._routes.active[number] += 1
        try:
            async with aclosing(self._replicas.ask(number, scope, body)) as messages:
                async for message in messages:
                    yield message
        except ClusterError:
            if number not in self._down:
                self._down[number] = asyncio.create_task(self._await_return(number))
            raise
        finally:
            self._routes.active[number] -= 1

    async def _await_return(self, number: int) -> None:
        while not await self._replicas.is_well(number):
            await asyncio.sleep(_RETRY_SECONDS)
        del self._down[number]

    async def _pass_on(self, scope: Scope, body: bytes, send: Send) -> None:
        """Relay a request. If its replica is lost before the response begins, try another."""
        keys = await asyncio.to_thread(beginnings, body)
        has_begun = False
        events = 0
        for _ in range(len(self._replicas)):
            if not self._up:
                break
            replica = self._routes.choose(keys, self._up)
            try:
                async with aclosing(self._ask(replica, scope, body)) as messages:
                    async for message in messages:
                        has_begun = True
                        if not events and (found := _RESPONSE_ID.search(message.get("body", b""))):
                            self._routes.remember(found[1], replica)
                        events += message.get("body", b"").count(b"\n\n")
                        await send(message)
                return
            except ClusterError as error:
                if has_begun:
                    last = last_event(scope["path"], error, events).encode()
                    await send({"type": "http.response.body", "body": last})
                    return
        raise BusyError(_ALL_LOST)

    async def _status(self, scope: Scope) -> Json:
        """The sum of the replicas' status, and each one's own."""

        async def of(number: int) -> Json | None:
            try:
                parts = [each.get("body", b"") async for each in self._ask(number, scope, b"")]
            except ClusterError:
                return None
            return cast(Json, json.loads(b"".join(parts)))

        up = self._up
        found = dict(zip(up, await asyncio.gather(*map(of, up)), strict=True))
        known = [each for each in found.values() if each]
        if not known:
            raise BusyError(_ALL_LOST)
        return status.summed(known) | {
            "replicas": [found.get(n) for n in range(len(self._replicas))]
        }
