"""Fields that several dialects spell alike."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from stretto.base.errors import InputError
from stretto.base.logit_bias import parse_logit_bias
from stretto.base.options import Options
from stretto.chat.grammars import Constraint
from stretto.chat.thinking import Thinking
from stretto.server.body import Body, Neutral, NeutralRange
from stretto.text.grammar import gbnf_grammar, json_grammar, regex_grammar
from stretto.text.tools.form import Tool

# Other servers' samplers and constraints, with the values that switch them off.
OTHER_SAMPLERS: dict[str, Neutral] = {
    "adaptive_target": NeutralRange(lambda target: target < 0, suggested=-1),
    "dynatemp_range": NeutralRange(lambda spread: spread <= 0, suggested=0),
    "mirostat": NeutralRange(lambda version: version <= 0, suggested=0),
    "tfs_z": NeutralRange(lambda z: z >= 1, suggested=1),
    "min_tokens": (0,),
    "grammar_lazy": (False,),
    **dict.fromkeys(("lora", "stop_token_ids"), ([],)),
    **dict.fromkeys(("guided_json", "guided_choice", "guided_grammar", "structured_outputs"), ()),
}


class Sampling(Body):
    """`Options` checks these."""

    only_neutral: ClassVar = OTHER_SAMPLERS

    max_tokens: Any = Field(
        default=None,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", "num_predict"
        ),
    )
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    repeat_penalty: Any = Field(
        default=None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop: Any = Field(default=None, validation_alias=AliasChoices("stop", "stop_sequences"))
    ignore_eos: Any = None
    cache_prompt: Any = None
    typical_p: Any = Field(
        default=None, validation_alias=AliasChoices("typical_p", "typ_p", "typical")
    )
    top_n_sigma: Any = Field(default=None, validation_alias=AliasChoices("top_n_sigma", "nsigma"))
    xtc_probability: Any = None
    xtc_threshold: Any = None
    min_keep: Any = None
    dry_multiplier: Any = None
    dry_base: Any = None
    dry_allowed_length: Any = None
    dry_penalty_last_n: Any = None
    dry_sequence_breakers: Any = None
    samplers: Any = None

    @field_validator("dry_sequence_breakers")
    @classmethod
    def _list_in_a_string(cls, given: Any) -> Any:
        """SillyTavern sends the list as JSON text, except to llama.cpp."""
        if isinstance(given, str) and given.startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(given)
        return given

    @cached_property
    def _options(self) -> dict[str, Any]:
        """The biases are parsed here, so that all prompts and choices of a request share them."""
        names = Sampling.model_fields.keys() & Options.names()
        options = {name: getattr(self, name) for name in names}
        if self.logit_bias is not None:
            options["logit_bias"] = parse_logit_bias("logit_bias", self.logit_bias)
        return options

    def options(self, **more: Any) -> dict[str, Any]:
        return self._options | more


class Function(Body):
    without_effect = frozenset({"strict"})  # A required call always follows its schema.

    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object"}, validation_alias=AliasChoices("parameters", "input_schema")
    )

    def tool(self, prefix: str = "") -> Tool:
        return Tool(prefix + self.name, self.description, self.parameters)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


class Schema(Body):
    without_effect = frozenset({"name", "description", "strict"})
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def constraint(self, field: str) -> Constraint | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise InputError(f"{field} needs a schema", field)
        grammar = json_grammar({"type": "object"} if schema is None else schema)
        return None if self.type == "text" else Constraint(grammar, field)


class Constrained(Sampling):
    response_format: Format | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    regex: str = Field(default="", validation_alias=AliasChoices("regex", "guided_regex"))

    def constraint(self) -> Constraint | None:
        given = [
            self.response_format and self.response_format.constraint("response_format"),
            self.json_schema is not None
            and Constraint(json_grammar(self.json_schema), "json_schema"),
            self.grammar and Constraint(gbnf_grammar(self.grammar, "grammar"), "grammar"),
            self.regex and Constraint(regex_grammar(self.regex), "regex"),
        ]
        found = [each for each in given if isinstance(each, Constraint)]
        if len(found) > 1:
            raise InputError(f"give {found[0].field} or {found[1].field}, not both", found[1].field)
        return found[0] if found else None


class Effort(Body):
    without_effect = frozenset({"summary", "generate_summary"})
    effort: str | None = None


class ThinkingSwitch(Body):
    without_effect = frozenset({"display"})
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # The last is off too.
    budget_tokens: int | None = Field(default=None, ge=0)
    reply_budget: int | None = Field(default=None, ge=0)


class Reasoned(Body):
    reasoning: Effort = Effort()
    reasoning_effort: str | None = None
    thinking: ThinkingSwitch | None = None
    reasoning_budget_tokens: int = Field(
        default=-1,
        ge=-1,
        validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens"),
    )
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def asked_thinking(self, effort: str | None = None) -> Thinking:
        asked = Thinking.of_effort(self.reasoning.effort or self.reasoning_effort or effort)
        if switch := self.thinking:
            is_on = switch.type in ("enabled", "adaptive")
            asked = Thinking(is_on, asked.effort, switch.budget_tokens, switch.reply_budget)
        if self.reasoning_budget_tokens >= 0 and asked.enabled is not False:
            return replace(asked, enabled=True, budget=self.reasoning_budget_tokens)
        return asked


def text_of(content: Any, field: str) -> str:
    """A string, or the text of a list of blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    blocks: list[Any] = content if isinstance(content, list) else [None]
    for block in blocks:
        if not (isinstance(block, dict) and isinstance(block.get("text"), str)):
            kind = block.get("type") if isinstance(block, dict) else type(block).__name__
            raise InputError(f"{field} must be text; {kind!s:.40} is not supported", field)
    return "\n".join(block["text"] for block in blocks)


def required_text(item: Any, key: str, field: str) -> str:
    value = item.get(key) if isinstance(item, dict) else None
    if not isinstance(value, str):
        raise InputError(f"{field}.{key} must be a string", f"{field}.{key}")
    return value
