"""Model cards: dflash_server's JSON files with a model's reasoning budgets and sampling."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from stretto.base import documents
from stretto.base.documents import Count
from stretto.base.errors import InputError
from stretto.base.files import cache_folder
from stretto.base.options import Options

log = logging.getLogger(__name__)

TIERS = ("low", "medium", "high", "x-high", "max")  # the efforts that have a budget of their own

# The keys of a card's `sampling`, with the options that they set.
_SAMPLING_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repeat_penalty",
}
_EXPECTED_KEYS = ("name", "source", "verified_at", "max_tokens")  # that every card should have

_Tokens = Annotated[Count, Field(ge=1)]


class ModelCard(documents.Document):
    """The keys of a card that have an effect. A key that is null counts as left out."""

    max_tokens: _Tokens | None = None
    complex_problem_max_tokens: _Tokens | None = None
    hard_limit_reply_budget: Count | None = None
    reasoning_effort_tiers: dict[str, Count | None] | None = None
    sampling: dict[str, Any] | None = None
    thinking_marker: str | None = None  # the closing one
    thinking_terminator_hint: str | None = None

    def options(self) -> dict[str, Any]:
        """The options of a request that the card sets. Those that it leaves out are None."""
        sampling = self.sampling or {}
        options = {option: sampling.get(key) for key, option in _SAMPLING_OPTIONS.items()}
        return options | {"max_tokens": self.max_tokens}


def read_card(model_name: str, path: Path | None) -> ModelCard:
    """Read the card at `path`, or else the one in the cache folder that has the model's name."""
    if path is None:
        name = re.sub(r"[ _]", "-", model_name.lower())
        path = cache_folder() / "model_cards" / f"{re.sub(r'[^a-z0-9.-]', '', name)}.json"
        if not path.is_file():
            return ModelCard()
    values = documents.read(path)
    card = documents.validate(ModelCard, values, str(path))
    try:
        Options().changed(card.options())
    except InputError as error:
        raise InputError(f"{path}: in sampling, {error}", "model_card") from None

    missing = [key for key in _EXPECTED_KEYS if key not in values]
    if missing:
        log.warning("the model card %s lacks %s", path, ", ".join(missing))
    for section, known in (("sampling", _SAMPLING_OPTIONS), ("reasoning_effort_tiers", TIERS)):
        for key in values.get(section) or ():
            if key not in known:
                message = "%s: %s.%.60s has no effect; the known keys are %s"
                log.warning(message, path, section, key, ", ".join(known))
    return card
