"""The thinking budget: how long a model may reason before it is made to answer."""

from collections.abc import Mapping
from dataclasses import dataclass

from stretto.chat.model_card import TIERS, ModelCard
from stretto.models import longest_answer

_TIER_ALIASES = {"minimal": "low", "xhigh": "x-high"}
_USUAL_REPLY_TOKENS = 4096  # as in dflash_server, whose flags and model cards these are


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
    def choose(architecture: str, card: ModelCard, flags: Mapping[str, int | None]) -> "Budgets":
        """A flag wins over the card, and the card over the family's default."""

        def flag(name: str, otherwise: int) -> int:
            value = flags.get(name)
            return otherwise if value is None or value < 0 else value

        total = flag("max_tokens", card.max_tokens or longest_answer(architecture))
        reply = _given_or(card.hard_limit_reply_budget, _USUAL_REPLY_TOKENS)
        reply = flag("hard_limit_reply_budget", reply)
        usual = flag("think_max_tokens", total - _reserve(reply, total))
        longest = max(usual, (card.complex_problem_max_tokens or 0) - reply)
        derived = (usual // 8, usual // 2, usual, (usual + longest) // 2, longest)
        listed = card.reasoning_effort_tiers or {}
        is_capped = flags.get("think_max_tokens") is not None
        tiers = {}
        budget = 0
        for tier, default in zip(TIERS, derived, strict=True):
            budget = max(budget, _given_or(listed.get(tier), default))  # No tier gets less.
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


def _given_or(value: int | None, default: int) -> int:
    return default if value is None else value


def _reserve(reply: int, total: int) -> int:
    """The tokens reserved for the reply. If those would leave no room to reason, it is half."""
    return reply if reply < total else total // 2
