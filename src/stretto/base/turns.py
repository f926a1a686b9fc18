"""Fair turns at the processor, for the models that share one thread pool."""

import threading
import time
from collections import deque

# While others wait, a holder may take further steps for this long. A small model would otherwise
# get only one quick step for each slow step of a large one.
QUANTUM_SECONDS = 0.05
# Another model counts as active for this long after its last turn.
_ACTIVE_SECONDS = 0.5


class Turns:
    """A lock that threads get in the order in which they asked for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[threading.Event] = deque()
        self._is_held = False
        self._holder = 0  # the thread that has the turn, or had it last
        self._taken_at = 0.0
        self._changed_hands_at = -_ACTIVE_SECONDS

    def __enter__(self) -> None:
        with self._lock:
            my_turn = threading.Event() if self._is_held else None
            if my_turn:
                self._waiting.append(my_turn)
            self._is_held = True
        if my_turn:
            my_turn.wait()
        self._taken_at = time.monotonic()
        if self._holder != threading.get_ident():
            if self._holder:
                self._changed_hands_at = self._taken_at
            self._holder = threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().set()  # It stays held, so the holder cannot take it again.
            else:
                self._is_held = False

    @property
    def has_time_left(self) -> bool:
        """Whether the holder may take another step before it lets a waiting thread go on."""
        return bool(self._waiting) and time.monotonic() - self._taken_at < QUANTUM_SECONDS

    @property
    def is_contended(self) -> bool:
        """Whether another model is taking steps too, so that the holder should keep its short."""
        return bool(self._waiting) or time.monotonic() - self._changed_hands_at < _ACTIVE_SECONDS
