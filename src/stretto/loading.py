"""From a model's name and keywords to the loaded model, for the API and the commands."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from stretto.chat.chat_model import ChatModel
from stretto.compat.loading import prepare_for_loading
from stretto.config import Config
from stretto.models.encoders.graphs import is_encoder
from stretto.runtime.encoder import Encoder
from stretto.runtime.host import Host
from stretto.runtime.model import Model
from stretto.store.opening import open_text_model
from stretto.store.presets import Preset
from stretto.store.resolve import resolve_with_preset

ModelName = str | os.PathLike[str]


def load_model(
    model: ModelName,
    keywords: Mapping[str, Any],
    host: Host | None = None,
    preset: Preset | None = None,
) -> Model:
    """Load a model on the given Host, or else on a new one of its own.

    `preset` is that of the model's name, for a caller that has resolved the name elsewhere.
    """
    config = Config.from_keywords(keywords)
    settings = prepare_for_loading(config.settings, config.foreign)
    path, own_preset = resolve_with_preset(model, offline=settings.source.offline)
    return Model(path, settings, config.sampling, host or Host(), preset or own_preset)


def load_chat_model(
    model: ModelName,
    keywords: Mapping[str, Any],
    preset: Preset | None = None,
    host: Host | None = None,
) -> ChatModel:
    """Load a model, with the defaults for its chats. The caller closes `ChatModel.model`."""
    config = Config.from_keywords(keywords)
    with ExitStack() as on_error:
        loaded = on_error.enter_context(closing(load_model(model, keywords, host, preset)))
        chat = ChatModel(loaded, config.chat, config.sampling)
        on_error.pop_all()
    return chat


def load_if_encoder(
    model: ModelName,
    keywords: Mapping[str, Any],
    host: Host | None = None,
    pooling: str | None = None,
) -> Encoder | None:
    """Load the model if it only embeds or reranks. For one that generates text, return None."""
    settings = Config.from_keywords(keywords).settings
    path, _ = resolve_with_preset(model, offline=settings.source.offline)
    with ExitStack() as unless_encoder:
        file = unless_encoder.enter_context(closing(open_text_model(path)))
        if not is_encoder(file):
            return None
        unless_encoder.pop_all()
    return Encoder(file, settings, host or Host(), pooling)
