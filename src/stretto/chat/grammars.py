"""The grammar that an answer must follow, and the check of what that grammar could not enforce."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from stretto.base.errors import InputError, StrettoError
from stretto.base.pacing import Pause, never_pause
from stretto.engine.constraints import Constraints
from stretto.runtime.model import Model
from stretto.text.gbnf import gbnf_grammar
from stretto.text.grammar import Matcher
from stretto.text.lark import Lark, json_grammar, regex_grammar
from stretto.text.reply import Markers, Reply
from stretto.text.schemas.check import violation
from stretto.text.schemas.document import Document, SchemaError
from stretto.text.schemas.shapes import ANY, outline, union
from stretto.text.schemas.simplify import shape_of
from stretto.text.tools.tool import Signature, Tool
from stretto.text.unicode import well_formed


@dataclass(frozen=True)
class Constraint:
    """A response format as the user gave it. Making one costs nothing until it is compiled."""

    kind: Literal["json_schema", "regex", "gbnf"]
    source: Any
    field: str  # of the request, which an error names

    @cached_property
    def document(self) -> Document:
        """The JSON schema, if that is its kind."""
        return Document(self.source)

    def compile(self, model: Model, pause: Pause = never_pause) -> Matcher:
        """Compile the grammar of an answer that has this format and nothing else."""
        return _compile_format(model, self, pause)[0]


def _compile_format(model: Model, constraint: Constraint, pause: Pause) -> tuple[Matcher, str]:
    """Return a response format's matcher, and the source of its grammar."""
    field = constraint.field
    if constraint.kind != "json_schema":
        is_regex = constraint.kind == "regex"
        source = well_formed(constraint.source)
        grammar = regex_grammar(source) if is_regex else gbnf_grammar(source, field, pause)
        return model.grammars.compile(grammar, field), grammar
    try:
        shape = shape_of(constraint.document)
    except SchemaError as error:
        raise InputError(f"the schema in {field} is not valid: {error}", field) from None
    # A schema that is too large for llguidance is relaxed further. The final check covers the rest.
    for relaxed in (shape, union(tuple(map(outline, shape)))):
        with suppress(InputError):
            grammar = json_grammar(relaxed)
            return model.grammars.compile(grammar, field, from_schemas=True), grammar
    grammar = json_grammar(ANY)
    return model.grammars.compile(grammar, field), grammar


def with_grammar(
    constraints: Constraints,
    model: Model,
    constraint: Constraint | None,
    tools: Sequence[Tool],
    *,
    must_call: bool,
    parallel_calls: bool,
    pause: Pause = never_pause,
) -> Constraints:
    """Add the grammar of a request's tools and response format to its constraints."""
    markers = constraints.markers
    assert markers is not None
    compiler = _AnswerCompiler(model, markers.header, parallel_calls)
    if constraint and not must_call:
        matcher = compiler.allow_format(constraint, pause)
        if not tools:
            return replace(constraints, matcher=matcher)

    is_optional = not (must_call or constraint)
    signatures = [_signature(tool, is_optional=is_optional) for tool in tools]
    strict_names = {tool.name for tool in tools if tool.strict}
    if not is_optional:
        matcher = compiler.compile_relaxing(signatures, strict_names)
        return replace(constraints, matcher=matcher, is_call=True)

    # The model may answer in text, so the grammar starts only when it has begun a call.
    form = model.chat.form
    constraints = replace(constraints, is_call=True)
    try:
        matcher = compiler.compile_relaxing(signatures, strict_names)
    except InputError:  # This model cannot have a grammar. Strict calls are still checked.
        return constraints
    if not form.leads_answer:
        markers = replace(markers, interruption=f"\n{form.openings[0]}")
    triggers = tuple(form.triggers([tool.name for tool in tools]))
    return replace(constraints, matcher=matcher, triggers=triggers, markers=markers)


