"""Flags that commands share, in llama.cpp's spelling. `Settings` and `Options` check them."""

import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from stretto.base.declarations import Group, Setting
from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.base.settings import (
    FOR_GPU,
    SETTINGS,
    LossySettings,
    MemorySettings,
    PlacementSettings,
    PrefixCacheSettings,
    SchedulerSettings,
    SpeculationSettings,
)
from stretto.chat.settings import ChatSettings
from stretto.compat.keywords import ForeignSettings

F = TypeVar("F", bound=Callable[..., Any])


def flag_group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _option(declared: Setting) -> Callable[[Any], Any]:
    """The click option of a setting. Its value is None unless the flag is given."""
    help = declared.help
    is_switch = declared.type.flag_type is bool
    is_collection = isinstance(declared.default, tuple | dict)
    # The help text explains a default that stands for "automatic" or "off".
    if not is_switch and declared.default not in (None, -1, 0) and not is_collection:
        help += f"  [default: {declared.default}]"
    details: dict[str, Any] = {"type": declared.type.flag_type, "metavar": declared.type.metavar}
    if is_switch:
        details = {"is_flag": True, "default": None}
    elif combine := declared.type.from_flags:
        details |= {"multiple": True, "callback": partial(_combine_repeated, combine)}
    elif declared.bare is not None:
        details |= {"is_flag": False, "flag_value": declared.bare}
    return click.option(*declared.flags, declared.name, help=help, **details)


def flags_named(*names: str) -> Callable[[Any], Any]:
    """The flags of these settings."""
    return flag_group(*(_option(SETTINGS[name]) for name in names))


def flags_of(group: type[Group], without: Collection[str] = ()) -> Callable[[Any], Any]:
    """The flags of a group of settings."""
    chosen = [each for each in group.declarations().values() if each.name not in without]
    return flag_group(*(_option(each) for each in chosen if each.flags))


def _be_verbose(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.getLogger("stretto").setLevel(logging.DEBUG)


def _combine_repeated(combine: Callable[[Any], Any], *click_arguments: Any) -> Any:
    """The click callback of a flag that may be repeated."""
    _context, _parameter, values = click_arguments
    try:
        return combine(values) if values else None
    except InputError as error:
        raise click.BadParameter(str(error)) from None


verbose_flag = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_be_verbose,
    help="Show a traceback with each error.",
)
offline_flag: Callable[[Any], Any] = flags_named("offline")
model_flag = click.option(
    "-m", "--model", "named", metavar="MODEL", help="In place of the argument."
)


def _list_devices(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given:
        from stretto.planning.devices import list_devices

        click.echo("\n".join(list_devices()))
        context.exit()


list_devices_flag = click.option(
    "--list-devices",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_devices,
    help="List the devices and exit.",
)

# `bench`, `gate` and `gpu` take only some of the flags, so these divide the groups further.
_DEVICE = ("device", "cpu_target", "offline")
_KV_FORMATS = ("cache_type_k", "cache_type_v")
device_flags = flag_group(flags_named(*_DEVICE), list_devices_flag)
gpu_flags = flag_group(flags_named(*FOR_GPU), flags_of(ForeignSettings))
cluster_flags = flags_of(PlacementSettings, without=("threads", *_DEVICE, *FOR_GPU))
memory_flags = flags_of(MemorySettings)
lossy_flags = flags_of(LossySettings, without=_KV_FORMATS)
draft_flags = flags_of(SpeculationSettings)
engine_flags = flag_group(
    flags_named("threads"),
    flags_of(SchedulerSettings, without=("max_queue", *FOR_GPU)),
    flags_named(*_KV_FORMATS),
    draft_flags,
    memory_flags,
    lossy_flags,
    device_flags,
    gpu_flags,
    cluster_flags,
)
chat_flags = flag_group(flags_named("chat_template", "chat_template_file"), flags_of(ChatSettings))
cache_flags = flag_group(flags_named("max_queue"), flags_of(PrefixCacheSettings))
sampling_flags = flags_of(Options)


def one_model(argument: str | None, named: str | None) -> str:
    if (argument is None) == (named is None):
        raise click.UsageError("name one model, as the argument or with -m")
    return argument or named or ""


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
