"""The one event stream: from the engine's thread to the event loop, parsed on the way."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fastapi import Request as HttpRequest

from stretto.base.errors import StrettoError
from stretto.chat.prepared import Prepared
from stretto.engine.generation import Generation
from stretto.engine.request import Completion, Event, Piece
from stretto.server.wire import service_of
from stretto.text.reply import Delta, Reply

# Each wake-up of the event loop takes a core from the workers, so fast tokens travel together.
COALESCE_SECONDS = 0.04
KEEP_ALIVE_SECONDS = 5.0


@dataclass(frozen=True)
class Update:
    index: int  # of the answer
    piece: Piece
    deltas: list[Delta]
    reply: Reply  # so far

    @property
    def done(self) -> Completion:
        assert self.piece.completion is not None
        return self.piece.completion

    @property
    def ends_in_calls(self) -> bool:
        return bool(self.reply.calls) and self.done.finish_reason == "stop"


class Answers:
    """The answers to one HTTP request. They start at once and end when its client leaves."""

    def __init__(self, http: HttpRequest, prepared: Sequence[Prepared], *, streams: bool) -> None:
        self._loop, self._ready = asyncio.get_running_loop(), asyncio.Event()
        self._events: deque[tuple[int, Event]] = deque()
        self._next_wake = 0.0 if streams else float("inf")
        self._prepared = prepared
        self._replies = [each.new_reply() for each in prepared]
        self._generations: list[Generation] = []
        self._watcher = asyncio.create_task(self._watch(http))
        engine = service_of(http).model.engine
        try:
            for index, each in enumerate(prepared):
                self._generations.append(engine.submit(each.request, partial(self._deliver, index)))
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

    async def updates(self) -> AsyncIterator[Update | None]:
        """None stands for a long silence, which a stream should fill."""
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
                    reply, is_last = self._replies[index], piece.completion is not None
                    unfinished -= is_last
                    deltas = reply.feed(piece.text, last=is_last)
                    check = self._prepared[index].check
                    if check and piece.completion and piece.completion.finish_reason == "stop":
                        await asyncio.to_thread(check, reply)
                    yield Update(index, piece, deltas, reply)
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

    async def whole(self) -> list[Update]:
        """Each answer as one update."""
        gathered: list[list[Update]] = [[] for _ in self._replies]
        async for update in self.updates():
            if update:
                gathered[update.index].append(update)
        return [
            Update(
                index,
                Piece.joined([u.piece for u in each]),
                [d for u in each for d in u.deltas],
                each[0].reply,
            )
            for index, each in enumerate(gathered)
        ]
