"""The thinking budget: how long a model may reason before it is made to answer."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.files import cache_folder
from stretto.formats.metadata import Metadata
from stretto.models import longest_answer

log = logging.getLogger(__name__)

TIERS = ("low", "medium", "high", "x-high", "max")  # the efforts that have a budget of their own
_TIER_ALIASES = {"minimal": "low", "xhigh": "x-high"}
_USUAL_REPLY_TOKENS = 4096  # as in dflash_server, whose flags and model cards these are
# The keys of a card's `sampling`, with the options that they set.
_CARD_SAMPLING = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "repetition_penalty": "repeat_penalty",
}
_CARD_KEYS = ("name", "source", "verified_at", "max_tokens")  # that every card should have


def read_card(model: Metadata, path: Path | None) -> Metadata:
    """The named model card, or else the one in the cache folder that has the model's name."""
    if path is None:
        name = re.sub(r"[ _]", "-", model.text("general.name", "").lower())
        path = cache_folder() / "model_cards" / f"{re.sub(r'[^a-z0-9.-]', '', name)}.json"
        if not path.is_file():
            return Metadata("", {})
    from stretto.base import documents  # pydantic is slow to import.

    values = documents.load(path, dict[str, Any])
    missing = [key for key in _CARD_KEYS if key not in values]
    if missing:
        log.warning("the model card %s lacks %s", path, ", ".join(missing))
    return Metadata(str(path), values)


def card_options(card: Metadata) -> dict[str, Any]:
    """The sampling options that a model card sets. Those that it leaves out are None."""
    sampling = card.mapping("sampling")
    options = {option: sampling.get(key) for key, option in _CARD_SAMPLING.items()}
    return options | {"max_tokens": card.get("max_tokens")}


@dataclass(frozen=True)
class Thinking:
    """The reasoning that a request asks for. With `enabled` unset, the template decides."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # tokens of reasoning
    reply_budget: int | None = None  # tokens to reserve for the answer after it

    @staticmethod
    def of_effort(effort: str | None) -> "Thinking":
        return Thinking() if effort is None else Thinking(effort != "none", effort)


@dataclass(frozen=True)
class Budgets:
    """A model's limits on reasoning, in tokens."""

    reply: int  # reserved for the answer; with 0, reasoning is never cut short
    thinking: int  # for a request that names no effort
    tiers: Mapping[str, int]  # for each effort
    applies_unasked: bool = False  # whether a request that is silent on reasoning has a budget

    @staticmethod
    def choose(architecture: str, card: Metadata, flags: Mapping[str, int | None]) -> "Budgets":
        """A flag wins over the card, and the card over the family's default."""

        def flag(name: str, otherwise: int) -> int:
            value = flags.get(name)
            return otherwise if value is None or value < 0 else value

        total = flag("max_tokens", card.integer("max_tokens", longest_answer(architecture)))
        reply = card.integer("hard_limit_reply_budget", _USUAL_REPLY_TOKENS, least=0)
        reply = flag("hard_limit_reply_budget", reply)
        usual = flag("think_max_tokens", total - _reserve(reply, total))
        longest = max(usual, card.integer("complex_problem_max_tokens", 0) - reply)
        derived = (usual // 8, usual // 2, usual, (usual + longest) // 2, longest)
        listed = card.mapping("reasoning_effort_tiers")
        is_capped = flags.get("think_max_tokens") is not None
        tiers = {}
        budget = 0
        for tier, default in zip(TIERS, derived, strict=True):
            budget = max(budget, listed.integer(tier, default, least=0))  # No tier gets less.
            capped = min(budget, usual) if is_capped else budget
            tiers[tier] = flag(f"reasoning_effort_{tier.replace('-', '_')}", capped)
        applies_unasked = is_capped or flags.get("hard_limit_reply_budget") is not None
        return Budgets(reply, usual, tiers, applies_unasked)

    def allot(
        self, asked: Thinking, default: int, requested: int | None, room: int, closing: int = 0
    ) -> tuple[int | None, int]:
        """A request's budget for reasoning, if it has one, and its `max_tokens` (-1 for none).

        `default` and `requested` are the model's and the request's `max_tokens`, and `room` is
        what the context leaves. The `closing` tokens that end the reasoning must always fit.
        """
        limit = default if requested is None else requested
        has_budget = self.applies_unasked if asked.enabled is None else asked.enabled
        if not (self.reply and has_budget):
            return None, limit
        reply = self.reply if asked.reply_budget is None else min(asked.reply_budget, self.reply)
        if asked.budget is not None:
            budget = min(asked.budget, self.thinking)
        elif asked.effort:
            tier = _TIER_ALIASES.get(asked.effort, asked.effort)
            budget = self.tiers.get(tier, self.tiers["high"])
        else:
            budget = self.thinking
        if requested is None and limit >= 0 and budget > self.thinking:
            limit = max(limit, budget + reply)  # The higher tiers could not be reached otherwise.
        available = room if limit < 0 else min(limit, room)
        reserved = max(_reserve(reply, available), closing + 1)
        return max(0, min(budget, available - reserved)), limit


def _reserve(reply: int, total: int) -> int:
    """The tokens reserved for the reply. If those would leave no room to reason, it is half."""
    return reply if reply < total else total // 2
