"""Help for a command with many flags: the everyday ones in full, and the rest by name."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

_SHOWS_ALL = "stretto.help_all"


def names_in(*groups: Callable[[Any], Any]) -> list[str]:
    names = []
    for group in groups:
        command = click.command("group")(group(lambda: None))
        names += [parameter.name for parameter in command.params if parameter.name]
    return names


def _show_all(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given:
        context.meta[_SHOWS_ALL] = True
        click.echo(context.get_help())
        context.exit()


help_all_flag = click.option(
    "--help-all",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_all,
    help="Describe every flag.",
)


def write_sections(
    context: click.Context,
    formatter: click.HelpFormatter,
    everyday: Sequence[str],
    sections: Mapping[str, Sequence[str]],
) -> None:
    parameters = context.command.get_params(context)
    left = {each.name: each for each in parameters if isinstance(each, click.Option)}
    first = (*everyday, "help_all")
    for title, names in {"Everyday": first, **sections, "Other": list(left)}.items():
        options = [left.pop(name) for name in names if name in left]
        with formatter.section(title):
            if names is first or context.meta.get(_SHOWS_ALL):
                records = (option.get_help_record(context) for option in options)
                formatter.write_dl(list(filter(None, records)))
                continue
            words = " ".join(next(s for s in each.opts if s.startswith("--")) for each in options)
            for line in textwrap.wrap(words, formatter.width - 2, break_on_hyphens=False):
                formatter.write(f"  {line}\n")
