"""The one way to open a model's file: through the view that hides how Ollama's files differ."""

from pathlib import Path

from stretto.compat.ollama import plain_view
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, open_model, read_outline


def open_text_model(path: Path) -> ModelFile:
    """Open the text model that `path` is a file of."""
    return plain_view(open_model(path))


def read_metadata(path: Path) -> Metadata:
    """Read a model's metadata, even if its tensors are of a type that Stretto cannot run."""
    return plain_view(read_outline(path)).metadata
