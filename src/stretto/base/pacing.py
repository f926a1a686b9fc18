"""Long Python work, such as tokenizing a large text, that gives way to generation.

A busy Python thread slows every step of the engine: it holds the GIL, and it takes a core from
the thread pool. So long work calls a `Pause` at short intervals. The call may sleep, and it raises
once the result is no longer wanted.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from stretto.base.errors import ClientLeftError

Pause: TypeAlias = Callable[[], None]

# While the engine runs, all paced jobs together may use this share of one core.
SHARE_OF_A_CORE = 1 / 8
# Unused time is saved up to this many seconds, so that an agent's long prompt is not held up.
SAVED_SECONDS = 0.25
# A job is charged after each slice of this many seconds. A shorter job never waits.
SLICE_SECONDS = 0.005
# One charge adds at most this to the debt that every job waits for. A job that could not pause for
# longer, as while it parses a large body, waits for the rest alone.
_MOST_SHARED_SECONDS = 2 * SLICE_SECONDS


def never_pause() -> None:
    """The `Pause` of work that runs at full speed to its end."""


class Throttle:
    """A token bucket of processor time, which all paced jobs share."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_engine_busy = is_engine_busy
        self._lock = threading.Lock()
        self._balance = SAVED_SECONDS
        self._updated = time.monotonic()

    def charge(self, seconds: float) -> float:
        """Record that a job has worked for `seconds`, and return how long it must now wait."""
        with self._lock:
            now = time.monotonic()
            earned = (now - self._updated) * SHARE_OF_A_CORE
            self._updated = now
            self._balance = min(self._balance + earned, SAVED_SECONDS)
            if not self._is_engine_busy():
                return 0.0
            balance = self._balance - seconds
            self._balance = max(balance, min(self._balance, 0.0) - _MOST_SHARED_SECONDS)
            return max(-balance, 0.0) / SHARE_OF_A_CORE


class Pacer:
    """Paces one job. The job's thread calls `pause`, and any thread may call `cancel`."""

    def __init__(self, throttle: Throttle) -> None:
        self._throttle = throttle
        self._cancelled = threading.Event()
        self._charged_until: float | None = None  # on the clock of the job's thread

    def cancel(self) -> None:
        self._cancelled.set()

    def pause(self) -> None:
        now = time.thread_time()
        if self._charged_until is None:
            self._charged_until = now
        elif now - self._charged_until >= SLICE_SECONDS:
            self._cancelled.wait(self._throttle.charge(now - self._charged_until))
            self._charged_until = now
        if self._cancelled.is_set():
            raise ClientLeftError
