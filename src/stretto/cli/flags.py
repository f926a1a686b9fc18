"""The flags that commands share. Those of settings are made from the settings' declarations."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from stretto.base.declarations import Group, Setting
from stretto.base.errors import InputError
from stretto.base.lora import AdapterSettings
from stretto.base.options import Options
from stretto.base.settings import (
    FOR_GPU,
    SETTINGS,
    GpuSettings,
    LossySettings,
    MemorySettings,
    PictureSettings,
    PlacementSettings,
    PrefixCacheSettings,
    SchedulerSettings,
    SourceSettings,
    SpeculationSettings,
)
from stretto.chat.settings import ChatSettings
from stretto.compat.keywords import ForeignSettings

F = TypeVar("F", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def flag_group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine click's decorators into one, which adds their flags in this order."""

    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def flags_named(*names: str) -> Callable[[F], F]:
    """The flags of these settings of a model."""
    return _flags(SETTINGS[name] for name in names)


def flags_of(group: type[Group], without: Collection[str] = ()) -> Callable[[F], F]:
    """The flags of a group of settings."""
    return _flags(each for each in group.declarations().values() if each.name not in without)


def _flags(settings: Iterable[Setting]) -> Callable[[F], F]:
    return flag_group(*(_option(declared) for declared in settings if declared.flags))


def _option(declared: Setting) -> Callable[[Any], Any]:
    """The click option of a setting. Its value is None unless the flag is given.

    Click only converts the text. The setting's group checks the value, as it does a keyword's.
    """
    kind = declared.type
    details: dict[str, Any] = {"type": kind.flag_type, "metavar": kind.metavar}
    if not kind.metavar:
        details = {"is_flag": True, "default": None}
    elif kind.from_flags:
        details |= {"multiple": True, "callback": partial(_combine_repeated, kind.from_flags)}
    elif declared.bare is not None:
        details |= {"is_flag": False, "flag_value": declared.bare}
    return click.option(
        *declared.flags, declared.name, help=_help(declared), envvar=declared.variable, **details
    )


def _help(declared: Setting) -> str:
    """The help, with the default. One that stands for "automatic" or "off" is left to the text."""
    default = declared.default
    is_plain = isinstance(default, str | int | float) and not isinstance(default, bool)
    if is_plain and default not in (-1, 0):
        return f"{declared.help}  [default: {default}]"
    if declared.variable:
        return f"{declared.help}  [variable: {declared.variable}]"
    return declared.help


def _combine_repeated(
    combine: Callable[[Sequence[str]], Any],
    context: click.Context,
    parameter: click.Parameter,
    values: Sequence[str],
) -> Any:
    """The click callback of a flag that may be repeated."""
    try:
        return combine(values) if values else None
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def eager_flag(
    *spellings: str, action: Callable[[click.Context], None], help: str
) -> Callable[[F], F]:
    """A switch whose `action` runs before the other flags are read."""

    def callback(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
        if is_given:
            action(context)

    return click.option(
        *spellings, is_flag=True, is_eager=True, expose_value=False, callback=callback, help=help
    )


def _log_debug(context: click.Context) -> None:
    logging.getLogger("stretto").setLevel(logging.DEBUG)


def _list_devices(context: click.Context) -> None:
    from stretto.planning.devices import list_devices

    click.echo("\n".join(list_devices()))
    context.exit()


def one_model(argument: str | None, named: str | None) -> str:
    """The model that a command's argument or its `model_flag` names."""
    if (argument is None) == (named is None):
        raise click.UsageError("name one model, as the argument or with -m")
    return argument or named or ""


model_flag = click.option(
    "-m", "--model", "named", metavar="MODEL", help="Name the model here, not as the argument."
)
verbose_flag = eager_flag(
    "-v", "--verbose", action=_log_debug, help="Show a traceback with each error."
)
_list_devices_flag = eager_flag(
    "--list-devices", action=_list_devices, help="List the devices and exit."
)

# `bench`, `gate` and `gpu` take only some flags, or lists of values, so some groups are divided.
_DEVICE = ("device", "cpu_target")
_KV_FORMATS = ("cache_type_k", "cache_type_v")
_TEMPLATE = ("chat_template", "chat_template_file")

offline_flag = flags_named("offline")
device_flags = flag_group(flags_named(*_DEVICE), offline_flag, _list_devices_flag)
gpu_flags = flag_group(
    flags_named(*FOR_GPU), flags_of(GpuSettings, without=FOR_GPU), flags_of(ForeignSettings)
)
cluster_flags = flags_of(PlacementSettings, without=("threads", *_DEVICE, *FOR_GPU))
memory_flags = flags_of(MemorySettings, without=FOR_GPU)
lossy_flags = flags_of(LossySettings, without=(*_KV_FORMATS, *FOR_GPU))
draft_flags = flags_of(SpeculationSettings, without=FOR_GPU)
adapter_flags = flags_of(AdapterSettings)

# What any command that loads a model takes.
engine_flags = flag_group(
    flags_named("threads", *_KV_FORMATS),
    flags_of(SourceSettings, without=("offline", *_TEMPLATE)),
    flags_of(PictureSettings),
    flags_of(SchedulerSettings, without=("max_queue", *FOR_GPU)),
    adapter_flags,
    draft_flags,
    memory_flags,
    lossy_flags,
    device_flags,
    gpu_flags,
    cluster_flags,
)
chat_flags = flag_group(flags_named(*_TEMPLATE), flags_of(ChatSettings))
cache_flags = flag_group(flags_named("max_queue"), flags_of(PrefixCacheSettings, without=FOR_GPU))
sampling_flags = flags_of(Options)
