"""Slow work of a request, such as parsing and tokenizing, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from stretto.base.pacing import Pacer, Pause, Throttle

T = TypeVar("T")

BODY_BYTES = "stretto.body_bytes"  # the key of a request's size in its scope
# Each lane takes bodies of up to so many bytes, on so many threads. A small request never queues
# behind a large one, and few of the largest take memory at a time. Those need more than one
# thread, because an agent's history is among them as soon as it holds a few screenshots.
_LANES = ((32 << 10, 16), (1 << 20, 4), (float("inf"), 3))


class Workers:
    """The threads for slow work, and their share of the processor while the engine runs."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self.throttle = Throttle(is_engine_busy)
        self._lanes = [
            (most_bytes, ThreadPoolExecutor(threads, "stretto-request"))
            for most_bytes, threads in _LANES
        ]

    def lane(self, body_bytes: int) -> ThreadPoolExecutor:
        return next(lane for most_bytes, lane in self._lanes if body_bytes <= most_bytes)


async def client_leaves(http: Request) -> None:
    """Return when the client closes its connection. The request's body must have been read."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def in_worker(http: Request, job: Callable[[Pause], T]) -> T:
    """Run a job that calls its `Pause` regularly. The job ends when the client leaves."""
    workers: Workers = http.app.state.workers
    pacer = Pacer(workers.throttle)

    def paced() -> T:
        pacer.pause()  # The client may have left while the job was in the queue.
        return job(pacer.pause)

    watcher = asyncio.create_task(client_leaves(http))
    watcher.add_done_callback(lambda _: pacer.cancel())
    try:
        lane = workers.lane(http.scope.get(BODY_BYTES, 0))
        return await asyncio.get_running_loop().run_in_executor(lane, paced)
    finally:
        watcher.cancel()
