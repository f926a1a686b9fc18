"""The conversations behind `previous_response_id`. They are kept in memory only, for each key."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from stretto.base.errors import InputError
from stretto.server.wire import Json

MAX_BYTES = 64 << 20  # of JSON, for each API key
MAX_RESPONSES = 4096  # likewise


@dataclass(frozen=True)
class History:
    """The input and output items of a response and of all responses before it."""

    items: tuple[Json, ...] = ()
    size: int = 0  # of their JSON, in bytes


class StoredResponses:
    """Forgets the least recently used responses of a key first. Use it on the event loop only."""

    def __init__(self) -> None:
        self._by_key: defaultdict[str | None, OrderedDict[str, History]] = defaultdict(OrderedDict)

    def history(self, api_key: str | None, response_id: str | None) -> History:
        if response_id is None:
            return History()
        stored = self._by_key[api_key]
        if response_id not in stored:
            raise InputError(
                f"previous_response_id {response_id!r:.60} was not found: it was not stored, or "
                "has been forgotten; send the whole conversation as input",
                "previous_response_id",
            )
        stored.move_to_end(response_id)
        return stored[response_id]

    def store(self, api_key: str | None, response_id: str, history: History) -> None:
        """Each history counts in full, although it shares its earlier items with its parent."""
        if history.size > MAX_BYTES:
            return
        stored = self._by_key[api_key]
        stored[response_id] = history
        total = sum(each.size for each in stored.values())
        while total > MAX_BYTES or len(stored) > MAX_RESPONSES:
            _, forgotten = stored.popitem(last=False)
            total -= forgotten.size
