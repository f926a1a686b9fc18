"""Marks that hold the places of pictures in a conversation, until its prompt is tokenized.

A mark is a run of digits that no user can know, like an escape (see escaping.py). So it passes
unchanged through any chat template, in any role's message, and no text can pose as a picture.
"""

import re
import secrets
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_PREFIX = "8" + "".join(secrets.choice("01234567") for _ in range(17))
_MARK = re.compile(rf"{_PREFIX}([0-9]{{7}})")


def mark(number: int) -> str:
    return f"{_PREFIX}{number:07}"


def split_at_marks(text: str) -> list[str | int]:
    """The text between the marks, and the number of each mark's picture."""
    return [int(part) if index % 2 else part for index, part in enumerate(_MARK.split(text))]


def is_mark(text: str) -> bool:
    return _MARK.fullmatch(text) is not None


def as_picture_parts(messages: Sequence[Message]) -> list[Message]:
    """The user's pictures as parts, for a template that writes its own text around those.

    Each part is followed by its mark, which `without_slots` later puts in the picture's place.
    """
    return [_as_parts(each) if each["role"] == "user" else each for each in messages]


def _as_parts(message: Message) -> Message:
    content = message["content"]
    pieces = split_at_marks(content if isinstance(content, str) else content[0]["text"])
    if len(pieces) == 1:
        return message
    parts: list[Message] = []
    for piece in pieces:
        if isinstance(piece, int):
            parts += ({"type": "image"}, {"type": "text", "text": mark(piece)})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return message | {"content": parts}


def without_slots(prompt: str, slot: str) -> str:
    """The prompt with each mark in place of the `slot` that the template wrote before it."""
    return re.sub(rf"{re.escape(slot)}(\s*)({_PREFIX}[0-9]{{7}})", r"\2\1", prompt)
