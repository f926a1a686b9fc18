"""What `stretto serve` has been asked to serve, from its command line and its presets."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import InputError
from stretto.compat.flags.parser import FlagParser
from stretto.compat.flags.presets import EVERY_MODEL, Section, read_presets
from stretto.compat.flags.translate import translate
from stretto.compat.flags.translation import Translation
from stretto.config import Config
from stretto.server.settings import ServerSettings

if TYPE_CHECKING:
    from stretto.store.presets import Preset

log = logging.getLogger(__name__)

_PER_MODEL = ("pooling", "keep_alive")  # the server's settings that a preset may give one model


@dataclass(frozen=True)
class ModelFlags:
    """One section of a --models-preset file, checked."""

    source: str | None = None  # if the section names its model's file or repository itself
    flags: Mapping[str, Any] = field(default_factory=dict)
    loads_on_startup: bool | None = None


@dataclass(frozen=True)
class Launch:
    """What to serve, and how."""

    sources: Sequence[str]  # the models on the command line, as `resolve` takes them
    hf_file: str | None  # the file that --hf-file expects a single source to be
    keywords: Mapping[str, Any]  # the flags for `Config`
    server: ServerSettings
    translation: Translation  # It also collects the notices that are logged at start-up.
    presets: Mapping[str, ModelFlags] = field(default_factory=dict)
    preset: "Preset | None" = None  # of the model's name, for a replica that has only the file

    @property
    def is_single(self) -> bool:
        """Whether it serves exactly one model, which then answers to any name."""
        has_others = self.server.models_dir or any(each.source for each in self.presets.values())
        return len(self.sources) == 1 and not has_others

    @property
    def name(self) -> str:
        """The name of a single model in the API."""
        return self.server.alias or default_name(self.sources[0])


def default_name(source: str) -> str:
    """A local model is called by the last part of its path, and any other as it was named."""
    path = Path(source)
    if not path.exists():
        folder, _, quant = source.rpartition(":")
        is_folder = bool(folder) and Path(folder).is_dir()
        return f"{default_name(folder)}:{quant}" if is_folder else source
    return path.name if path.is_file() else path.resolve().name


def is_folder_of_models(source: str) -> bool:
    """Whether a MODEL is a folder with several models, and not one model in several files."""
    if not os.path.isdir(source):  # noqa: PTH112 (pathlib raises for some texts)
        return False
    from stretto.store import checkpoint, gguf_names

    children = list(Path(source).iterdir())
    names = [child.name for child in children if child.is_file()]
    if checkpoint.weight_files(names):
        return False
    if gguf_names.model_files(names):
        return not gguf_names.are_one_model(names)
    return any(Path(source).glob("*/*.gguf")) or any(Path(source).glob("*/*.safetensors"))


def source_of(model: str, hf_file: str | None) -> str:
    """Turn a repository and --hf-file into owner/repo:QUANT."""
    if not hf_file:
        return model
    from stretto.store.gguf_names import quant_of
    from stretto.store.resolve import parse

    quant = quant_of(hf_file)
    if not quant:
        raise click.UsageError(f"--hf-file must name a model's .gguf file, not {hf_file!r:.80}")
    return f"{parse(model)[0]}:{quant}"


def read_model_presets(path: Path, context: click.Context) -> dict[str, ModelFlags]:
    """Read a --models-preset file. Each section is parsed like a command line of `serve`."""
    parser = FlagParser(context.command.get_params(context))
    presets = {}
    for name, section in read_presets(path, parser).items():
        try:
            translation = translate(section.words, parser, {})
            presets[name] = _checked(translation, section, context.command)
        except (click.ClickException, InputError) as error:
            reason = error.format_message() if isinstance(error, click.ClickException) else error
            raise InputError(f"{path}, [{name}]: {reason}") from None
        for notice in translation.report():
            log.info("[%s]: %s", name, notice)
    if presets.get(EVERY_MODEL, ModelFlags()).source:
        raise InputError(f"{path}: the section [*] is for all models, and cannot name one")
    return presets


def _checked(translation: Translation, section: Section, command: click.Command) -> ModelFlags:
    words = translation.command_line()
    context = click.Context(command)
    click.Command.parse_args(command, context, words)
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }
    named = given.pop("named", None)
    hf_file = given.pop("hf_file", None)
    for name in given.keys() & {*ServerSettings.names(), "dry_run"} - {*_PER_MODEL}:
        flag = name.replace("_", "-")
        raise InputError(f"--{flag} cannot be set for one model; give it on the command line")
    per_model = {name: given.pop(name) for name in _PER_MODEL if name in given}
    server = ServerSettings().changed(per_model)
    Config.from_keywords(given)
    flags = given | {name: getattr(server, name) for name in per_model}
    return ModelFlags(named and source_of(named, hf_file), flags, section.loads_on_startup)
