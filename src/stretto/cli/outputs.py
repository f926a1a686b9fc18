"""The commands' side of `base/outputs.py`: the `--force` flag, and what a command reads."""

import os
from pathlib import Path

import click

from stretto.base.declarations import FilePath
from stretto.base.settings import SETTINGS

force_flag = click.option(
    "--force",
    is_flag=True,
    help="Overwrite an existing file of another kind. An input is never overwritten.",
)


def command_inputs(*models: str | os.PathLike[str] | None, outputs: tuple[str, ...]) -> list[Path]:
    """List the files that the running command may read.

    They are the local files of `models`, and every path among the command's parameters except
    those named in `outputs`. So a new flag that takes a path is protected without further code.
    """
    from stretto.store.resolve import local_files

    inputs = [path for model in models if model for path in local_files(model)]
    for name, value in click.get_current_context().params.items():
        if name in outputs or not value:
            continue
        if name in SETTINGS and isinstance(SETTINGS[name].type, FilePath):
            inputs += local_files(value)
        else:
            values = value if isinstance(value, list | tuple) else [value]
            inputs += (each for each in values if isinstance(each, Path))
    return inputs
