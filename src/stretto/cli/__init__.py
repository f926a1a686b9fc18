"""The `stretto` command. A command is imported when it is named, and the engine when it runs."""

import logging
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from stretto import __version__
from stretto.base.errors import StrettoError
from stretto.bench.children import end_with_parent
from stretto.cli.flags import verbose_flag

_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130  # what a shell reports after SIGINT

# Each command's module and function.
_COMMANDS = {
    "run": "run.run",
    "serve": "serve.serve",
    "ps": "ps.ps",
    "pull": "manage.pull",
    "list": "manage.list_",
    "rm": "manage.rm",
    "convert": "convert.convert",
    "inspect": "inspect.inspect",
    "bench": "bench.bench",
    "sweep": "sweep.sweep",
    "plot": "plot.plot",
    "gate": "gate.gate",
    "quality": "quality.quality",
    "calibrate": "calibrate.calibrate",
    "tune": "tune.tune",
    "gpu": "gpu.gpu",
}


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, context: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        # For a misspelt name, click suggests the nearest of the commands that it holds.
        for each in [name] if name in _COMMANDS else _COMMANDS:
            if each not in self.commands:
                module, _, function = _COMMANDS[each].partition(".")
                command = getattr(import_module(f"stretto.cli.{module}"), function)
                self.add_command(verbose_flag(command))
        return self.commands.get(name)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="stretto")
@verbose_flag
def stretto() -> None:
    """Run open-weight language models on your own machine.

    MODEL is a .gguf file, a Hugging Face folder, owner/repo or owner/repo:QUANT.
    """


def main() -> None:
    """Run the command line. Any error ends it with one line on stderr, unless -v is given."""
    # NumPy's BLAS would start threads that spin beside the engine's own thread pool.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # It would search every package.
    end_with_parent()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    log = logging.getLogger("stretto")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        sys.exit(stretto(prog_name="stretto", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_USAGE_STATUS)
    except click.Abort:
        sys.exit(_INTERRUPTED_STATUS)
    except click.ClickException as error:
        _fail(f"{error.format_message()} (see --help)", _USAGE_STATUS)
    except Exception as error:
        if log.isEnabledFor(logging.DEBUG):
            raise
        if isinstance(error, StrettoError | OSError):
            _fail(str(error))
        _fail(f"{error!r} (--verbose shows where)")


def _fail(message: str, status: int = 1) -> NoReturn:
    line = "".join(char if char.isprintable() else " " for char in message)
    click.echo(f"stretto: {line}", err=True)
    sys.exit(status)
