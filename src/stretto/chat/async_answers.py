"""The answers to one call, for an event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from stretto.chat.answers import Answers, Update, in_order
from stretto.engine.engine import Engine

# Each wake-up of an event loop takes a core from the thread pool, so fast tokens travel together.
COALESCE_SECONDS = 0.04
# After so long a silence, a stream should show its client that it is alive.
KEEP_ALIVE_SECONDS = 5.0


class AsyncAnswers(Answers):
    """Answers for an event loop. Tokens that come in quick succession share an update."""

    def __init__(self, engine: Engine, *, streams: bool) -> None:
        super().__init__(engine, streams=streams)
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()

    def _wake(self) -> None:
        self._awaits_piece = False
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._ready.set)

    async def updates(self) -> AsyncGenerator[Update | None, None]:
        """None stands for a long silence. Closing the iterator cancels the requests."""
        try:
            while self.unfinished:
                self._engine.check_process()
                # The flag is set first, so a piece either wakes the loop or is seen here.
                self._awaits_piece = self._streams
                has_pieces = self._streams and self._events
                if not (has_pieces or await self._is_woken_within(KEEP_ALIVE_SECONDS)):
                    yield None
                self._awaits_piece = False
                self._ready.clear()
                for update in self._take(len(self._events)):
                    if self._needs_check(update):
                        await asyncio.to_thread(self._check, update)
                    yield update
                if self._streams and self.unfinished:
                    await self._is_woken_within(COALESCE_SECONDS)  # by a last piece or an error
        finally:
            self.close()

    async def _is_woken_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._ready.wait()
        return self._ready.is_set()

    async def whole(self) -> list[Update]:
        """Each answer as one update, if it does not stream."""
        return in_order([update async for update in self.updates() if update])
