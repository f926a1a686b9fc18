"""`stretto pull`, `list` and `rm`: the commands for models on disk."""

import logging
from pathlib import Path

import click

from stretto.base.errors import ModelError
from stretto.base.files import human_size

log = logging.getLogger(__name__)


@click.command()
@click.argument("model")
def pull(model: str) -> None:
    """Download MODEL with its projector, convert it if need be, and print its path."""
    from stretto.planning.drafting import drafter_advice
    from stretto.store.opening import open_text_model
    from stretto.store.resolve import resolve

    file = open_text_model(resolve(model))
    _add_projector(file.path)
    click.echo(file.path)
    if advice := drafter_advice(model, file):
        log.info("%s", advice)


def _add_projector(path: Path) -> None:
    """A model that was downloaded without its projector gets it now, if the hub can be reached."""
    from stretto.store import library
    from stretto.store.downloads import add_projector

    for entry in library.entries():
        if entry.path == path and not Path(entry.source).is_absolute():
            try:
                add_projector(entry)
            except ModelError as error:
                log.warning("the model's projector cannot be fetched: %s", error)


@click.command("list")
def list_() -> None:
    """Show the models that open without a download.

    They are Stretto's own, and those that Ollama, LM Studio, llama.cpp and the Hugging Face cache
    hold. The latter are used where they lie.
    """
    from stretto.store.listing import all_models

    models = all_models()
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        owner = f"  ({model.owner})" if model.owner else ""
        line = f"{model.name:{width}}  {human_size(model.size):>9}  {model.path}{owner}"
        click.echo(line if line.isprintable() else ascii(line))
    if not models:
        log.info("there are no models yet; `stretto pull owner/repo` downloads one")


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
def rm(models: tuple[str, ...]) -> None:
    """Delete models from the cache.

    With :QUANT, only that quantisation of the model is deleted, and otherwise all of them are.
    If any name is not in the cache, nothing is deleted. Another program's model is never deleted.
    """
    from stretto.store import library
    from stretto.store.resolve import parse

    folders = {model: _own_folder(model) for model in models}
    for model, folder in folders.items():
        if folder.exists():  # An earlier name may have included this one.
            freed = library.remove(*parse(model))
            log.info("removed %s (%s)", model, human_size(freed))


def _own_folder(model: str) -> Path:
    """The folder in Stretto's cache that a name means. The error for another's model says whose."""
    from stretto.store import library
    from stretto.store.hub_names import hub_name
    from stretto.store.listing import owner_of
    from stretto.store.resolve import OLLAMA, parse

    owner = owner_of(model)
    on_hub = hub_name(model)
    if on_hub and on_hub.file and not owner:
        raise ModelError("name the model to delete as `stretto list` does, and not by a file's URL")
    refusal = ModelError(f"{model} belongs to {owner}, and Stretto only reads it; delete it there")
    if owner == OLLAMA:
        raise refusal
    try:
        return library.folder_to_remove(*parse(model))
    except ModelError:
        if owner:
            raise refusal from None
        raise
