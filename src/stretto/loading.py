"""From a model's name and keywords to the loaded model, for the API and the commands."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from stretto.chat.chat_model import ChatModel
from stretto.compat.loading import prepare_for_loading
from stretto.config import Config
from stretto.formats.model_file import ModelFile
from stretto.models.encoders.graphs import is_encoder
from stretto.runtime.encoder import Encoder
from stretto.runtime.host import Host
from stretto.runtime.model import Model
from stretto.store.opening import open_text_model
from stretto.store.presets import NO_PRESET, Preset
from stretto.store.resolve import resolve_with_preset

ModelName = str | os.PathLike[str]


def load_model(
    model: ModelName | ModelFile, keywords: Mapping[str, Any], host: Host | None = None
) -> Model:
    """Load a model on the given Host, or else on a new one of its own."""
    config = Config.from_keywords(keywords)
    file, preset = (model, NO_PRESET) if isinstance(model, ModelFile) else _open(model, config)
    return _model(file, preset, config, host)


def load_chat_model(model: ModelName, keywords: Mapping[str, Any]) -> ChatModel:
    """Load a model, with the defaults for its chats. The caller closes `ChatModel.model`."""
    config = Config.from_keywords(keywords)
    return _chat_model(*_open(model, config), config, None)


def load_any(
    model: ModelName,
    keywords: Mapping[str, Any],
    host: Host | None = None,
    pooling: str | None = None,
    preset: Preset | None = None,
) -> ChatModel | Encoder:
    """Load a model that generates text, or one that only embeds or reranks.

    `preset` is that of the model's name, for a caller that has resolved the name elsewhere.
    """
    config = Config.from_keywords(keywords)
    file, own_preset = _open(model, config)
    if is_encoder(file):
        return Encoder(file, config.settings, host or Host(), pooling)
    return _chat_model(file, preset or own_preset, config, host)


def _open(model: ModelName, config: Config) -> tuple[ModelFile, Preset]:
    path, preset = resolve_with_preset(model, offline=config.settings.source.offline)
    return open_text_model(path), preset


def _model(file: ModelFile, preset: Preset, config: Config, host: Host | None) -> Model:
    settings = prepare_for_loading(config.settings, config.foreign)
    return Model(file, settings, config.sampling, host or Host(), preset)


def _chat_model(file: ModelFile, preset: Preset, config: Config, host: Host | None) -> ChatModel:
    with ExitStack() as on_error:
        loaded = on_error.enter_context(closing(_model(file, preset, config, host)))
        chat = ChatModel(loaded, config.chat, config.sampling)
        on_error.pop_all()
    return chat
