"""Other servers' environment variables, read as flags."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import click

from stretto.cli.migration.launch import unset_in
from stretto.cli.migration.rows import Variable
from stretto.cli.migration.words import Given, Grammar

VISIBLE = "--visible"
_ON, _OFF = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")


def read_environment(
    environment: Mapping[str, str], rows: Sequence[Variable], grammar: Grammar
) -> tuple[list[Given], dict[str, str]]:
    """The flags that it stands for, and the variables without effect, with the reason."""
    left, flags, idle = dict(environment), list[Given](), {}
    for row in rows:
        patterns = row.names.split()
        for name in [name for name in left if any(fnmatchcase(name, p) for p in patterns)]:
            value, flag = left.pop(name).strip(), row.flag or _spelled(name, grammar)
            if flag == VISIBLE:
                flags.append(Given(flag, value, name))
            elif not flag:
                idle[name] = row.note
            elif value:
                flags += _as_flag(Given(flag, value, name), row, grammar)
    return flags, idle


def _spelled(name: str, grammar: Grammar) -> str:
    """llama-server names most of its variables after their flags."""
    flag = name.replace("LLAMA_ARG_", "--").replace("_", "-").lower()
    return flag if name.startswith("LLAMA_ARG_") and grammar.knows(flag) else ""


def _as_flag(given: Given, row: Variable, grammar: Grammar) -> Iterator[Given]:
    flag, word, name = given.flag, (given.value or "").lower(), given.origin
    is_switch = not grammar.row(flag).value
    choices = (*_ON, *_OFF) if is_switch else row.values
    if not choices or unset_in(given.value):
        yield given
    elif word not in choices:
        raise click.UsageError(f"{name} must be one of {', '.join(choices)}, not {word!r:.40}")
    elif row.values:
        yield Given(flag, row.values[word], name)
    elif word in _ON:
        yield Given(flag, None, name)
    elif grammar.knows(opposite := f"--no-{flag[2:]}"):
        yield Given(opposite, None, name)
