"""The settings that `/set` changes. Their names and values are those of the flags."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stretto.base.declarations import Setting, refuse_unknown, wrong_value
from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.chat.settings import ChatSettings
from stretto.chat.thinking import Thinking
from stretto.config import MODEL_SETTINGS

DEFAULT = "default"  # the value that undoes a change

_OF_REASONING = ("reasoning", "reasoning_effort")
SETTABLE = {
    **{name: each for name, each in Options.declarations().items() if name != "logprobs"},
    **{name: ChatSettings.declarations()[name] for name in _OF_REASONING},
}
_SWITCH = {"on": True, "true": True, "off": False, "false": False}


def setting_named(word: str) -> Setting:
    """The setting of a name or of a long flag, with or without its dashes."""
    keyword = word.lstrip("-").replace("-", "_").lower()
    known = {spelling: each for each in SETTABLE.values() for spelling in each.keywords}
    if keyword not in known and any(keyword in each.keywords for each in MODEL_SETTINGS):
        flag = keyword.replace("_", "-")
        raise InputError(f"{word} cannot change during a chat; start again with --{flag}")
    refuse_unknown([keyword], known)
    return known[keyword]


def _value_of(declared: Setting, text: str) -> Any:
    """The checked value of the text that a user typed."""
    kind = declared.type
    value: Any = text
    if kind.from_flags:
        try:
            words = shlex.split(text)
        except ValueError:
            raise wrong_value(declared.name, "words whose quotes are closed", text) from None
        value = kind.from_flags(words)
    elif kind.flag_type is bool:
        if text.lower() not in _SWITCH:
            raise wrong_value(declared.name, "on or off", text)
        value = _SWITCH[text.lower()]
    elif kind.flag_type in (int, float):
        try:
            value = kind.flag_type(text)
        except ValueError:
            value = text  # The check below says what is expected.
    return kind.check(declared.name, value)


@dataclass(frozen=True)
class Overrides:
    """The changed settings by their names, each as the text that was typed."""

    typed: Mapping[str, str] = field(default_factory=dict)

    def changed(self, word: str, text: str) -> "Overrides":
        declared = setting_named(word)
        typed = {name: each for name, each in self.typed.items() if name != declared.name}
        if text != DEFAULT:
            _value_of(declared, text)
            typed[declared.name] = text
        return Overrides(typed)

    def options(self) -> dict[str, Any]:
        return {
            name: _value_of(SETTABLE[name], text)
            for name, text in self.typed.items()
            if name not in _OF_REASONING
        }

    def thinking(self) -> Thinking:
        switch = self.typed.get("reasoning")
        if switch == "off":
            return Thinking(False)
        if "reasoning_effort" in self.typed:
            return Thinking.of_effort(self.typed["reasoning_effort"])
        return Thinking(True) if switch == "on" else Thinking()
