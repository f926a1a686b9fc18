"""Chat templates. They come from downloaded files, so they run in a sandbox, within limits."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from stretto.base.errors import InputError, StrettoError
from stretto.base.pacing import Pause, never_pause
from stretto.text.escaping import unescape
from stretto.text.sandbox import Template
from stretto.text.turn_forms import FORMS, check_given_template, form_shown_by, is_jinja
from stretto.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

REMEDY = "give one with --chat-template or --chat-template-file, or use a raw completion (--raw)"
_KEY = "tokenizer.chat_template"
_TOOL_USE_KEY = f"{_KEY}.tool_use"


def _refuse(message: Any) -> NoReturn:
    reason = unescape(str(message))[:300]
    raise InputError(f"the model's chat template refuses these messages: {reason}", "messages")


class ChatTemplate:
    """The Jinja program that writes a conversation as the model was trained to read it."""

    def __init__(self, vocabulary: Vocabulary, given: str | None = None, key: str = _KEY) -> None:
        """`given` is Jinja text or the name of a built-in form, and replaces the file's own.

        `key` says which of the file's templates this is.
        """
        check_given_template(given)
        self.vocabulary = vocabulary
        self.is_given = bool(given)
        self._tokens = {
            f"{name}_token": "" if token is None else vocabulary.tokens[token]
            for name, token in (("bos", vocabulary.bos), ("eos", vocabulary.eos))
        }
        chosen = given or vocabulary.metadata.text(key, "")
        self._inferred: str | None = None  # the form that only the vocabulary shows
        if is_jinja(chosen):
            self.source = chosen
        elif chosen.strip() in FORMS:
            self.source = FORMS[chosen.strip()].jinja()
        else:
            self._inferred = form_shown_by(vocabulary.ids, is_byte_level=vocabulary.is_byte_level)
            self.source = FORMS[self._inferred].jinja() if self._inferred else ""
        self._lack = "this model has no chat template"
        if chosen:
            self._lack = f"this model's chat template is the unknown name {chosen!r:.60}"
        if given:  # A mistake in it is reported at once, and not at the first chat.
            self._template = Template(self.source, "the given chat template")

    def for_tools(self) -> "ChatTemplate | None":
        """The file's separate template for conversations with tools, if it has one."""
        source = self.vocabulary.metadata.text(_TOOL_USE_KEY, "")
        if self.is_given or source == self.source or not is_jinja(source):
            return None
        return ChatTemplate(self.vocabulary, key=_TOOL_USE_KEY)

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            raise InputError(f"{self._lack}, so it cannot chat; {REMEDY}", "messages")
        if self._inferred:
            log.warning("%s: using %s, whose markers it has", self._lack, self._inferred)
        return Template(self.source, "the model's chat template")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        pause: Pause = never_pause,
    ) -> str:
        """The prompt to which the assistant's next turn is the continuation."""
        values = {"raise_exception": _refuse, "add_generation_prompt": True, **self._tokens}
        values |= variables or {}
        values["messages"] = messages
        if tools:
            values["tools"] = tools
            values.setdefault("xml_tools", tools)  # as SmolLM3's first template calls them
        try:
            return self._template.render(values, pause)
        except StrettoError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            _refuse(f"{type(error).__name__}: {error}")
