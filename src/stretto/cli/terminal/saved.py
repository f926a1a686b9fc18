"""Saved conversations: a JSON file with the messages in OpenAI's form."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from stretto.base import documents
from stretto.base.documents import Document, Version
from stretto.base.errors import InputError
from stretto.base.outputs import FileKind
from stretto.cli.terminal.overrides import Overrides
from stretto.cli.terminal.session import Session

VERSION = Version("conversation_version", 1)
MAX_BYTES = 256 << 20
_KIND = FileKind("a saved conversation", json_keys=(VERSION.key, "messages"))


class _Url(Document):
    url: str = Field(pattern="^data:")


class _Part(Document):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _Url | None = None


class _Message(Document):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Part]
    reasoning_content: str | None = None


class _File(Document):
    model: str = ""
    settings: dict[str, str] = Field(default_factory=dict)  # as they were given to /set
    messages: list[_Message]


@dataclass(frozen=True)
class Origin:
    """The file that holds an earlier state of a conversation, as it was when it was last used."""

    path: Path
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> "Origin":
        status = path.stat()
        return Origin(path.resolve(), status.st_size, status.st_mtime_ns)


def save(session: Session, path: Path, origin: Origin | None, *, force: bool) -> Origin:
    """Write the conversation. It replaces only its `origin`, or with `force` a conversation."""
    if os.path.lexists(path) and not (path.is_file() and Origin.of(path) == origin):
        if not (path.is_file() and _KIND.matches(path)):
            raise InputError(f"{path} exists and is not {_KIND.name}; choose another name")
        if not force:
            raise InputError(
                f"{path} holds another conversation; choose another name, or use /save --force"
            )
    data = {
        VERSION.key: VERSION.newest,
        "model": session.name,
        "settings": dict(session.overrides.typed),
        "messages": session.with_system(session.messages),
    }
    try:
        documents.write_json(path, data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return Origin.of(path)


def load(session: Session, path: Path) -> tuple[Origin, str]:
    """Replace the conversation with a file's. Returns the model that it was saved with, too."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file")
    file = documents.load(path, _File, version=VERSION, max_bytes=MAX_BYTES)
    overrides = Overrides()
    try:
        for name, text in file.settings.items():
            overrides = overrides.changed(name, text)
        session.chat.defaults.changed(overrides.options())
    except InputError as error:
        raise InputError(f"{path}: in settings, {error}") from None
    for number, message in enumerate(file.messages):
        parts = message.content if isinstance(message.content, list) else []
        if any(getattr(part, part.type) is None for part in parts):
            raise InputError(f"{path}: a part of messages[{number}] lacks its text or picture")
        if message.role == "system" and (number > 0 or not isinstance(message.content, str)):
            raise InputError(f"{path}: a system message must be the first one, and plain text")
        if session.is_raw and (message.role == "system" or parts):
            raise InputError(f"{path} has a system prompt or a picture, which --raw cannot use")

    origin = Origin.of(path)
    messages = [message.model_dump(exclude_none=True) for message in file.messages]
    has_system = bool(messages) and messages[0]["role"] == "system"
    session.system = messages.pop(0)["content"] if has_system else ""
    session.messages = messages
    session.overrides = overrides
    return origin, file.model
