"""The `stretto` command. Each command imports the engine only when it runs."""

import logging
import os
import sys
from typing import NoReturn

import click

from stretto import __version__
from stretto.base.errors import StrettoError
from stretto.bench.children import end_with_parent
from stretto.cli import (
    bench,
    calibrate,
    gate,
    gpu,
    inspect,
    manage,
    plot,
    ps,
    quality,
    run,
    serve,
    sweep,
)
from stretto.cli.flags import verbose_flag

_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130  # what a shell reports after SIGINT


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="stretto")
@verbose_flag
def stretto() -> None:
    """Run open-weight language models on your own machine.

    MODEL is a .gguf file, a Hugging Face folder, owner/repo or owner/repo:QUANT.
    """


for _command in (
    run.run,
    serve.serve,
    ps.ps,
    manage.pull,
    manage.list_,
    manage.rm,
    manage.convert,
    inspect.inspect,
    bench.bench,
    sweep.sweep,
    plot.plot,
    gate.gate,
    quality.quality,
    calibrate.calibrate,
    gpu.gpu,
):
    stretto.add_command(verbose_flag(_command))


def main() -> None:
    """Run the command line. Any error ends it with one line on stderr, unless -v is given."""
    # NumPy's BLAS would start threads that spin beside the engine's own thread pool.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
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
