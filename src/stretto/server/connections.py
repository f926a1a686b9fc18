"""Running the application on a socket: time-outs for stalled clients, and shutting down."""

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

log = logging.getLogger(__name__)

# After a signal, a client may keep the server waiting for at most so long.
SHUTDOWN_GRACE_SECONDS = 3.0
_CHECK_SECONDS = 0.5  # between two looks at the connections


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """An HTTP connection that knows for how long the server has been waiting for its client."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._last_progress = time.monotonic()
        self._unsent = 0  # bytes in the write buffer at the last look
        self._is_closing_down = False

    def data_received(self, data: bytes) -> None:
        # A trickle of bytes must not hold up a shutdown, or excuse a client that does not read.
        if not (self._is_closing_down or self._unsent):
            self._last_progress = time.monotonic()
        super().data_received(data)

    def resume_writing(self) -> None:
        self._last_progress = time.monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        self._is_closing_down = True
        super().shutdown()

    def stalled_seconds(self) -> float:
        """For how long the client has neither sent what it owes nor read what it was sent."""
        now = time.monotonic()
        unsent = self.transport.get_write_buffer_size()
        if unsent:
            is_stalled = unsent >= self._unsent > 0
        else:
            is_stalled = self.cycle is None or self.cycle.response_complete or self.cycle.more_body
        self._unsent = unsent
        if not is_stalled:
            self._last_progress = now
        return now - self._last_progress


class _Server(uvicorn.Server):
    """Drops stalled clients. The first signal lets answers finish, and the second does not."""

    def __init__(self, config: uvicorn.Config, timeout: float) -> None:
        super().__init__(config)
        self._timeout = timeout if timeout > 0 else math.inf
        self.first_signal: int | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The handlers stay after the server has drained, while the model is being closed."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.first_signal is not None:
            os._exit(128 + sig)  # Every file is written atomically, so nothing is left damaged.
        self.first_signal = sig
        self.should_exit = True

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._drop_stalled_clients())
        try:
            await super().serve(sockets)
        finally:
            watchdog.cancel()

    async def _drop_stalled_clients(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            limit = self._timeout
            if self.should_exit:
                limit = min(limit, SHUTDOWN_GRACE_SECONDS)
            connections: list[Any] = list(self.server_state.connections)
            for connection in connections:
                if connection.stalled_seconds() > limit:
                    log.info("a client has sent or read nothing for %g s, and is dropped", limit)
                    connection.transport.abort()


def run(
    app: ASGIApp,
    listener: socket.socket,
    timeout: float,
    certificate: Path | None = None,
    key: Path | None = None,
) -> None:
    """Serve until a signal. Then no request is taken, and the answers under way are finished."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        log_level="warning",
        lifespan="off",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        ws="none",
    )
    server = _Server(config, timeout)
    server.run([listener])
    if server.first_signal == signal.SIGINT:
        raise KeyboardInterrupt
