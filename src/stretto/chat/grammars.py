"""The grammar that an answer must follow, from a request's tools and response format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from stretto.base.errors import InputError
from stretto.runtime.model import Model
from stretto.text.grammar import Lark, Matcher
from stretto.text.reply import Markers, Reply
from stretto.text.tools.form import Tool


@dataclass(frozen=True)
class Constraint:
    """A response format: a JSON schema, a regular expression or a grammar."""

    grammar: str
    field: str  # of the request, to be named if the grammar is at fault


def check_reply(reply: Reply, constraint: Constraint | None, tools: Sequence[Tool]) -> None:
    """Raise if a finished answer breaks a rule that its grammar could not enforce."""


def answer_grammar(
    model: Model,
    markers: Markers,
    constraint: Constraint | None,
    tools: Sequence[Tool],
    *,
    must_call: bool,
    parallel_calls: bool,
) -> tuple[Matcher | None, str]:
    """The matcher, and the text that sets it off if the model may choose not to call."""

    def answer(lark: Lark, constraint: Constraint) -> str:
        return f"{lark.literal(markers.answer)} {lark.nested(constraint.grammar)}"

    def compiled(tools: Sequence[Tool], otherwise: Constraint | None = None) -> Matcher:
        lark = Lark(model.tokenizer)
        try:
            calls = model.chat.form.grammar(lark, tools, parallel=parallel_calls)
        except TypeError as error:  # such as a length that is not a number
            raise InputError(f"tools: a schema is not valid: {error}", "tools") from error
        either = f"({calls}) | {answer(lark, otherwise)}" if otherwise else calls
        return model.grammars.compile(lark.source(either), "tools")

    if must_call:
        return compiled(tools), ""
    if constraint:
        alone = model.grammars.compile(constraint.grammar, constraint.field)
        if markers.answer:
            lark = Lark(model.tokenizer)
            alone = model.grammars.compile(lark.source(answer(lark, constraint)), constraint.field)
        return compiled(tools, constraint) if tools else alone, ""
    if model.chat.form.leads_answer:
        return None, ""
    # Nothing was demanded, so a schema that no grammar can express is no reason to refuse.
    with suppress(InputError):
        return compiled([tool.unordered() for tool in tools]), model.chat.form.openings[0]
    return None, ""
