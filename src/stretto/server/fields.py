"""Fields that several dialects spell alike."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.chat.grammars import Constraint
from stretto.chat.thinking import Thinking
from stretto.server.body import Body
from stretto.text.grammar import gbnf_grammar, json_grammar, regex_grammar
from stretto.text.tools.form import Tool

# Other servers' samplers and constraints, with the values that switch them off.
OTHER_SAMPLERS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("lora", "stop_token_ids"), ([],)),
    **dict.fromkeys(("guided_json", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    "min_keep": (0, 1),
    "min_tokens": (0,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "grammar_lazy": (False,),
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

    def options(self, **more: Any) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in Options.names() if name in Sampling.model_fields
        } | more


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
