"""The limits on one rendering of a chat template, and the meter that holds it to them."""

import sys
import time
from collections.abc import Iterable, MappingView
from contextvars import ContextVar
from typing import Any

from stretto.base.errors import ModelError
from stretto.base.files import human_size
from stretto.base.pacing import SLICE_SECONDS, Pause

MAX_CHARACTERS = 32 << 20  # of any one value
MAX_BYTES = 256 << 20  # of all the values that are alive
MAX_SECONDS = 5.0
MAX_BITS = 1024  # of an integer

ITEM_CHARACTERS = 16  # that a member of a list counts for, beside its own
_SHORT_TEXT = (
    64  # A shorter string is not tracked; each slot of its container pays this many bytes.
)
_SWEEP_BYTES = 4 << 20  # the least growth between two sweeps


def limit_error(what: str) -> ModelError:
    """Make the error for a template that has done `what`."""
    return ModelError(f"the model's chat template {what}; replace it with --chat-template-file")


def check_size(characters: float) -> None:
    """Raise if a value of this size would be too large."""
    if characters > MAX_CHARACTERS:
        raise limit_error(f"made more than {MAX_CHARACTERS} characters")


class Meter:
    """Counts the time and the memory that one rendering has spent."""

    def __init__(self, pause: Pause) -> None:
        self.pieces = 0  # of output
        self.looked_up: int | None = None  # characters, by the filter or method that is running
        self._started = time.thread_time()
        self._pause = pause
        self._next_check = time.monotonic() + SLICE_SECONDS
        # The values that have been measured, by id. Holding them keeps their ids from being reused.
        self._values: dict[int, Any] = {}
        self._characters: dict[int, int] = {}
        self._bytes: dict[int, int] = {}
        self._total_bytes = 0
        self._next_sweep = _SWEEP_BYTES

    def check_time(self) -> None:
        """Raise if the rendering has run for too long, and let it give way to generation.

        Only this thread's processor time counts. That clock is slow to read, so it is read only
        once in each slice of the wall clock's time.
        """
        if time.monotonic() <= self._next_check:
            return
        if time.thread_time() - self._started >= MAX_SECONDS:
            raise limit_error(f"ran for more than {MAX_SECONDS:.0f} s")
        self._pause()
        self._next_check = time.monotonic() + SLICE_SECONDS

    def measure(self, value: Any) -> int:
        """Estimate the length of a value as text, and raise if it exceeds a limit.

        A part that occurs several times counts each time, as it would when it is written out.
        """
        if isinstance(value, str) and len(value) < _SHORT_TEXT:
            return len(value)
        if isinstance(value, int):
            if value.bit_length() > MAX_BITS:
                raise limit_error(f"made a number of more than {MAX_BITS} bits")
            return value.bit_length() // 3  # about its decimal digits
        key = id(value)
        if key in self._characters:
            return self._characters[key]

        if isinstance(value, str):
            characters = len(value)
            own_bytes = sys.getsizeof(value)
        elif isinstance(value, list | tuple | dict | set | MappingView):
            parts: Any = [*value, *value.values()] if isinstance(value, dict) else value
            characters = ITEM_CHARACTERS * len(parts) + sum(map(self.measure, parts))
            # Each level adds a fraction, so that nesting cannot outgrow the C stack.
            characters += characters // 64
            own_bytes = _SHORT_TEXT * (len(parts) + 2)
        else:
            return 0
        check_size(characters)
        self.check_time()
        self._values[key] = value
        self._characters[key] = characters
        self._bytes[key] = own_bytes
        self._total_bytes += own_bytes
        if self._total_bytes > self._next_sweep:
            self._sweep()
        return characters

    def gather(self, items: Iterable[Any], overhead: int) -> list[Any]:
        """Collect items into a list, and stop when it is too large. Each adds `overhead`."""
        gathered = []
        characters = 0
        for item in items:
            gathered.append(item)
            characters += overhead + self.measure(item)
            check_size(characters)
            self.check_time()
        return gathered

    def _sweep(self) -> None:
        """Forget the values that only the meter holds, and raise if the rest take too much memory.

        The newest go first, so that a list has let go of its members before they are looked at.
        """
        only_holder = {0: object()}  # shows the reference count of a value that nothing else holds
        for key in reversed(list(self._values)):
            if sys.getrefcount(self._values[key]) <= sys.getrefcount(only_holder[0]):
                del self._values[key]
                del self._characters[key]
                self._total_bytes -= self._bytes.pop(key)
        if self._total_bytes > MAX_BYTES:
            raise limit_error(f"needs more than {human_size(MAX_BYTES)} of memory")
        self._next_sweep = self._total_bytes + self._total_bytes // 2 + _SWEEP_BYTES


# The meter of the rendering under way. While a template is compiled there is none, so every metered
# filter raises, which keeps Jinja from folding constant expressions without limits.
current_meter: ContextVar[Meter] = ContextVar("meter")
