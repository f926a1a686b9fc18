"""Messages in OpenAI's form, checked and reduced to what a text model can read."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from stretto.base.errors import InputError
from stretto.text.picture_marks import is_mark

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
SEEING_REMEDY = "use a vision model with its projector (--mmproj)"
# A dialect sets this key in a part that came in an earlier message than the one it is now part of.
EARLIER = "is_earlier"
# The types of content parts that are not text, in every dialect, with a word for each.
_MEDIA = {
    **dict.fromkeys(("image_url", "input_image", "image"), "picture"),
    **dict.fromkeys(("input_audio", "audio", "audio_url"), "recording"),
    **dict.fromkeys(("input_video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}


def is_media(part: Any) -> bool:
    """Whether a content part is a picture, a recording, a video or a file."""
    return (
        isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] in _MEDIA
    )


def is_picture(part: Any) -> bool:
    return is_media(part) and _MEDIA[part["type"]] == "picture"


def media_note(part: Mapping[str, Any]) -> str:
    """What the model reads in place of a part that is not text."""
    reason = "reads only text" if is_picture(part) else "cannot read it"
    return f"[A {_MEDIA[part['type']]} was left out here, because this model {reason}.]"


def plain_messages(messages: Any) -> list[Message]:
    """The messages as templates expect them: a known role, and content that is one string.

    The pictures of a model that can see have been replaced by marks. Of the media that are left,
    one in the user's newest message is refused, since the answer would depend on it. One in a
    tool's result or an earlier message becomes a note: an agent sends its history again with every
    request, so a refusal would end its session.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message", "messages")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            field = f"messages[{number}].role"
            raise InputError(f"{field} must be one of {', '.join(ROLES)}", field)
    question = _newest_question([message["role"] for message in messages])
    return [
        _plain(message, f"messages[{number}].content", refuses_media=number == question)
        for number, message in enumerate(messages)
    ]


def _newest_question(roles: Sequence[str]) -> int | None:
    """The place of the last message, if a person wrote it and it awaits an answer.

    Some agents attach a tool's picture as a user's message right after the result.
    """
    spoken = [number for number, role in enumerate(roles) if role not in ("system", "developer")]
    if len(spoken) > 1 and roles[spoken[-1]] == "assistant":
        spoken.pop()  # It is the start of the answer.
    if not spoken or roles[spoken[-1]] != "user":
        return None
    others = (roles[number] for number in reversed(spoken) if roles[number] != "user")
    return None if next(others, None) == "tool" else spoken[-1]


def _plain(message: Mapping[str, Any], field: str, *, refuses_media: bool) -> Message:
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    parts = content if isinstance(content, list) else [{"text": content}]
    plain = {key: value for key, value in message.items() if value is not None}
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    texts = [_text_of(part, field, refuses_media=refuses_media) for part in parts]
    return plain | {"role": role, "content": _joined(texts)}


def _joined(texts: Sequence[str]) -> str:
    """Two texts get a line break between them. A picture touches its neighbours, as in training."""
    pieces = list(texts[:1])
    for before, text in pairwise(texts):
        pieces += ("" if is_mark(before) or is_mark(text) else "\n", text)
    return "".join(pieces)


def _text_of(part: Any, field: str, *, refuses_media: bool) -> str:
    if is_media(part) and refuses_media and not part.get(EARLIER):
        if is_picture(part):
            problem = f"this model reads only text; leave that part out, or {SEEING_REMEDY}"
        else:
            problem = "Stretto takes no audio, video or files; leave that part out"
        raise InputError(f"{field} has a part of type {part['type']!r}, but {problem}", field)
    if is_media(part):
        return media_note(part)
    key = "refusal" if isinstance(part, Mapping) and part.get("type") == "refusal" else "text"
    if not (isinstance(part, Mapping) and isinstance(part.get(key), str)):
        raise InputError(f"{field} must be a string or a list of text parts", field)
    return str(part[key])
