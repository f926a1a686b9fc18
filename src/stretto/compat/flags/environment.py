"""Reads other servers' environment variables as flags."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import click

from stretto.compat.flags.parser import Argument, FlagParser
from stretto.compat.flags.rows import Variable
from stretto.compat.flags.substitution import unset_in
from stretto.compat.flags.table import VISIBLE_DEVICES

_ON = ("1", "on", "true", "enabled")
_OFF = ("0", "off", "false", "disabled")


def read_environment(
    environment: Mapping[str, str], rows: Sequence[Variable], parser: FlagParser
) -> tuple[list[Argument], dict[str, str]]:
    """Return the flags that the variables stand for, and the ignored variables with the reason."""
    unmatched = dict(environment)
    arguments: list[Argument] = []
    ignored = {}
    for row in rows:
        for name in [name for name in unmatched if _matches(row, name)]:
            value = unmatched.pop(name).strip()
            flag = row.flag or _flag_named_like(name, parser)
            if flag == VISIBLE_DEVICES:  # An empty value counts here: it hides every GPU.
                arguments.append(Argument(flag, value, name))
            elif not flag:
                ignored[name] = row.note
            elif value:
                arguments += _with_flag_value(Argument(flag, value, name), row, parser)
    return arguments, ignored


def _matches(row: Variable, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in row.patterns.split())


def _flag_named_like(name: str, parser: FlagParser) -> str:
    """llama-server names most variables after their flags: LLAMA_ARG_CTX_SIZE is --ctx-size."""
    flag = name.replace("LLAMA_ARG_", "--").replace("_", "-").lower()
    return flag if name.startswith("LLAMA_ARG_") and parser.knows(flag) else ""


def _with_flag_value(argument: Argument, row: Variable, parser: FlagParser) -> list[Argument]:
    """Translate a variable's value. For a switch that is off, there may be no flag to give."""
    flag = argument.flag
    variable = argument.origin
    word = argument.text.lower()
    is_switch = not parser.row(flag).metavar
    choices = (*_ON, *_OFF) if is_switch else row.values
    if not choices or unset_in(argument.value):
        return [argument]
    if word not in choices:
        raise click.UsageError(f"{variable} must be one of {', '.join(choices)}, not {word!r:.40}")
    if row.values:
        return [Argument(flag, row.values[word], variable)]
    if word in _ON:
        return [Argument(flag, None, variable)]
    opposite = f"--no-{flag[2:]}"
    return [Argument(opposite, None, variable)] if parser.knows(opposite) else []
