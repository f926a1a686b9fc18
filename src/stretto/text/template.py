"""Chat templates. They come from downloaded files, so they run in a sandbox, within limits."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from stretto.base.errors import InputError, StrettoError
from stretto.text.sandbox import Template
from stretto.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _refuse(message: str) -> NoReturn:
    raise InputError(
        f"the model's chat template refuses these messages: {message!s:.300}", "messages"
    )


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, source: str | None = None) -> None:
        """A `source` replaces the model's own template."""
        own = vocabulary.metadata.text("tokenizer.chat_template", "")
        self.source = _CHATML if source == "chatml" else source or own
        self._tokens = {
            f"{name}_token": "" if token is None else vocabulary.tokens[token]
            for name, token in (("bos", vocabulary.bos), ("eos", vocabulary.eos))
        }
        if source:
            self._template = Template(self.source, "the given chat template")

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            log.warning("this model has no chat template: using ChatML")
        return Template(self.source or _CHATML, "the model's chat template")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt to which the assistant's next turn is the continuation."""
        variables = {"add_generation_prompt": True, **(variables or {})}
        variables |= {"messages": plain_messages(messages)} | ({"tools": tools} if tools else {})
        try:
            return self._template.render({"raise_exception": _refuse, **self._tokens, **variables})
        except StrettoError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            _refuse(f"{type(error).__name__}: {error}")


def plain_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages as templates expect them: a known role, and content that is one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message", "messages")
    return [_plain(message, f"messages[{n}]") for n, message in enumerate(messages)]


def _plain(message: Any, field: str) -> dict[str, Any]:
    roles = ("system", "developer", "user", "assistant", "tool")
    if not isinstance(message, Mapping) or message.get("role") not in roles:
        raise InputError(f"{field}.role must be one of {', '.join(roles)}", f"{field}.role")
    role = "system" if message["role"] == "developer" else message["role"]
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    if content is None and role in ("assistant", "tool"):
        parts = []
    for part in parts:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise InputError(f"{field}.content must be text: no image or audio", f"{field}.content")
    given = {k: v for k, v in message.items() if v is not None and (v or k != "tool_calls")}
    return {**given, "role": role, "content": "\n".join(part["text"] for part in parts)}
