"""A checkpoint's tensors under their GGUF names, each as pieces that are encoded one by one."""

import re
from collections import defaultdict
from collections.abc import Sequence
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

_VALUES_AT_A_TIME = 1 << 18  # which fit a core's cache
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_|visual|audio_|multi_modal_projector|embed_(vision|audio))"
)
_KEPT_EXACT = re.compile(r"_inp\b|_inp_shexp|conv1d|norm|(?<!\.weight)$")


def _read(tensor: Tensor) -> NDArray[np.uint8]:
    tensor.read_into(data := np.empty(tensor.size, np.uint8))
    return data


@dataclass(frozen=True)
class Mxfp4:
    """A matrix as OpenAI stores it: neighbouring codes share a byte, and the scales lie apart."""

    codes: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.scales.rows, self.scales.columns * FORMATS["MXFP4"].size

    def values(self) -> Values:
        """Rows of GGUF's blocks, where code i shares a byte with code i + 16."""
        pairs = _read(self.codes).reshape(-1, 16)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, 32)
        blocks = [_read(self.scales)[:, None], codes[:, :16] | codes[:, 16:] << 4]
        return np.hstack(blocks).reshape(self.shape)


@dataclass(frozen=True)
class Joined:
    """One matrix from several, one above the other or side by side."""

    parts: Sequence[Tensor]
    axis: int

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = sum(part.rows for part in self.parts), self.parts[0].columns
        return (self.parts[0].rows, len(self.parts) * columns) if self.axis else (rows, columns)

    def values(self) -> Values:
        return np.concatenate([part.values() for part in self.parts], self.axis)


Piece: TypeAlias = Tensor | Mxfp4 | Joined | Values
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
        if isinstance(piece, Mxfp4):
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
        key: _read(tensor).view("<u8")
        for name, tensor in checkpoint.tensors().items()
        for ending, key in recipe.constants.items()
        if name.endswith(ending) and tensor.format.name == "I64"
    }


def _sources(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Source]:
    """By GGUF name: a tensor, or one matrix for each expert."""
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    blocks = recipe.metadata["block_count"] + 1  # The last may be a drafter's.
    names = gguf.get_tensor_name_map(
        architectures[recipe.drafts_like or recipe.named_like or recipe.architecture], blocks
    )
    found: dict[str, Tensor] = {}
    numbered: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for stored, tensor in checkpoint.tensors().items():
        if _NOT_TEXT.match(stored) or stored.endswith(("rotary_emb.inv_freq", *recipe.constants)):
            continue
        name: str | None = stored.replace("language_model.", "")
        for pattern, replacement in recipe.renames.items():
            name = re.sub(pattern, replacement, name or "")
        if not name:
            continue
        if not name.startswith(("blk.", "=")):
            name = names.get_name(name, (".weight", ".bias"))
        kinds = ["U8"] if name and name.endswith((".blocks", ".scales")) else ["F32", "F16", "BF16"]
        if name and tensor.format.name not in kinds:
            raise ModelError(
                f"{tensor.path}: {stored} is {tensor.format.name}, not {' or '.join(kinds)}"
            )
        if not (name and tensor.size):
            raise ModelError(
                f"{checkpoint.name} has the tensor {stored!r:.80}, which its family lacks"
            )
        name, _, number = name.removeprefix("=").partition("#")
        if number:
            numbered[name][int(number)] = tensor
        else:
            found[name] = tensor

    sources: dict[str, Source] = {}
    for name, parts in numbered.items():
        axis = next((axis for ending, axis in recipe.joins.items() if name.endswith(ending)), None)
        shapes = {each.shape[axis == 0 :] for each in parts.values()}
        if max(parts) >= len(parts) or len(shapes) > 1:
            what = "an expert" if axis is None else "a part"
            raise ModelError(f"{checkpoint.name} lacks {what} of {name}, or their shapes differ")
        listed = [parts[number] for number in range(len(parts))]
        sources[name] = [*listed] if axis is None else Joined(listed, axis)
    for name, tensor in found.items():
        if name.endswith(".blocks"):
            scales = found.get(name.replace(".blocks", ".scales"))
            if not (scales and len(scales.shape) == 3 and tensor.shape == (*scales.shape, 16)):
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
