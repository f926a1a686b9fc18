"""The one form of a chat request, and how it becomes the engine's request and a reply parser."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stretto.base.errors import InputError
from stretto.chat.thinking import Thinking
from stretto.engine.constraints import Constraints
from stretto.engine.request import Request
from stretto.server.wire import Service
from stretto.text.grammar import Lark, Matcher
from stretto.text.reply import Reply
from stretto.text.tools.form import Tool

MAX_TOOLS = 512
_LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}


@dataclass(frozen=True)
class Constraint:
    grammar: str
    field: str  # of the request, to be named if the grammar is at fault


@dataclass(frozen=True)
class Conversation:
    messages: Any  # in OpenAI's form
    options: Mapping[str, Any] = field(default_factory=dict)  # None leaves the server's default
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # or "none" or "required"
    only_tools: Sequence[str] | None = None  # the names that may be called
    parallel_calls: bool = True
    constraint: Constraint | None = None
    thinking: Thinking = field(default_factory=Thinking)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


@dataclass(frozen=True)
class Prepared:
    request: Request
    new_reply: Callable[[], Reply] = Reply


def render(service: Service, conversation: Conversation) -> tuple[str, bool]:
    """The prompt, and whether it ends in the middle of reasoning."""
    is_asked, markers = conversation.thinking.enabled is not None, service.markers
    thinking = conversation.thinking if is_asked else service.thinking
    variables: dict[str, Any] = {"enable_thinking": thinking.enabled, "thinking": thinking.enabled}
    if markers.answer:  # Such a model always reasons, at one of three levels.
        effort = "none" if thinking.enabled is False else thinking.effort
        variables["reasoning_effort"] = effort and _LEVELS.get(effort, "high")
    else:
        variables["reasoning_effort"] = service.model.chat.effort(thinking.effort)
    variables = {name: value for name, value in variables.items() if value is not None}
    if "reasoning_effort" in service.variables and thinking.enabled and thinking.effort:
        variables.setdefault("reasoning_effort", thinking.effort)
    variables = {**service.variables, **variables} if is_asked else variables | service.variables
    if len(conversation.tools) > MAX_TOOLS:
        raise InputError(f"tools: a request may have {MAX_TOOLS} tools", "tools")
    chat, tools = (
        service.model.chat,
        conversation.tools if conversation.tool_choice != "none" else (),
    )
    prompt, prefill = chat.render(
        conversation.messages, tools, {**variables, **conversation.variables}
    )
    is_constrained = conversation.constraint or conversation.tool_choice == "required"
    if prefill and is_constrained:
        raise InputError("messages: a prefilled answer cannot also follow a grammar", "messages")
    if prefill and prompt.rstrip().endswith(markers.opening):  # The template has opened it.
        is_thought = prefill.lstrip().startswith(markers.opening)
        prompt = (
            prompt.rstrip().removesuffix(markers.opening)
            if is_thought
            else f"{prompt}\n{markers.closing}\n\n"
        )
    is_open = prompt.rstrip().endswith(markers.opening) or prefill.lstrip().startswith(
        markers.opening
    )
    if is_constrained and thinking.enabled and chat.reasons and not is_open:
        prompt, is_open = f"{prompt}{markers.opening}\n", True  # The grammar would forbid it.
    return prompt + prefill, is_open and markers.closing not in prefill


def prepare(service: Service, conversation: Conversation) -> Prepared:
    """Slow for long prompts and large schemas, so call it off the event loop."""
    model, markers = service.model, service.markers
    text, is_reasoning = render(service, conversation)
    prompt, options = model.prompt(text), model.defaults.changed(conversation.options)
    requested = None if conversation.options.get("max_tokens") is None else options.max_tokens
    room = model.plan.limits.context - len(prompt)
    tools = _callable(conversation)
    terminator = service.terminator + markers.answer * (not tools and not conversation.constraint)
    closing = len(model.tokenizer.encode_continuation(terminator))
    budget, limit = service.budgets.allot(
        conversation.thinking, model.defaults.max_tokens, requested, room, closing
    )
    options = options.changed({"max_tokens": limit})

    form = model.chat.form if tools else None
    spelled = [*markers.spelled, *(form.openings + form.markers if form else ())]
    constraints = Constraints(
        model.tokenizer.controls_in(spelled),
        markers=markers,
        is_reasoning=is_reasoning,
        is_answering=markers.has_begun_answer(text),
        budget=budget,
        terminator=terminator,
    )
    if tools or conversation.constraint:
        matcher, trigger = _grammar(service, conversation, tools)
        markers = replace(markers, interruption=trigger and f"\n{trigger}")
        constraints = replace(
            constraints, matcher=matcher, trigger=trigger, markers=markers, is_call=bool(tools)
        )
    if conversation.tools and not tools:
        opening = model.tokenizer.encode_continuation(model.chat.form.openings[0])
        if len(opening) == 1 and not model.chat.form.leads_answer:
            options = options.changed({"logit_bias": {**options.logit_bias, opening[0]: -math.inf}})
    # Then nothing in it is a marker.
    is_pure = conversation.constraint and not is_reasoning and not markers.answer
    is_pure = is_pure or not (service.splits_reasoning or (markers.answer and tools))
    new_reply = partial(Reply, None if is_pure else markers, is_reasoning, form, tools)
    pinned = model.preamble(
        prompt,
        conversation.messages,
        lambda turns: render(service, replace(conversation, messages=turns))[0],
    )
    return Prepared(Request(prompt, options, constraints, pinned=pinned), new_reply)


def count_prompt(service: Service, conversation: Conversation) -> int:
    """Its tokens, even if the context cannot hold them."""
    return len(service.model.tokenizer.encode_prompt(render(service, conversation)[0]))


def prepare_raw(
    service: Service,
    prompt: str | Sequence[int],
    options: Mapping[str, Any],
    constraint: Constraint | None,
) -> Prepared:
    model = service.model
    matcher = model.grammars.compile(constraint.grammar, constraint.field) if constraint else None
    request = Request(
        model.prompt(prompt), model.defaults.changed(options), Constraints(matcher=matcher)
    )
    return Prepared(request)


def _callable(conversation: Conversation) -> list[Tool]:
    names, tools = conversation.only_tools, list(conversation.tools)
    if unknown := sorted(set(names or ()) - {tool.name for tool in tools}):
        raise InputError(
            f"tool_choice names {unknown[0]!r:.80}, which is not in tools", "tool_choice"
        )
    tools = [tool for tool in tools if names is None or tool.name in names]
    if conversation.tool_choice == "required" and not tools:
        raise InputError("tool_choice requires a call, but there are no tools", "tool_choice")
    return [] if conversation.tool_choice == "none" else tools


def _grammar(
    service: Service, conversation: Conversation, tools: list[Tool]
) -> tuple[Matcher | None, str]:
    """The matcher, and the text that sets it off if the model may choose not to call."""
    model, constraint = service.model, conversation.constraint

    def answer(lark: Lark, constraint: Constraint) -> str:
        return f"{lark.literal(service.markers.answer)} {lark.nested(constraint.grammar)}"

    def compiled(tools: Sequence[Tool], otherwise: Constraint | None = None) -> Matcher:
        lark = Lark(model.tokenizer)
        try:
            calls = model.chat.form.grammar(lark, tools, parallel=conversation.parallel_calls)
        except TypeError as error:  # such as a length that is not a number
            raise InputError(f"tools: a schema is not valid: {error}", "tools") from error
        either = f"({calls}) | {answer(lark, otherwise)}" if otherwise else calls
        return model.grammars.compile(lark.source(either), "tools")

    if conversation.tool_choice == "required":
        return compiled(tools), ""
    if constraint:
        alone = model.grammars.compile(constraint.grammar, constraint.field)
        if service.markers.answer:
            lark = Lark(model.tokenizer)
            alone = model.grammars.compile(lark.source(answer(lark, constraint)), constraint.field)
        return compiled(tools, constraint) if tools else alone, ""
    if model.chat.form.leads_answer:
        return None, ""
    # Nothing was demanded, so a schema that no grammar can express is no reason to refuse.
    with suppress(InputError):
        return compiled([tool.unordered() for tool in tools]), model.chat.form.openings[0]
    return None, ""
