"""A checkpoint's tensors under their GGUF names, each as pieces that are encoded one by one."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.model_file import Stack, Tensor
from stretto.formats.weights import FORMATS
from stretto.store.checkpoint import Checkpoint
from stretto.store.recipes.recipe import Change, Recipe, Values
from stretto.store.stored_forms import FLOATS, Fp8, Indices, Joined, Mxfp4, read_bytes, with_scales

_VALUES_AT_A_TIME = 1 << 18  # which fit a core's cache
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_|visual|audio_|multi_modal_projector|embed_(vision|audio))"
)
_TYPES = {".blocks": ("U8",), ".scales": ("U8",), "tid2eid.weight": ("I32", "I64")}
_KEPT_EXACT = re.compile(r"_inp\b|_inp_shexp|conv1d|norm|_ape\b|hc_\w*fn|(?<!\.weight)$")


Piece: TypeAlias = Tensor | Mxfp4 | Fp8 | Indices | Joined | Values
Source: TypeAlias = Piece | list[Piece]


@dataclass(frozen=True)
class Output:
    pieces: Sequence[Piece]
    shape: tuple[int, ...]
    type: str
    change: Change | None = None  # of each piece

    def encode(self, piece: Piece) -> bytes:
        values = piece if isinstance(piece, np.ndarray) else piece.values()
        values = self.change(values) if self.change else values
        if isinstance(piece, Mxfp4 | Indices):
            return values.tobytes()
        with np.errstate(all="ignore"):
            floats = np.ascontiguousarray(values, np.float32)
            return gguf.quantize(floats, gguf.GGMLQuantizationType[self.type]).tobytes()


def outputs_of(checkpoint: Checkpoint, recipe: Recipe, type: str) -> dict[str, Output]:
    outputs = {name: Output([values], values.shape, "F32") for name, values in recipe.extra.items()}
    for name, source in _sources(checkpoint, recipe).items():
        ending = next((ending for ending in recipe.splits if name.endswith(ending)), "")
        own = next((c for ending, c in recipe.changes.items() if name.endswith(ending)), None)
        for new, change in recipe.splits.get(ending, {"": own}).items():
            whole = name.removesuffix(ending) + new
            try:
                outputs[whole] = _output(whole, source, type, change)
            except (ValueError, IndexError):
                raise ModelError(f"{checkpoint.name}: {name} does not fit config.json") from None
    return outputs


def constants_of(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, NDArray[np.uint64]]:
    """The tensors that become metadata, since a float would round them."""
    return {
        key: read_bytes(tensor).view("<u8")
        for name, tensor in checkpoint.tensors().items()
        for ending, key in recipe.constants.items()
        if name.endswith(ending) and tensor.format.name == "I64"
    }


def _named(checkpoint: Checkpoint, recipe: Recipe) -> Iterator[tuple[str, Piece]]:
    """Each tensor of the text model under its GGUF name, where a number may follow a "#"."""
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    blocks = recipe.metadata["block_count"] + 1  # The last may be a drafter's.
    like = recipe.drafts_like or recipe.named_like or recipe.architecture
    names = gguf.get_tensor_name_map(architectures[like], blocks)
    for stored, tensor in with_scales(checkpoint.tensors()).items():
        if _NOT_TEXT.match(stored) or stored.endswith(("rotary_emb.inv_freq", *recipe.constants)):
            continue
        name: str | None = stored.replace("language_model.", "")
        for pattern, replacement in recipe.renames.items():
            name = re.sub(pattern, replacement, name or "")
        if not name:
            continue
        if not name.startswith(("blk.", "=")):
            name = names.get_name(name, (".weight", ".bias"))
        if not (name and all(tensor.shape)):
            raise ModelError(
                f"{checkpoint.name} has the tensor {stored!r:.80}, which its family lacks"
            )
        kinds = next((k for ending, k in _TYPES.items() if name.endswith(ending)), FLOATS)
        if isinstance(tensor, Tensor) and tensor.format.name not in kinds:
            raise ModelError(
                f"{tensor.path}: {stored} is {tensor.format.name}, not {' or '.join(kinds)}"
            )
        piece = Indices(tensor) if isinstance(tensor, Tensor) and "I32" in kinds else tensor
        yield name.removeprefix("="), piece


def _sources(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Source]:
    """By GGUF name: a tensor, or one matrix for each expert."""
    found: dict[str, Piece] = {}
    numbered: dict[str, dict[int, Piece]] = defaultdict(dict)
    for whole, piece in _named(checkpoint, recipe):
        name, _, number = whole.partition("#")
        if number:
            numbered[name][int(number)] = piece
        else:
            found[name] = piece

    sources: dict[str, Source] = {}
    for name, parts in numbered.items():
        axis = next((axis for ending, axis in recipe.joins.items() if name.endswith(ending)), None)
        kinds = {(type(each), each.shape[axis == 0 :]) for each in parts.values()}
        if max(parts) >= len(parts) or len(kinds) > 1:
            what = "an expert" if axis is None else "a part"
            raise ModelError(f"{checkpoint.name} lacks {what} of {name}, or their shapes differ")
        listed = [parts[number] for number in range(len(parts))]
        plain = [each for each in listed if isinstance(each, Tensor)]
        sources[name] = Joined(plain, axis) if axis is not None and plain else listed
    for name, tensor in found.items():
        if not isinstance(tensor, Tensor):
            sources[name] = tensor
        elif name.endswith(".blocks"):
            scales = found.get(name.replace(".blocks", ".scales"))
            if not (
                isinstance(scales, Tensor)
                and len(scales.shape) == 3
                and tensor.shape == (*scales.shape, 16)
            ):
                raise ModelError(f"{checkpoint.name} lacks the scales that fit {name}")
            sources[name] = list(map(Mxfp4, _matrices(tensor), _matrices(scales)))
        elif not name.endswith(".scales"):
            is_stack = name.endswith("_exps.weight") and len(tensor.shape) == 3
            sources[name] = [*_matrices(tensor)] if is_stack else tensor
    return sources


def _matrices(tensor: Tensor) -> list[Tensor]:
    return list(Stack(tensor, tensor.shape[0], 0, tensor.rows // tensor.shape[0]))


def _slices(tensor: Tensor) -> list[Piece]:
    rows, total = max(1, _VALUES_AT_A_TIME // tensor.columns), tensor.rows
    return [tensor.slice(at, min(rows, total - at)) for at in range(0, total, rows)]


def _output(name: str, source: Source, type: str, change: Change | None) -> Output:
    pieces = source if isinstance(source, list) else [source]
    shape = change(np.zeros(pieces[0].shape, np.float32)).shape if change else pieces[0].shape
    if isinstance(source, list):
        shape = (len(pieces), *shape)
    elif isinstance(source, Tensor) and not change:
        pieces = _slices(source)
    elif isinstance(source, Joined) and not (change or source.axis):
        pieces = [piece for part in source.parts for piece in _slices(part)]
    if isinstance(source, Indices):
        return Output(pieces, shape, "I32")
    if isinstance(pieces[0], Mxfp4):
        format = FORMATS["MXFP4"]
        return Output(
            pieces, (*shape[:-1], shape[-1] // format.size * format.length), "MXFP4", change
        )
    return Output(pieces, shape, _stored_type(name, shape, type), change)


def _stored_type(name: str, shape: tuple[int, ...], type: str) -> str:
    if len(shape) == 1 or _KEPT_EXACT.search(name):
        return "F32"
    if shape[-1] % FORMATS[type].length:
        return "F16"
    # Four bits cost the output layer far more accuracy than they cost any other.
    return "Q8_0" if type == "Q4_0" and name in ("token_embd.weight", "output.weight") else type
