"""Which replica gets a request: the one that answered its conversation's last turn."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from stretto.base.errors import InputError
from stretto.server.body import parse_body

_REMEMBERED = 1 << 16  # requests
_BLOCK = 32  # characters or ids of a prompt without turns
_MOST_TURNS = 1 << 14


def _text(content: Any) -> str:
    """A turn's text, without marks such as `cache_control`, which clients move about."""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _turns(body: dict[str, Any]) -> Iterator[object]:
    """The parts of a request that its next turn will repeat.

    System prompts are left out: some change with every request, and conversations share them.
    """
    for name in ("messages", "input", "prompt", "input_prefix"):
        given = body.get(name)
        if isinstance(given, list) and given and isinstance(given[0], dict):
            turns = (turn for turn in given if isinstance(turn, dict))
            yield from (
                _text(t.get("content"))
                for t in turns
                if t.get("role") not in ("system", "developer")
            )
        elif isinstance(given, str) and name == "input":
            yield given
        elif isinstance(given, str | list):
            yield from (given[at - _BLOCK : at] for at in range(_BLOCK, len(given) + 1, _BLOCK))


def beginnings(raw: bytes) -> list[bytes]:
    """A key for the request up to each of its turns, the whole last."""
    keys: list[bytes] = []
    digest = hashlib.blake2b(digest_size=12)
    try:
        body = parse_body(raw)
        if isinstance(body.get("previous_response_id"), str):  # Only one replica has stored it.
            return [body["previous_response_id"].encode()[:64]]
        for turn in islice(_turns(body), _MOST_TURNS):
            digest.update(ascii(turn).encode())
            keys.append(digest.digest())
    except InputError:  # The replica says what is wrong with it.
        return []
    return keys


class Routes:
    """Remembers which replica has each recent conversation in its prefix cache."""

    def __init__(self, replicas: int) -> None:
        self.active = [0] * replicas  # requests under way
        self._owners: OrderedDict[bytes, int] = OrderedDict()
        self._last = -1

    def choose(self, keys: list[bytes], candidates: list[int]) -> int:
        """The owner of the longest earlier request that this one continues, or the least busy."""
        owners = (self._owners.get(key) for key in reversed(keys))
        chosen = next((owner for owner in owners if owner in candidates), None)
        if chosen is None:
            # Equally busy replicas take turns, starting after the one that was chosen last.
            count = len(self.active)
            chosen = min(candidates, key=lambda n: (self.active[n], (n - self._last - 1) % count))
            if keys:
                self._last = chosen
        if keys:
            self.remember(keys[-1], chosen)
        return chosen

    def remember(self, key: bytes, replica: int) -> None:
        self._owners[key] = replica
        self._owners.move_to_end(key)
        if len(self._owners) > _REMEMBERED:
            self._owners.popitem(last=False)
