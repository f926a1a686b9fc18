"""One line in the log for each request: its route, status, tokens and times, and never its text."""

import logging
import queue
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stretto.engine.request import Completion

log = logging.getLogger(__name__)

_RECORD = "stretto.record"  # the key of a request's record, in its scope and its last message
CLIENT_LEFT = 499  # nginx's status for a request whose client closed the connection
# Monitors and the web pages ask for these all the time, so only --verbose shows a success.
_POLLED = frozenset({"/health", "/v1/health", "/metrics", "/status/json", "/static/{name}"})
_POLLED |= {"/ui/models", "/ui/render"}
_MOST_UNWRITTEN_LINES = 10_000
_READER_SECONDS = 0.5  # At the end, the log's reader has this long to make room for each line.


@dataclass
class RequestRecord:
    """The work that was done for one HTTP request."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    late_status: int | None = None  # of an error that came after the response had begun

    def add(self, done: Completion, *, is_first_choice: bool) -> None:
        """Count a finished answer. A request's answers run together, so their times overlap."""
        if is_first_choice:  # As in the response's usage, a prompt counts once.
            self.prompt_tokens += done.usage.prompt_tokens
            self.cached_tokens += done.timings.cache_n
        self.generated_tokens += done.usage.completion_tokens
        self.prefill_ms = max(self.prefill_ms, done.timings.prompt_ms)
        self.decode_ms = max(self.decode_ms, done.timings.predicted_ms)

    def __str__(self) -> str:
        return (
            f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached), "
            f"{self.generated_tokens} generated, "
            f"prefill {self.prefill_ms:.0f} ms, decode {self.decode_ms:.0f} ms"
        )


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.setdefault(_RECORD, RequestRecord())
    return record


def attach_record(app: ASGIApp) -> ASGIApp:
    """Send each request's record along with its response, so that it also leaves a replica."""

    async def attaching(scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)

        async def send_with_record(message: Message) -> None:
            await send({**message, _RECORD: record})

        await app(scope, receive, send_with_record)

    return attaching


class RequestLog:
    """ASGI middleware that logs each request when it ends."""

    def __init__(self, app: ASGIApp, routes: list[Route]) -> None:
        self._app = app
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = CLIENT_LEFT
        record = RequestRecord()
        is_whole = False

        async def watching_send(message: Message) -> None:
            nonlocal status, record, is_whole
            record = message.pop(_RECORD, record)
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watching_send)
        finally:
            status = (record.late_status or status) if is_whole else CLIENT_LEFT
            route = self._route(scope)
            work = f"{record}, " if record.prompt_tokens else ""
            log.log(
                logging.DEBUG if route in _POLLED and status == 200 else logging.INFO,
                "%s %s %d: %stotal %.0f ms",
                scope["method"][:16],
                route,
                status,
                work,
                1000 * (time.perf_counter() - started),
            )

    def _route(self, scope: Scope) -> str:
        """The route's pattern. The path itself is not logged, since it may hold any text."""
        for route in self._routes:
            if route.matches(scope)[0] is not Match.NONE:
                return route.path
        return "(unknown route)"


class _DroppingHandler(QueueHandler):
    """Drops a line when the queue is full, so that an unread log never blocks a request."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.queue.put_nowait(record)


def _stderr_has_room() -> bool:
    """Wait briefly until a line can be written without blocking."""
    if sys.platform == "win32" or sys.stderr is None:  # Windows can only wait for sockets.
        return True
    return bool(select.select([], [sys.stderr], [], _READER_SECONDS)[1])


@contextmanager
def logging_in_background() -> Iterator[None]:
    """Write the log on a thread of its own, so that a pipe which nobody reads stalls nothing."""
    logger = logging.getLogger("stretto")
    handlers = logger.handlers
    lines: queue.Queue[logging.LogRecord | None] = queue.Queue(_MOST_UNWRITTEN_LINES)
    is_ending = threading.Event()

    def write() -> None:
        # It never blocks within a handler, whose lock Python needs in order to exit.
        while record := lines.get():
            while not _stderr_has_room():
                if is_ending.is_set():
                    return
            for handler in handlers:
                handler.handle(record)

    writer = threading.Thread(target=write, name="stretto-log", daemon=True)
    writer.start()
    logger.handlers = [_DroppingHandler(lines)]
    try:
        yield
    finally:
        is_ending.set()
        while writer.is_alive():
            with suppress(queue.Full):
                lines.put_nowait(None)
            writer.join(_READER_SECONDS)
        logger.handlers = handlers
