"""Pictures on their way from messages into a request's prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stretto.base.errors import InputError
from stretto.base.pacing import Pause
from stretto.engine.pictures import PromptPicture
from stretto.runtime.model import Model
from stretto.text.messages import is_picture
from stretto.text.picture_marks import mark, split_at_marks

if TYPE_CHECKING:
    from stretto.images.decoding import Picture


def read(sources: Sequence[tuple[object, str]], pause: Pause) -> "list[Picture]":
    """Check and measure pictures, each of which comes with the name of its field."""
    if not sources:
        return []
    from stretto.images.decoding import read_pictures

    return read_pictures(sources, pause)


def take_pictures(messages: Any, pause: Pause) -> "tuple[Any, list[Picture]]":
    """The messages with a mark in place of each picture, and the pictures in the marks' order.

    Whatever else is malformed stays as it is, for `plain_messages` to refuse.
    """
    if not isinstance(messages, list | tuple):
        return messages, []
    sources: list[tuple[object, str]] = []
    marked = []
    for number, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list) and any(map(is_picture, content)):
            parts = []
            for index, part in enumerate(content):
                if is_picture(part):
                    sources.append((_source(part), f"messages[{number}].content[{index}]"))
                    part = {"text": mark(len(sources) - 1)}
                parts.append(part)
            message = {**message, "content": parts}
        marked.append(message)
    return marked, read(sources, pause)


def _source(part: Mapping[str, Any]) -> object:
    """What a content part gives for its picture, in any dialect. From JSON it is never a path."""
    match part:
        case {"image_url": {"url": source}} | {"image_url": source} | {"image": source}:
            return source
        case {"source": {"data": source}} | {"source": {"url": source}}:  # Anthropic's
            return source
    return None


def encode_with_pictures(
    model: Model,
    text: str,
    pictures: "Sequence[Picture]",
    encode: Callable[[str, list[int]], list[int]],
) -> tuple[list[int], list[PromptPicture]]:
    """The ids of a prompt with marks, in which each picture's tiles have placeholder tokens.

    `encode` returns the ids that it is given, followed by those of a text.
    """
    vision = model.vision
    assert vision
    pieces = split_at_marks(text)
    if len({piece for piece in pieces if isinstance(piece, int)}) < len(pictures):
        raise InputError("the model's chat template leaves out a picture's message", "messages")
    placeholder = model.tokenizer.vocabulary.ids.get(vision.tower.placeholder_token, 0)
    ids: list[int] = []
    tiles = []
    pending = ""  # A picture's markup is tokenized together with the text that it touches.
    for piece in pieces:
        if isinstance(piece, str):
            pending += piece
            continue
        layout = vision.tower.layout(pictures[piece].size)
        for part in layout.parts:
            if isinstance(part, str):
                pending += part
                continue
            ids = encode(pending, ids)
            pending = ""
            tiles.append(vision.prompt_picture(pictures[piece], layout, part, len(ids)))
            ids += [placeholder] * (part.grid.width * part.grid.height)
    return encode(pending, ids), tiles
