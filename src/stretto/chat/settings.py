"""How a model chats where a request does not say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.declarations import (
    Choice,
    ExistingFile,
    Group,
    Integer,
    Parsed,
    Text,
    setting,
    wrong_value,
)


def _template_variables(name: str, value: Any) -> dict[str, Any]:
    """Take a mapping, or the JSON text of one."""
    try:
        variables = json.loads(value or "{}") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        variables = None
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise wrong_value(name, 'a JSON object, as in {"enable_thinking": false}', value)
    return dict(variables)


def _effort_budget(effort: str) -> Any:
    help = f"Maximum tokens of reasoning for a request whose effort is {effort}."
    return setting(None, Integer(0), f"--reasoning-effort-{effort}", help)


@dataclass(frozen=True)
class ChatSettings(Group):
    """The defaults for reasoning and for the chat template's variables."""

    chat_template_kwargs: Mapping[str, Any] = setting(
        {},
        Parsed(_template_variables, "JSON", "Mapping[str, Any] | str"),
        "--chat-template-kwargs",
        "Variables for the chat template, as a JSON object.",
    )
    reasoning: str = setting(
        "auto",
        Choice("auto", "on", "off"),
        "-rea --reasoning",
        "Whether the model reasons before it answers, unless a request says otherwise.",
    )
    reasoning_effort: str | None = setting(
        None,
        Text("LEVEL"),
        "--reasoning-effort",
        "The effort that the chat template is given, unless a request names its own.",
    )
    reasoning_format: str = setting(
        "auto",
        Choice("auto", "deepseek", "none"),
        "--reasoning-format",
        "With none, reasoning stays in the answer's text. Otherwise it is returned separately.",
    )
    reasoning_budget_message: str | None = setting(
        None,
        Text(),
        "--reasoning-budget-message",
        "The text that ends the reasoning when its budget is spent.",
    )
    model_card: Path | None = setting(
        None,
        ExistingFile(),
        "--model-card",
        "A JSON file with the model's reasoning budgets and sampling defaults.",
    )
    default_max_tokens: int | None = setting(
        None,
        Integer(0),
        "--default-max-tokens",
        "Maximum tokens in an answer, unless a request sets its own limit. It overrides -n.",
    )
    think_max_tokens: int | None = setting(
        None,
        Integer(0),
        "--think-max-tokens",
        "Maximum tokens of reasoning, also for a request that does not ask for reasoning.",
    )
    hard_limit_reply_budget: int | None = setting(
        None,
        Integer(0),
        "--hard-limit-reply-budget",
        "Tokens to reserve for the answer after the reasoning. With 0, reasoning is never cut.",
    )
    reasoning_effort_low: int | None = _effort_budget("low")
    reasoning_effort_medium: int | None = _effort_budget("medium")
    reasoning_effort_high: int | None = _effort_budget("high")
    reasoning_effort_x_high: int | None = _effort_budget("x-high")
    reasoning_effort_max: int | None = _effort_budget("max")
