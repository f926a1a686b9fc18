"""--help for a command with many flags, in one section for each group of settings."""

import textwrap
from collections.abc import Sequence
from typing import Any

import click

from stretto.base.lora import AdapterSettings
from stretto.base.options import Options
from stretto.base.settings import (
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
from stretto.cli.flags import eager_flag
from stretto.compat.keywords import ForeignSettings
from stretto.server.settings import ServerSettings

# The names of the parameters under each title.
_SECTIONS = {
    "Server": ServerSettings.names(),
    "Model and chat": [
        *SourceSettings.names(),
        *AdapterSettings.names(),
        *PictureSettings.names(),
        *ChatSettings.names(),
    ],
    "Sampling": Options.names(),
    "Context, batching and prefix cache": SchedulerSettings.names() + PrefixCacheSettings.names(),
    "Speculative decoding": SpeculationSettings.names(),
    "Memory and experts": MemorySettings.names(),
    "Lossy approximations": LossySettings.names(),
    "Devices": [*PlacementSettings.names(), "list_devices"],
    "GPU execution": GpuSettings.names() + ForeignSettings.names(),
}
_DESCRIBES_ALL = "stretto.help_all"  # a key of the click context's `meta`


class SectionedCommand(click.Command):
    """A command whose help lists its own flags first, and then the settings by section.

    With `everyday`, only those settings are described and the rest are just named, unless the user
    asks for `help_all_flag`.
    """

    def __init__(self, *arguments: Any, everyday: Sequence[str] = (), **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._everyday = everyday

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = self.get_params(context)
        options = {each.name: each for each in parameters if isinstance(each, click.Option)}
        first = [options.pop(name) for name in self._everyday]
        sections = {
            title: [options.pop(name) for name in names if name in options]
            for title, names in _SECTIONS.items()
        }
        with formatter.section("Options"):
            _describe([*first, *options.values()], context, formatter)
        describes_all = not self._everyday or context.meta.get(_DESCRIBES_ALL)
        for title, section in sections.items():
            if not section:
                continue
            with formatter.section(title):
                if describes_all:
                    _describe(section, context, formatter)
                else:
                    _name(section, formatter)


def _describe(
    options: list[click.Option], context: click.Context, formatter: click.HelpFormatter
) -> None:
    records = [option.get_help_record(context) for option in options]
    formatter.write_dl([record for record in records if record])


def _name(options: list[click.Option], formatter: click.HelpFormatter) -> None:
    """List the first long flag of each option."""
    flags = [next(flag for flag in option.opts if flag.startswith("--")) for option in options]
    for line in textwrap.wrap(" ".join(flags), formatter.width - 2, break_on_hyphens=False):
        formatter.write(f"  {line}\n")


def _describe_all(context: click.Context) -> None:
    context.meta[_DESCRIBES_ALL] = True
    click.echo(context.get_help())
    context.exit()


help_all_flag = eager_flag("--help-all", action=_describe_all, help="Describe every flag and exit.")
