"""One call of the Python API, from its prompt and keywords to the requests that answer it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from stretto.base.errors import InputError
from stretto.chat.body import validate
from stretto.chat.chat_model import ChatModel
from stretto.chat.fields import ChatFields, Constrained, Salted
from stretto.chat.prepared import (
    MAX_CHOICES,
    Prepared,
    with_adapter_scales,
    with_choices,
    with_salt,
)
from stretto.chat.results import ParsedAs


class RawCallFields(Constrained, Salted):
    """The keywords of any call, other than the sampling options."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)


class ChatCallFields(RawCallFields, ChatFields):
    """The same for a chat."""


# The keywords that this module reads. They mean what the server's fields of the same names mean.
CALL_KEYWORDS = frozenset(ChatCallFields.model_fields)


@dataclass(frozen=True)
class Call:
    """The requests for the choices of one prompt, and how their answers are parsed."""

    choices: list[Prepared]
    parsed_as: ParsedAs


def as_list(prompt: Any) -> Any:
    """Text as it is, and messages or token ids as a list."""
    if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
        raise InputError(f"a prompt cannot be of type {type(prompt).__name__}", "prompt")
    return prompt if isinstance(prompt, str) else list(prompt)


def are_messages(prompt: str | list[Any]) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


def prepare_call(
    chat: ChatModel,
    prompt: Any,
    keywords: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    is_chat: bool,
) -> Call:
    """Check and tokenize a call. `keywords` are its `CALL_KEYWORDS`, and `options` the others."""
    given = {name: value for name, value in keywords.items() if value is not None}
    parsed_as = _take_pydantic_class(given)
    for name, value in given.items():
        if isinstance(value, Integral) and not isinstance(value, bool):
            given[name] = int(value)  # NumPy's integers are not what pydantic calls strict ones.
    if isinstance(given.get("tools"), tuple):
        given["tools"] = list(given["tools"])
    if isinstance(given.get("reasoning"), bool | str):
        _take_reasoning_switch(given)
    fields: RawCallFields
    if is_chat:
        fields = chat_fields = validate(ChatCallFields, given)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = list(map(_with_picture_paths, messages))
        prepared = chat.prepare(chat_fields.conversation_of(messages, options))
        chat.model.engine.check(prepared.request)
    else:
        for name in given.keys() - RawCallFields.model_fields.keys():
            raise InputError(f"{name} needs messages, and cannot apply to a raw prompt", name)
        fields = validate(RawCallFields, given)
        (prepared,) = chat.prepare_raw([prompt], options, fields.constraint())
    constraint = fields.constraint()
    if parsed_as is None and constraint and constraint.kind == "json_schema":
        parsed_as = dict
    adapted = with_adapter_scales([prepared], fields.adapter_scales(chat.model.adapters))
    return Call(with_salt(with_choices(adapted, fields.n), fields.cache_salt), parsed_as)


def _with_picture_paths(message: Any) -> Any:
    """In Python, and only there, the text in `{"type": "image", "image": ...}` may name a file."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list):
        return message
    return {**message, "content": list(map(_with_path, content))}


def _with_path(part: Any) -> Any:
    match part:
        case {"type": "image", "image": str(name)} if name.startswith(("data:", "http:", "https:")):
            return part
        case {"type": "image", "image": str() | PathLike() as path}:
            return {"type": "image", "image": Path(path)}
    return part


def _take_pydantic_class(keywords: dict[str, Any]) -> ParsedAs:
    """Replace a pydantic class among the keywords with its schema, and return the class."""
    for name in ("response_format", "json_schema"):
        given = keywords.get(name)
        if isinstance(given, type) and issubclass(given, BaseModel):
            schema = given.model_json_schema()
            is_format = name == "response_format"
            keywords[name] = {"type": "json_schema", "schema": schema} if is_format else schema
            return given
    return None


def _take_reasoning_switch(keywords: dict[str, Any]) -> None:
    """`reasoning="on"` means in a call what `--reasoning on` means for the whole model."""
    switch = keywords.pop("reasoning")
    if switch not in (True, False, "on", "off", "auto"):
        raise InputError(f"reasoning must be on, off or auto, not {switch!r:.40}", "reasoning")
    if switch != "auto":
        keywords.setdefault(
            "thinking", {"type": "enabled" if switch in (True, "on") else "disabled"}
        )
