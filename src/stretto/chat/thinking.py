"""The thinking budget: how long a model may reason before it is made to answer."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from stretto.base.files import cache_folder
from stretto.formats.metadata import Metadata
from stretto.models import longest_answer

log = logging.getLogger(__name__)

TIERS = ("low", "medium", "high", "x-high", "max")
_ALIASES = {"minimal": "low", "xhigh": "x-high"}
_CARD_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
)


def read_card(model: Metadata, path: Path | None) -> Metadata:
    """The named card, or else the one in the cache folder that has the model's name."""
    if path is None:
        name = re.sub(
            r"[^a-z0-9.-]", "", re.sub(r"[ _]", "-", model.text("general.name", "").lower())
        )
        path = cache_folder() / "model_cards" / f"{name}.json"
        if not path.is_file():
            return Metadata("", {})
    from stretto.base import documents  # pydantic is slow to import.

    values = documents.load(path, dict[str, Any])
    if missing := [
        key for key in ("name", "source", "verified_at", "max_tokens") if key not in values
    ]:
        log.warning("the model card %s lacks %s", path, ", ".join(missing))
    return Metadata(str(path), values)


def card_options(card: Metadata) -> dict[str, Any]:
    sampling = card.mapping("sampling")
    options = {name.replace("repetition", "repeat"): sampling.get(name) for name in _CARD_SAMPLING}
    return options | {"max_tokens": card.get("max_tokens")}


@dataclass(frozen=True)
class Thinking:
    """What a request asks for. With `enabled` unset, the template's own habit holds."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None
    reply_budget: int | None = None

    @staticmethod
    def of_effort(effort: str | None) -> "Thinking":
        return Thinking() if effort is None else Thinking(effort != "none", effort)


@dataclass(frozen=True)
class Budgets:
    reply: int  # tokens kept for the answer; 0 never cuts reasoning short
    thinking: int  # for a request that names no tier
    tiers: Mapping[str, int]
    applies_unasked: bool = False

    @staticmethod
    def choose(architecture: str, card: Metadata, flags: Mapping[str, int | None]) -> "Budgets":
        """A flag wins over the card, and the card over the family's default."""

        def flag(name: str, otherwise: int) -> int:
            value = flags.get(name)
            return otherwise if value is None or value < 0 else value

        total = flag("max_tokens", card.integer("max_tokens", longest_answer(architecture)))
        reply = flag(
            "hard_limit_reply_budget", card.integer("hard_limit_reply_budget", 4096, least=0)
        )
        usual = flag("think_max_tokens", total - _reserve(reply, total))
        longest = max(usual, card.integer("complex_problem_max_tokens", 0) - reply)
        derived = (usual // 8, usual // 2, usual, (usual + longest) // 2, longest)
        listed = card.mapping("reasoning_effort_tiers")
        rising = accumulate(
            (listed.integer(t, n, least=0) for t, n in zip(TIERS, derived, strict=True)), max
        )
        is_capped = flags.get("think_max_tokens") is not None
        tiers = {
            tier: flag(
                f"reasoning_effort_{tier.replace('-', '_')}", min(n, usual) if is_capped else n
            )
            for tier, n in zip(TIERS, rising, strict=True)
        }
        return Budgets(
            reply, usual, tiers, is_capped or flags.get("hard_limit_reply_budget") is not None
        )

    def allot(
        self, asked: Thinking, default: int, requested: int | None, room: int, closing: int = 0
    ) -> tuple[int | None, int]:
        """The reasoning's budget, if any, and the limit on the whole answer (-1 for none).

        However little room there is, the `closing` tokens that end the reasoning must fit.
        """
        limit = default if requested is None else requested
        if not self.reply or asked.enabled is False or not (asked.enabled or self.applies_unasked):
            return None, limit
        reply = self.reply if asked.reply_budget is None else min(asked.reply_budget, self.reply)
        budget = self.thinking if asked.budget is None else min(asked.budget, self.thinking)
        if asked.budget is None and asked.effort:
            budget = self.tiers.get(_ALIASES.get(asked.effort, asked.effort), self.tiers["high"])
            if requested is None and limit >= 0 and budget > self.thinking:
                limit = max(limit, budget + reply)  # or the higher tiers could never be reached
        available = room if limit < 0 else min(limit, room)
        return max(0, min(budget, available - max(_reserve(reply, available), closing + 1))), limit


def _reserve(reply: int, total: int) -> int:
    """A reserve that would leave no room to think shrinks to half."""
    return reply if reply < total else total // 2
