"""A request that is ready for the engine, with the means to read its answer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stretto.base.errors import InputError
from stretto.engine.request import Request
from stretto.text.reply import Reply

MAX_CHOICES = 128


@dataclass(frozen=True)
class Prepared:
    """The engine's request, a factory for the parser of its answer, and the answer's last check."""

    request: Request
    new_reply: Callable[[], Reply] = Reply
    # Raises if an answer that ended by itself breaks a rule that its grammar could not enforce.
    check: Callable[[Reply], None] | None = None


def with_salt(batch: Sequence[Prepared], salt: str, api_key: str | None = None) -> list[Prepared]:
    """Keep these requests' cached prefixes apart from those of every other salt and API key.

    Otherwise the count of cached tokens would confirm a guess at another user's prompt.
    """
    joined = json.dumps([api_key, salt]).encode() if salt or api_key else b""
    return [replace(each, request=replace(each.request, cache_salt=joined)) for each in batch]


def with_adapter_scales(batch: Sequence[Prepared], scales: tuple[float, ...]) -> list[Prepared]:
    return [replace(each, request=replace(each.request, adapter_scales=scales)) for each in batch]


def with_choices(batch: Sequence[Prepared], n: int) -> list[Prepared]:
    """`n` copies of each request, with consecutive seeds."""
    if len(batch) * n > MAX_CHOICES:
        raise InputError(f"a request may have {MAX_CHOICES} choices in all; lower n", "n")
    return [_choice(prepared, number) for prepared in batch for number in range(n)]


def _choice(prepared: Prepared, number: int) -> Prepared:
    options = prepared.request.options
    if options.seed == -1 or number == 0:
        return prepared
    options = options.changed({"seed": (options.seed + number) % 2**64})
    return replace(prepared, request=replace(prepared.request, options=options))
