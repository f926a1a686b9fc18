"""A checkpoint's tensors under their GGUF names, each as pieces that are read one by one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.weights import FORMATS
from stretto.models.conversion.recipe import Recipe, Transform
from stretto.store.checkpoint import Checkpoint
from stretto.store.conversion import Output, Piece, row_slices
from stretto.store.fp8 import scheme_of, with_fp8_as_floats
from stretto.store.stored_forms import FLOATS, Indices, Joined, Mxfp4, read_bytes, with_mxfp4

T = TypeVar("T")

TOWER_TENSOR = re.compile(
    r"(model\.)?(vision_|visual|connector\.|multi_modal_projector|embed_vision)"
)
_NOT_TEXT_MODEL = re.compile(rf"{TOWER_TENSOR.pattern}|(model\.)?(audio_|embed_audio)")
# The types that a checkpoint may give the tensors with these endings. All others are floats.
_INTEGER_TYPES = {
    ".blocks": ("U8",),
    ".scales": ("U8",),
    "tid2eid.weight": ("I32", "I64"),
    "d2t": ("I32", "I64"),
}
_MXFP4_CODE_BYTES = 16  # in a block of 32 values

Source: TypeAlias = Piece | list[Piece]  # A list has one matrix for each expert.


def _by_ending(table: Mapping[str, T], name: str) -> T | None:
    """The first entry whose key is an ending of the name."""
    return next((value for ending, value in table.items() if name.endswith(ending)), None)


def outputs_of(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Output]:
    """All tensors of the GGUF file. No weights are read yet."""
    outputs = {
        name: Output([values], values.shape, "F32") for name, values in recipe.extra_tensors.items()
    }
    for name, source in _sources(checkpoint, recipe).items():
        for output_name, transform in transforms_of(recipe, name).items():
            try:
                outputs[output_name] = _output(source, transform)
            except (ValueError, IndexError):
                raise ModelError(f"{checkpoint.name}: {name} does not fit config.json") from None
    if "token_embd.weight" in outputs:
        for name in outputs.keys() & recipe.short_tables:
            outputs[name] = _filled_up(outputs[name], outputs["token_embd.weight"].shape[0])
    return outputs


def _filled_up(table: Output, rows: int) -> Output:
    """The table with copies of its first row after it, until it has so many rows."""
    first = table.pieces[0]
    missing = rows - table.shape[0]
    if missing <= 0 or not isinstance(first, Tensor) or len(table.shape) != 2:
        return table
    copies = [first.slice(0, 1)] * missing
    return replace(table, pieces=[*table.pieces, *copies], shape=(rows, table.shape[1]))


def transforms_of(recipe: Recipe, name: str) -> dict[str, Transform | None]:
    """The GGUF tensors that one source becomes, each with its transform."""
    for ending, parts in recipe.splits.items():
        if name.endswith(ending):
            stem = name.removesuffix(ending)
            return {stem + new_ending: transform for new_ending, transform in parts.items()}
    return {name: _by_ending(recipe.transforms, name)}


def constants_of(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, NDArray[np.uint64]]:
    """The integer tensors that become metadata, since a float would round them."""
    return {
        key: read_bytes(tensor).view("<u8")
        for name, tensor in checkpoint.tensors().items()
        for ending, key in recipe.constants.items()
        if name.endswith(ending) and tensor.format.name == "I64"
    }


def gguf_namer(recipe: Recipe) -> Callable[[str], str | None]:
    """A function from a checkpoint's name for a tensor to its GGUF name.

    "#" and a number mark one part. It gives "" for a tensor that is left out, and None for one
    that the text model lacks.
    """
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = architectures[recipe.named_like or recipe.architecture]
    blocks = recipe.metadata["block_count"] + 1  # The last may be an MTP block.
    usual_names = gguf.get_tensor_name_map(architecture, blocks)

    def gguf_name(stored_name: str) -> str | None:
        if _NOT_TEXT_MODEL.match(stored_name):
            return None
        name = stored_name.replace("language_model.", "").replace("model.text_model.", "model.")
        for pattern, replacement in recipe.renames.items():
            name = re.sub(pattern, replacement, name)
        if not name or name.startswith(("blk.", "=")):
            return name.removeprefix("=")
        return usual_names.get_name(name, (".weight", ".bias"))

    return gguf_name


def _renamed(checkpoint: Checkpoint, recipe: Recipe) -> Iterator[tuple[str, Piece]]:
    """Each tensor of the text model under its GGUF name."""
    gguf_name = gguf_namer(recipe)
    skipped_endings = ("rotary_emb.inv_freq", *recipe.constants)
    stored = checkpoint.tensors()
    stored = {name: tensor for name, tensor in stored.items() if not _NOT_TEXT_MODEL.match(name)}
    stored = with_fp8_as_floats(stored, scheme_of(checkpoint))
    for stored_name, tensor in with_mxfp4(stored).items():
        if stored_name.endswith(skipped_endings):
            continue
        name = gguf_name(stored_name)
        if name == "":
            continue
        if not name or 0 in tensor.shape:
            raise ModelError(
                f"{checkpoint.name} has the tensor {stored_name!r:.80}, which its family lacks"
            )
        piece: Piece = tensor
        if isinstance(tensor, Tensor):
            types = _by_ending(_INTEGER_TYPES, name) or FLOATS
            if tensor.format.name not in types:
                raise ModelError(
                    f"{checkpoint.name}: {stored_name} is {tensor.format.name}, "
                    f"not {' or '.join(types)}"
                )
            piece = Indices(tensor) if "I32" in types else tensor
        yield name, piece


def _sources(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Source]:
    """What each GGUF name is made from, with numbered parts and scales brought together."""
    whole: dict[str, Piece] = {}
    numbered: dict[str, dict[int, Piece]] = defaultdict(dict)
    for marked_name, piece in _renamed(checkpoint, recipe):
        name, _, number = marked_name.partition("#")
        if number:
            numbered[name][int(number)] = piece
        else:
            whole[name] = piece

    sources = {
        name: _from_parts(checkpoint, name, parts, _by_ending(recipe.joins, name))
        for name, parts in numbered.items()
    }
    for name, piece in whole.items():
        if not isinstance(piece, Tensor):
            sources[name] = piece
        elif name.endswith(".blocks"):
            scales = whole.get(name.replace(".blocks", ".scales"))
            if not (
                isinstance(scales, Tensor)
                and len(scales.shape) == 3
                and piece.shape == (*scales.shape, _MXFP4_CODE_BYTES)
            ):
                raise ModelError(f"{checkpoint.name} lacks the scales that fit {name}")
            sources[name] = list(map(Mxfp4, _matrices(piece), _matrices(scales)))
        elif name.endswith("_exps.weight") and len(piece.shape) == 3:
            sources[name] = [*_matrices(piece)]
        elif not name.endswith(".scales"):
            sources[name] = piece
    return sources


def _from_parts(
    checkpoint: Checkpoint, name: str, parts: Mapping[int, Piece], axis: int | None
) -> Source:
    """Numbered parts as one matrix joined along `axis`, or without one as a list of experts."""
    # Parts that lie one above the other may differ in their number of rows.
    forms = {
        (isinstance(part, Tensor), part.shape[1:] if axis == 0 else part.shape)
        for part in parts.values()
    }
    if max(parts) >= len(parts) or len(forms) > 1:
        what = "an expert" if axis is None else "a part"
        raise ModelError(f"{checkpoint.name} lacks {what} of {name}, or their shapes differ")
    in_order = [parts[number] for number in range(len(parts))]
    tensors = [part for part in in_order if isinstance(part, Tensor)]
    return Joined(tensors, axis) if axis is not None and tensors else in_order


def _matrices(tensor: Tensor) -> list[Tensor]:
    """The matrices along a tensor's first axis."""
    count = tensor.shape[0]
    return list(Stack(tensor, count, 0, tensor.rows // count))


def _output(source: Source, transform: Transform | None) -> Output:
    pieces: Sequence[Piece] = source if isinstance(source, list) else [source]
    shape = pieces[0].shape
    if transform:
        shape = transform(np.zeros(shape, np.float32)).shape
    # A transform needs a whole matrix. Any other source is cut up, to bound the memory.
    if isinstance(source, list):
        shape = (len(pieces), *shape)
    elif isinstance(source, Tensor) and not transform:
        pieces = row_slices(source)
    elif isinstance(source, Joined) and source.axis == 0 and not transform:
        pieces = [piece for part in source.parts for piece in row_slices(part)]
    if isinstance(source, Indices):
        return Output(pieces, shape, "I32", transform)
    if isinstance(pieces[0], Mxfp4):  # Its shape counts bytes.
        format = FORMATS["MXFP4"]
        columns = shape[-1] // format.size * format.length
        return Output(pieces, (*shape[:-1], columns), "MXFP4", transform)
    return Output(pieces, shape, transform=transform)
