"""Model cards: dflash_server's JSON files with a model's reasoning budgets and sampling."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.files import cache_folder

TIERS = ("low", "medium", "high", "x-high", "max")  # the efforts that have a budget of their own

# The keys of a card's `sampling`, with the options that they set.
SAMPLING_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repeat_penalty",
}


@dataclass(frozen=True)
class ModelCard:
    """The keys of a card that have an effect. A key that is null counts as left out."""

    max_tokens: int | None = None
    complex_problem_max_tokens: int | None = None
    hard_limit_reply_budget: int | None = None
    reasoning_effort_tiers: dict[str, int | None] | None = None
    sampling: dict[str, Any] | None = None
    thinking_marker: str | None = None  # the closing one
    thinking_terminator_hint: str | None = None

    def options(self) -> dict[str, Any]:
        """The options of a request that the card sets. Those that it leaves out are None."""
        sampling = self.sampling or {}
        options = {option: sampling.get(key) for key, option in SAMPLING_OPTIONS.items()}
        return options | {"max_tokens": self.max_tokens}


def read_card(model_name: str, path: Path | None) -> ModelCard:
    """Read the card at `path`, or else the one in the cache folder that has the model's name."""
    if path is None:
        name = re.sub(r"[ _]", "-", model_name.lower())
        path = cache_folder() / "model_cards" / f"{re.sub(r'[^a-z0-9.-]', '', name)}.json"
        if not path.is_file():
            return ModelCard()
    from stretto.chat.model_card_file import read_card_file

    return read_card_file(path)
