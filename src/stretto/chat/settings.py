"""How a model chats where a request does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ChatSettings:
    """The defaults for reasoning and for the chat template's variables."""

    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning: str = "auto"  # or "on" or "off"
    reasoning_effort: str | None = None
    reasoning_format: str = "auto"  # "none" leaves the reasoning in the answer's text
    reasoning_budget_message: str | None = None
    model_card: Path | None = None
    think_max_tokens: int | None = None
    hard_limit_reply_budget: int | None = None
    reasoning_effort_low: int | None = None
    reasoning_effort_medium: int | None = None
    reasoning_effort_high: int | None = None
    reasoning_effort_x_high: int | None = None
    reasoning_effort_max: int | None = None
