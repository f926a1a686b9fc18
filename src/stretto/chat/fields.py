"""Request fields that several HTTP dialects and the Python API spell alike."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from stretto.base.errors import InputError
from stretto.base.logit_bias import parse_logit_bias
from stretto.base.lora import SCALE
from stretto.base.options import Options
from stretto.chat.body import Body, Neutral, NeutralRange
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint
from stretto.chat.thinking import Thinking
from stretto.engine.adapters import Adapters, Scales
from stretto.text.messages import is_media, media_note
from stretto.text.tools.tool import Tool

# Other servers' samplers and constraints, with the values that switch them off.
OTHER_SAMPLERS: dict[str, Neutral] = {
    "adaptive_target": NeutralRange(lambda target: target < 0, suggested=-1),
    "dynatemp_range": NeutralRange(lambda spread: spread <= 0, suggested=0),
    "mirostat": NeutralRange(lambda version: version <= 0, suggested=0),
    "tfs_z": NeutralRange(lambda z: z >= 1, suggested=1),
    "min_tokens": (0,),
    "grammar_lazy": (False,),
    "stop_token_ids": ([],),
    **dict.fromkeys(("guided_json", "guided_choice", "guided_grammar", "structured_outputs"), ()),
}


class Sampling(Body):
    """The sampling options, under all their spellings. `Options` checks their values."""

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
    """A tool that the client runs, with the JSON schema of its arguments."""

    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object"}, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False

    def tool(self, prefix: str = "") -> Tool:
        return Tool(prefix + self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    """A function as OpenAI's chat completions wrap it."""

    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    """The subset of the tools that may, or must, be called."""

    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


class Schema(Body):
    """A JSON schema with OpenAI's fields around it."""

    without_effect = frozenset({"name", "description", "strict"})
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class Format(Schema):
    """A response format: plain text, any JSON object, or a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def constraint(self, field: str) -> Constraint | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise InputError(f"{field} needs a schema", field)
        if self.type == "text":
            return None
        return Constraint("json_schema", {"type": "object"} if schema is None else schema, field)


class Constrained(Body):
    """The fields that hold an answer to a format. A request may give one of them."""

    response_format: Format | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str = ""
    regex: str = Field(default="", validation_alias=AliasChoices("regex", "guided_regex"))

    def constraint(self) -> Constraint | None:
        found: list[Constraint] = []
        if self.response_format:
            found += filter(None, [self.response_format.constraint("response_format")])
        if self.json_schema is not None:
            found.append(Constraint("json_schema", self.json_schema, "json_schema"))
        if self.grammar:
            found.append(Constraint("gbnf", self.grammar, "grammar"))
        if self.regex:
            found.append(Constraint("regex", self.regex, "regex"))
        if len(found) > 1:
            raise InputError(f"give {found[0].field} or {found[1].field}, not both", found[1].field)
        return found[0] if found else None


class Effort(Body):
    """OpenAI's `reasoning` object."""

    without_effect = frozenset({"summary", "generate_summary"})
    effort: str | None = None


class ThinkingSwitch(Body):
    """Anthropic's `thinking` object."""

    without_effect = frozenset({"display"})
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # The last is off too.
    budget_tokens: int | None = Field(default=None, ge=0)
    reply_budget: int | None = Field(default=None, ge=0)


class Reasoned(Body):
    """The fields that switch reasoning on or off and limit it, in every dialect's spelling."""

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
        """What these fields ask for. `effort` applies where they name none."""
        asked = Thinking.of_effort(self.reasoning.effort or self.reasoning_effort or effort)
        switch = self.thinking
        if switch:
            is_on = switch.type in ("enabled", "adaptive")
            asked = Thinking(is_on, asked.effort, switch.budget_tokens, switch.reply_budget)
        if self.reasoning_budget_tokens >= 0 and asked.enabled is not False:
            return replace(asked, enabled=True, budget=self.reasoning_budget_tokens)
        return asked


class AdapterScale(Body):
    """One adapter and its scale. A client may send back all that `/lora-adapters` has listed."""

    without_effect = frozenset({"name", "path", "task_name", "prompt_prefix"})
    id: int
    scale: float = Field(ge=SCALE.minimum, le=SCALE.maximum)


class Salted(Body):
    """A request that shares cached prefixes only with those of the same salt and adapters."""

    cache_salt: str = Field(default="", max_length=1024)
    lora: str | list[AdapterScale] = Field(default_factory=list)

    def adapter_scales(self, adapters: Adapters) -> Scales:
        """The scales that `lora` gives. As in llama.cpp, an empty list leaves the defaults."""
        if not self.lora:
            return ()
        if isinstance(self.lora, str):
            return adapters.alone(self.lora)
        return adapters.scales((each.id, each.scale) for each in self.lora)


class AllowedChoice(Body):
    """A `tool_choice` that narrows the tools which may be called."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(Constrained, Reasoned):
    """What OpenAI's chat completions ask of an answer, besides its sampling."""

    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_format: str = "auto"

    def conversation_of(self, messages: list[Any], options: Mapping[str, Any]) -> Conversation:
        tool_choice, only_tools = self._tool_choice()
        names_one_tool = isinstance(self.tool_choice, FunctionTool)
        return Conversation(
            list(map(_with_reasoning_content, messages)),
            options,
            [tool.function.tool() for tool in self.tools],
            tool_choice=tool_choice,
            only_tools=only_tools,
            parallel_calls=self.parallel_tool_calls and not names_one_tool,
            constraint=self.constraint(),
            thinking=self.asked_thinking(),
            variables=self.chat_template_kwargs,
            splits_reasoning=self.reasoning_format != "none",
        )

    def _tool_choice(self) -> tuple[str, list[str] | None]:
        """Whether to call, and the names that may be called."""
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return "required", [choice.function.name]
        if isinstance(choice, AllowedChoice):
            field = "tool_choice.allowed_tools.tools.function"
            allowed = choice.allowed_tools
            names = [required_text(each.get("function"), "name", field) for each in allowed.tools]
            return allowed.mode, names
        return choice, None


def _with_reasoning_content(message: Any) -> Any:
    """Earlier reasoning may come under either of the names that an answer gives it."""
    if isinstance(message, dict) and isinstance(message.get("reasoning"), str):
        return {"reasoning_content": message["reasoning"]} | message
    return message


def text_of(content: Any, field: str) -> str:
    """A string, or the text of a list of blocks. A picture among them becomes a note."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    blocks: list[Any] = content if isinstance(content, list) else [None]
    for block in blocks:
        if is_media(block):
            texts.append(media_note(block))
        elif isinstance(block, dict) and isinstance(block.get("text"), str):
            texts.append(block["text"])
        else:
            kind = block.get("type") if isinstance(block, dict) else type(block).__name__
            raise InputError(f"{field} must be text; {kind!s:.40} is not supported", field)
    return "\n".join(texts)


def parts_of(content: Any, field: str) -> list[Any]:
    """A string or a list of blocks as content parts. Pictures and other media stay as they are."""
    if not isinstance(content, list):
        return [{"text": text_of(content, field)}]
    return [part if is_media(part) else {"text": text_of([part], field)} for part in content]


def required_text(item: Any, key: str, field: str) -> str:
    """The string that an object of the request must have under `key`."""
    value = item.get(key) if isinstance(item, dict) else None
    if not isinstance(value, str):
        raise InputError(f"{field}.{key} must be a string", f"{field}.{key}")
    return value
