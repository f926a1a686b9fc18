"""`stretto pull`, `list`, `rm` and `convert`: the models on disk."""

import logging
from pathlib import Path

import click

from stretto.base.errors import InputError
from stretto.base.files import human_size
from stretto.cli.flags import offline_flag

log = logging.getLogger(__name__)


@click.command()
@click.argument("model")
def pull(model: str) -> None:
    """Download MODEL, convert it if need be, and print its path."""
    from stretto.formats.model_file import open_model
    from stretto.store.resolve import resolve

    click.echo(open_model(resolve(model)).path)


@click.command("list")
def list_() -> None:
    """Show the downloaded and converted models."""
    from stretto.store import library

    entries = library.entries()
    width = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        click.echo(f"{entry.name:{width}}  {human_size(entry.size):>9}  {entry.path}")
    if not entries:
        log.info("no models yet; `stretto pull owner/repo` fetches one")


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
def rm(models: tuple[str, ...]) -> None:
    """Delete models from the cache: one quantisation with :QUANT, or else all."""
    from stretto.store import library
    from stretto.store.resolve import parse

    for model in models:
        log.info("removed %s (%s)", model, human_size(library.remove(*parse(model))))


@click.command()
@click.argument("source")
@click.option("-o", "--outfile", required=True, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--type", "--outtype", metavar="TYPE", help="Q8_0 (default), Q4_0, F16, BF16 or F32.")
@offline_flag
def convert(source: str, outfile: Path, type: str | None, offline: bool | None) -> None:
    """Convert the safetensors of SOURCE, a folder or owner/repo, to a GGUF file."""
    from stretto.store import convert as converter
    from stretto.store.resolve import open_checkpoint, parse

    source, quant = parse(source)
    chosen = converter.check_type(type or quant or converter.DEFAULT_TYPE)
    if quant and quant != chosen:
        raise InputError(f":{quant} and --type {chosen} disagree; give one of them")
    with open_checkpoint(source, offline=bool(offline)) as checkpoint:
        converter.convert(checkpoint, outfile, chosen)
    log.info("wrote %s (%s)", outfile, human_size(outfile.stat().st_size))
