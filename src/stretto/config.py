"""From the keywords of `LLM`, or the flags of a command, to the checked groups of settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stretto.base.declarations import by_name
from stretto.base.options import Options
from stretto.base.settings import SETTINGS, Settings
from stretto.chat.settings import ChatSettings
from stretto.compat.keywords import ForeignSettings, ForeignValues, split_foreign
from stretto.text.turn_forms import check_given_template

# What `LLM` takes besides the options of a request.
MODEL_SETTINGS = (
    *SETTINGS.values(),
    *ChatSettings.declarations().values(),
    *ForeignSettings.declarations().values(),
)


@dataclass(frozen=True)
class Config:
    """All that a user has chosen for one model."""

    settings: Settings
    chat: ChatSettings
    sampling: Mapping[str, Any]  # only the options that were given; a model has its own defaults
    foreign: ForeignValues

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any]) -> "Config":
        """Check the keywords, each of which may be any long flag. No model is opened."""
        values = by_name(keywords, (*MODEL_SETTINGS, *Options.declarations().values()))
        values, foreign = split_foreign(values)
        sampling = _take(values, Options.names())
        Options().changed(sampling)
        chat = ChatSettings(**_take(values, ChatSettings.names()))
        if chat.default_max_tokens is not None:
            sampling["max_tokens"] = chat.default_max_tokens
        settings = Settings(**values)
        check_given_template(settings.source.chat_template)
        return Config(settings, chat, sampling, foreign)


def request_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of one call under the names of the fields of `Options`."""
    return by_name(keywords, Options.declarations().values())


def _take(values: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Remove the values with these names, and return them."""
    return {name: values.pop(name) for name in names if name in values}