def _signature(tool: Tool, *, is_optional: bool) -> Signature:
    """Decide what the grammar holds a tool's calls to. `is_optional` is `tool_choice: auto`."""
    is_enforced = tool.strict or not is_optional
    try:
        signature = tool.signature()
    except SchemaError as error:
        if not is_enforced:  # Nothing was demanded, so a faulty schema is no reason to refuse.
            return Signature(tool.name)
        message = f"the schema of the tool {tool.name!r} in tools is not valid: {error}"
        raise InputError(message, "tools") from None
    return signature if is_enforced else signature.in_any_order()


class _AnswerCompiler:
    """Compiles the grammar of an answer that is tool calls, or else has a response format."""

    def __init__(self, model: Model, answer_header: str, parallel_calls: bool) -> None:
        self._model = model
        self._answer_header = answer_header  # what the model writes before any text
        self._parallel_calls = parallel_calls
        self._format_grammar = ""
        self._from_schemas = True

    def allow_format(self, constraint: Constraint, pause: Pause) -> Matcher:
        """Let an answer have this format in place of calls. Return the format's own matcher."""
        matcher, self._format_grammar = _compile_format(self._model, constraint, pause)
        self._from_schemas = constraint.kind == "json_schema"
        return self._compile([], constraint.field) if self._answer_header else matcher

    def compile_relaxing(self, tools: list[Signature], strict_names: set[str]) -> Matcher:
        """Compile these tools' calls, and relax as few tools as llguidance's limits allow."""
        with suppress(InputError):
            return self._compile(tools)
        tools = [self._alone(tool) for tool in tools]

        # If they are too large together, free some: strict tools last, and the largest first.
        def priority(index: int) -> tuple[bool, int]:
            tool = tools[index]
            return tool.name in strict_names, -len(self._source([tool]))

        order = sorted(range(len(tools)), key=priority)
        freed = 0
        while freed < len(tools):
            with suppress(InputError):
                return self._compile(tools)
            freed = 2 * freed or 1
            for index in order[:freed]:
                tools[index] = Signature(tools[index].name)
        return self._compile(tools)

    def _alone(self, tool: Signature) -> Signature:
        """Relax one tool until its own grammar compiles."""
        for relaxed in (tool, tool.names_only()):
            with suppress(InputError):
                self._model.grammars.compile(self._source([relaxed]), "tools", from_schemas=True)
                return relaxed
        return Signature(tool.name)

    def _compile(self, tools: Sequence[Signature], field: str = "tools") -> Matcher:
        source = self._source(tools, self._format_grammar)
        return self._model.grammars.compile(source, field, from_schemas=self._from_schemas)

    def _source(self, tools: Sequence[Signature], format_grammar: str = "") -> str:
        lark = Lark(self._model.tokenizer)
        answers = []
        if tools:
            answers.append(
                self._model.chat.form.grammar(lark, tools, parallel=self._parallel_calls)
            )
        if format_grammar:
            answers.append(f"{lark.literal(self._answer_header)} {lark.nested(format_grammar)}")
        return lark.source(" | ".join(answers))


def check_reply(
    reply: Reply,
    constraint: Constraint | None,
    tools: Sequence[Tool],
    markers: Markers | None = None,
) -> None:
    """Raise if a finished answer breaks its response format's schema, or a strict tool's.

    A slow pattern can make this take seconds, so call it off the event loop.
    """
    strict_tools = {tool.name: tool for tool in tools if tool.strict}
    for call in reply.calls:
        if call.name not in strict_tools:
            continue
        problem: str | None = "its arguments are not a whole JSON object"
        if call.is_whole:
            problem = violation(strict_tools[call.name].document, call.parsed)
        if problem:
            raise StrettoError(
                f"the model's call of the strict tool {call.name!r} breaks its schema: {problem}"
            )

    if reply.calls or not constraint or constraint.kind != "json_schema":
        return
    texts = [reply.text]
    if markers:  # The reasoning stays in the text if the client asked for that.
        texts.append(reply.text.partition(markers.header or markers.closing)[2])
    for text in texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):  # The client's own stop string has cut it short.
            continue
        if problem := violation(constraint.document, value):
            raise StrettoError(
                f"the model's answer breaks the schema in {constraint.field}: {problem}"
            )
        return
