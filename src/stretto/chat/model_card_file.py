"""Reading and checking the file of a model card."""

import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stretto.base import documents
from stretto.base.documents import Count
from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.chat.model_card import SAMPLING_OPTIONS, TIERS, ModelCard

log = logging.getLogger(__name__)

_EXPECTED_KEYS = ("name", "source", "verified_at", "max_tokens")  # that every card should have

_Tokens = Annotated[Count, Field(ge=1)]


class _CardFile(documents.Document):
    """The values that a file may give for the fields of `ModelCard`."""

    max_tokens: _Tokens | None = None
    complex_problem_max_tokens: _Tokens | None = None
    hard_limit_reply_budget: Count | None = None
    reasoning_effort_tiers: dict[str, Count | None] | None = None
    sampling: dict[str, Any] | None = None
    thinking_marker: str | None = None
    thinking_terminator_hint: str | None = None


def read_card_file(path: Path) -> ModelCard:
    values = documents.read(path)
    card = ModelCard(**dict(documents.validate(_CardFile, values, str(path))))
    try:
        Options().changed(card.options())
    except InputError as error:
        raise InputError(f"{path}: in sampling, {error}", "model_card") from None

    missing = [key for key in _EXPECTED_KEYS if key not in values]
    if missing:
        log.warning("the model card %s lacks %s", path, ", ".join(missing))
    for section, known in (("sampling", SAMPLING_OPTIONS), ("reasoning_effort_tiers", TIERS)):
        for key in values.get(section) or ():
            if key not in known:
                message = "%s: %s.%.60s has no effect; the known keys are %s"
                log.warning(message, path, section, key, ", ".join(known))
    return card
