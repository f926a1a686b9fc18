"""A GGUF file as the source of a conversion. Its names and keys stay as they are."""

import math
from pathlib import Path

from stretto.base.errors import ModelError
from stretto.compat.ollama import plain_view
from stretto.formats.blocks import FloatFormat
from stretto.formats.model_file import INDICES, Stack, Tensor, open_model
from stretto.models import architecture, is_drafter_architecture
from stretto.quantisers.mixes import is_quantisable
from stretto.store.conversion import Conversion, Output, row_slices


def from_gguf(path: Path, name: str | None = None) -> Conversion:
    """Open a model or a drafter. Which tensors may be quantised is known only for our families."""
    file = open_model(path)
    kind = file.metadata.text("general.type", "model")
    if kind != "model":
        raise ModelError(f"{path} is no model, but a file of the type {kind!r:.40}")
    view = plain_view(file)
    is_drafter = is_drafter_architecture(view.metadata.text("general.architecture"))
    if not is_drafter:
        architecture(view)
    in_text_model = {(tensor.file, tensor.offset) for tensor in view.tensors.values()}
    outputs = {
        tensor.name: _output(tensor, (tensor.file, tensor.offset) in in_text_model)
        for tensor in file.tensors.values()
    }
    stated = file.metadata.text("general.architecture")
    return Conversion(name or path.name, stated, {}, outputs, is_drafter, source=file)


def _output(tensor: Tensor, is_in_text_model: bool) -> Output:
    format = tensor.format
    if format.has_matrix_scale:  # Its scale is not written, so it cannot be copied.
        is_kept = False
    elif format == INDICES or format.name == "MXFP4" or not is_in_text_model:
        is_kept = True
    else:
        is_kept = isinstance(format, FloatFormat) and not is_quantisable(tensor.name, tensor.shape)
    # No piece spans two experts, since each has an importance and a scale of its own.
    count = math.prod(tensor.shape[:-2]) if is_in_text_model else 1
    matrices = Stack(tensor, count, 0, tensor.rows // count)
    pieces = [piece for matrix in matrices for piece in row_slices(matrix)]
    return Output(pieces, tensor.shape, format.name if is_kept else None)
