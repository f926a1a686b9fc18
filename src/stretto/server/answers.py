"""The bridge from the engine's thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from fastapi import Request as HttpRequest

from stretto.base.errors import StrettoError
from stretto.engine.generation import Generation
from stretto.engine.loop import Engine
from stretto.engine.request import Completion, Event, Piece, Request

# Each wake-up of the event loop takes a core from the workers, so fast tokens travel together.
COALESCE_SECONDS = 0.04
KEEP_ALIVE_SECONDS = 5.0


class Answers:
    """The answers to one HTTP request. They start at once and end when its client leaves."""

    def __init__(
        self, engine: Engine, requests: Sequence[Request], http: HttpRequest, *, streams: bool
    ) -> None:
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._events: deque[tuple[int, Event]] = deque()
        self._next_wake = 0.0 if streams else float("inf")
        self._generations: list[Generation] = []
        self._watcher = asyncio.create_task(self._watch(http))
        try:
            for index, request in enumerate(requests):
                self._generations.append(engine.submit(request, partial(self._deliver, index)))
        except StrettoError:
            self._close()
            raise

    def _deliver(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        is_last = isinstance(event, StrettoError) or event.completion
        if is_last or time.monotonic() >= self._next_wake:
            self._next_wake = max(self._next_wake, time.monotonic() + COALESCE_SECONDS)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._ready.set)

    async def _watch(self, http: HttpRequest) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._deliver(0, StrettoError("the client has left"))
        self._close()

    def _close(self) -> None:
        self._watcher.cancel()
        for generation in self._generations:
            generation.cancel()

    async def pieces(self) -> AsyncIterator[tuple[int, Piece] | None]:
        """Each answer's pieces with its index, and None after each long silence."""
        unfinished = len(self._generations)
        try:
            while unfinished:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await self._ready.wait()
                except TimeoutError:
                    yield None
                self._ready.clear()
                for index, piece in self._drain().items():
                    unfinished -= piece.completion is not None
                    yield index, piece
        finally:
            self._close()

    def _drain(self) -> dict[int, Piece]:
        gathered: dict[int, list[Piece]] = {}
        while self._events:
            index, event = self._events.popleft()
            if isinstance(event, StrettoError):
                raise event
            gathered.setdefault(index, []).append(event)
        return {index: Piece.joined(pieces) for index, pieces in gathered.items()}

    async def completions(self) -> list[Completion]:
        done = {each[0]: each[1].completion async for each in self.pieces() if each}
        return [completion for _, completion in sorted(done.items()) if completion]
