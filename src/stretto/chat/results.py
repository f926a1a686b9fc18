"""What the Python API returns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from stretto.base.errors import StrettoError
from stretto.chat.answers import Update
from stretto.engine.request import Completion, Logprob
from stretto.text.reply import Kind

if TYPE_CHECKING:
    from pydantic import BaseModel


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, which the caller runs and answers with a message of the role "tool"."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Answer(Completion):
    """A whole answer. `text` holds neither the reasoning nor the calls.

    `finish_reason` is "stop", "length" or "tool_calls".
    """

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # With a JSON format, the value or the pydantic object. It is None if the answer was cut short.
    parsed: Any = None
    other_choices: tuple["Answer", ...] = field(default=(), repr=False)

    @property
    def choices(self) -> list["Answer"]:
        """All `n` answers to the prompt, of which this one is the first."""
        return [self, *self.other_choices]

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, to be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True)
class AnswerPiece:
    """The next part of an answer that streams. The last one carries the whole as `completion`."""

    text: str
    reasoning: str
    tokens: list[int]
    logprobs: list[Logprob]
    index: int  # of the choice, if `n` asked for several
    completion: Answer | None


# How an answer's text becomes `Answer.parsed`: by a pydantic class, as plain JSON, or not at all.
ParsedAs: TypeAlias = "type[BaseModel] | type[dict[str, Any]] | None"


def answer_of(update: Update, parsed_as: ParsedAs) -> Answer:
    """The answer that ends with this update."""
    reply = update.reply
    completion = update.done
    is_whole = completion.finish_reason == "stop" and not (completion.stop or reply.calls)
    changes: dict[str, Any] = {
        "text": reply.text,
        "finish_reason": "tool_calls" if update.ends_in_calls else completion.finish_reason,
    }
    return Answer(
        **vars(completion) | changes,
        reasoning=reply.reasoning,
        tool_calls=[ToolCall(c.id, c.name, c.parsed) for c in reply.calls if c.is_whole],
        parsed=_parsed(reply.text, parsed_as) if parsed_as and is_whole else None,
    )


def piece_of(update: Update, parsed_as: ParsedAs) -> AnswerPiece:
    return AnswerPiece(
        text=update.text_of(Kind.TEXT),
        reasoning=update.text_of(Kind.REASONING),
        tokens=update.piece.tokens,
        logprobs=update.piece.logprobs,
        index=update.index,
        completion=answer_of(update, parsed_as) if update.piece.completion else None,
    )


def with_other_choices(choices: Sequence[Answer]) -> Answer:
    return replace(choices[0], other_choices=tuple(choices[1:]))


def _parsed(text: str, parsed_as: "type[BaseModel] | type[dict[str, Any]]") -> Any:
    from pydantic import BaseModel, ValidationError

    if not issubclass(parsed_as, BaseModel):
        return json.loads(text)
    try:
        return parsed_as.model_validate_json(text)
    except ValidationError as error:  # of a validator, which no schema can express
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the object"
        message = f"the answer is not a valid {parsed_as.__name__}: {place}: {problem['msg']}"
        raise StrettoError(message) from error
