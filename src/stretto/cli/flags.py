"""Flags that commands share, in llama.cpp's spelling. `Settings` and `Options` check them."""

import logging
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click

from stretto.base.declarations import Group, Setting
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
    # The help text explains a default that stands for "automatic" or "off".
    if not is_switch and declared.default not in (None, -1, 0, ()):
        help += f"  [default: {declared.default}]"
    details: dict[str, Any] = {"type": declared.type.flag_type, "metavar": declared.type.metavar}
    if is_switch:
        details = {"is_flag": True, "default": None}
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


def _flag(spellings: str, name: str, type: Any, help: str, **more: Any) -> Callable[[Any], Any]:
    default = getattr(Options, name, None)
    shown = f"  [default: {default}]" if default not in (None, -1, (), 0) else ""
    metavar = {int: "N", float: "X"}.get(type, more.pop("metavar", None))
    if "flag_value" not in more:  # With a default, click would insist on a value.
        more["default"] = None
    return click.option(
        *spellings.split(),
        name,
        type=type,
        metavar=metavar,
        help=help + shown,
        **more,
    )


def _be_verbose(context: click.Context, parameter: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.getLogger("stretto").setLevel(logging.DEBUG)


def _biases(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    matches = [re.fullmatch(r"(\d+)([+-](?:inf|\d*\.?\d+))", each) for each in given]
    if None in matches:
        raise click.BadParameter("write a token id and its bias, as in 15043+1 or 15043-inf")
    return {int(match[1]): float(match[2]) for match in matches if match} or None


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
sampling_flags = flag_group(
    _flag("-n --n-predict --predict --max-tokens", "max_tokens", int, "Tokens in an answer."),
    _flag("--temp --temperature", "temperature", float, "0 always takes the best token."),
    _flag("--top-k", "top_k", int, "Keep this many tokens; 0 keeps all."),
    _flag("--top-p", "top_p", float, "Keep this much probability."),
    _flag("--min-p", "min_p", float, "Keep tokens this likely beside the best."),
    _flag("-s --seed", "seed", int, "Default: a new one for each answer."),
    _flag("--repeat-penalty", "repeat_penalty", float, "Divides the logits of recent tokens."),
    _flag("--repeat-last-n", "repeat_last_n", int, "How many tokens are recent."),
    _flag("--presence-penalty", "presence_penalty", float, "For tokens that the answer has."),
    _flag("--frequency-penalty", "frequency_penalty", float, "For each time that it has them."),
    _flag(
        "-l --logit-bias",
        "logit_bias",
        str,
        "Repeatable.",
        metavar="ID+X",
        multiple=True,
        callback=_biases,
    ),
    _flag("--ignore-eos", "ignore_eos", bool, "Never end the turn.", is_flag=True),
)


def one_model(argument: str | None, named: str | None) -> str:
    if (argument is None) == (named is None):
        raise click.UsageError("name one model, as the argument or with -m")
    return argument or named or ""


EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
