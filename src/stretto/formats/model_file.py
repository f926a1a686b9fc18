"""A GGUF model in one file or in shards: its metadata, and tensors whose bounds are checked."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.blocks import BlockFormat, FloatFormat, WeightFormat
from stretto.formats.constants import TYPE_NAMES
from stretto.formats.header import Entry, Header, damaged, parse_header
from stretto.formats.held_file import HeldFile
from stretto.formats.metadata import Metadata
from stretto.formats.weights import FORMATS

if TYPE_CHECKING:
    from stretto.formats.adapters import Adapter

SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
INDICES = FloatFormat("I32", "f32", 4)  # Only its size counts: indices are never read as floats.
INDEX_FORMATS = {"I32": INDICES, "I64": FloatFormat("I64", "f32", 8)}

_DEFAULT_ALIGNMENT = 32
# Calibration for engines that round activations or the KV cache to FP8 or FP4. Stretto does not.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in a file. Its bytes are read only on demand.

    It is treated as a matrix: the last dimension is the columns, and all others are the rows.
    """

    name: str
    shape: tuple[int, ...]
    format: WeightFormat
    file: HeldFile
    offset: int
    # If the format has a matrix scale: one for each equal part of the rows, such as an expert.
    scales: tuple[float, ...] = field(default=(1.0,), kw_only=True)

    @property
    def path(self) -> Path:
        """The file's name, for messages. Reads go through `file`."""
        return self.file.path

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.columns // self.format.length * self.format.size

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return self.rows * self.row_bytes

    def slice(self, first: int, count: int) -> "Tensor":
        """Return `count` rows from row `first` on, as a matrix."""
        if not 0 <= first <= first + count <= self.rows:
            raise IndexError(f"{self.name} has no rows {first} to {first + count}")
        offset = self.offset + first * self.row_bytes
        scales = self._scales_of(first, count)
        return replace(self, shape=(count, self.columns), offset=offset, scales=scales)

    def _scales_of(self, first: int, count: int) -> tuple[float, ...]:
        if len(self.scales) == 1:
            return self.scales
        part, row = divmod(first, self.rows // len(self.scales))
        if row + count > self.rows // len(self.scales):
            raise ModelError(f"{self.path}: the scales of {self.name} do not fit its matrices")
        return (self.scales[part],)

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        """Copy the tensor's stored bytes to the start of `buffer`."""
        if self.file.read_into(buffer[: self.size].data, self.offset) != self.size:
            raise damaged(self.path, f"it ends within {self.name}")

    def values(self) -> NDArray[np.float32]:
        """Read and dequantise the whole tensor."""
        data = np.empty(self.size, np.uint8)
        self.read_into(data)
        with np.errstate(all="ignore"):
            if isinstance(self.format, BlockFormat):
                return self.format.dequantise(data, self.scales).reshape(self.shape)
            return self.format.dequantise(data).reshape(self.shape)


@dataclass(frozen=True)
class Transposed(Tensor):
    """The transpose of a stored matrix, as floats. `offset` counts bytes of the transpose."""

    source: Tensor

    @staticmethod
    def of(source: Tensor) -> "Transposed":
        needs_f32_range = source.format.name in ("F32", "BF16")
        format = FORMATS["F32" if needs_f32_range else "F16"]
        return Transposed(source.name, source.shape[::-1], format, source.file, 0, source)

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        values = np.ascontiguousarray(self.source.values().T, f"<f{self.format.size}")
        data = values.reshape(-1).view(np.uint8)
        buffer[: self.size] = data[self.offset : self.offset + self.size]


@dataclass(frozen=True)
class Columns(Tensor):
    """A range of a stored matrix's columns, in whole blocks. `offset` counts bytes of the range."""

    source: Tensor
    first: int

    @staticmethod
    def of(source: Tensor, first: int, end: int) -> "Columns":
        shape = (source.rows, end - first)
        return Columns(
            source.name, shape, source.format, source.file, 0, source, first, scales=source.scales
        )

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        full_rows = self.source.slice(self.offset // self.row_bytes, self.rows)
        data = np.empty(full_rows.size, np.uint8)
        full_rows.read_into(data)
        start = self.first // self.format.length * self.format.size
        buffer[: self.size] = data.reshape(self.rows, -1)[:, start : start + self.row_bytes].ravel()


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape that share a tensor, such as a layer's experts.

    The tensor's rows are divided into `count` equal parts. Matrix n is the `height` rows of part n
    that start at its row `first`.
    """

    tensor: Tensor
    count: int
    first: int
    height: int
    is_transposed: bool = False

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Tensor:
        if not 0 <= number < self.count:
            raise IndexError(f"{self.tensor.name} has no matrix {number}")
        rows_per_part = self.tensor.rows // self.count
        matrix = self.tensor.slice(number * rows_per_part + self.first, self.height)
        return Transposed.of(matrix) if self.is_transposed else matrix

    def __iter__(self) -> Iterator[Tensor]:
        return (self[number] for number in range(self.count))


@dataclass(frozen=True)
class ModelFile:
    """An opened GGUF model. For a split model, `path` is the first shard."""

    path: Path
    metadata: Metadata
    tensors: dict[str, Tensor]
    shards: tuple[HeldFile, ...] = ()
    # Those that a view has set aside, because they belong to an encoder of pictures or sound.
    other_tensors: dict[str, Tensor] = field(default_factory=dict)
    projector: Path | None = None  # its mmproj file, if its store says which that is
    adapters: "tuple[Adapter, ...]" = ()  # that were opened for it, in the order of their ids

    @property
    def size(self) -> int:
        """The size of all tensors in bytes."""
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def bytes_by_format(self) -> dict[str, int]:
        """The bytes that each weight format takes, largest first."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.format.name] += tensor.size
        return dict(sizes.most_common())

    @property
    def quantisation(self) -> str:
        """The declared mix of formats, such as Q4_K_M, or else the format with the most bytes."""
        from gguf import LlamaFileType

        declared = self.metadata.get("general.file_type")
        for file_type in LlamaFileType:
            _, _, name = file_type.name.partition("_")  # as in MOSTLY_Q4_K_M
            if file_type == declared and name:
                return name
        return next(iter(self.bytes_by_format), "")

    def close(self) -> None:
        """Release the files without waiting for garbage collection. No tensor can be read after."""
        for shard in self.shards:
            shard.close()


def shard_paths(path: Path) -> list[Path]:
    """Given any file of a model, return all of its files in order, judging by the name alone."""
    match = SHARD.fullmatch(path.name)
    if not match:
        return [path]
    stem, number, count, suffix = match.groups()
    if not 1 <= int(number) <= int(count):
        return [path]
    return [path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1)]


def read_outline(path: Path) -> ModelFile:
    """Read a model's metadata, and the shapes in its first file. Its tensors cannot be read."""
    first = shard_paths(path)[0]
    shard = _hold_shard(first)
    header = parse_header(shard)
    shard.close()
    tensors = {
        entry.name: Tensor(entry.name, entry.shape or (1,), FORMATS["F32"], shard, 0)
        for entry in header.entries
    }
    return ModelFile(first, Metadata(str(first), header.values), tensors)


def open_model(path: Path) -> ModelFile:
    """Open the model that `path` is a file of, and check that its tensors lie within its files."""
    paths = shard_paths(path)
    shards = [_hold_shard(paths[0])]
    headers = [parse_header(shards[0])]
    metadata = Metadata(str(paths[0]), headers[0].values)
    count = metadata.integer("split.count", 1, least=0)
    if count > 1:
        if len(paths) != count:
            raise ModelError(
                f"{path} is one of {count} shards; name them NAME-00001-of-{count:05}.gguf etc."
            )
        shards += map(_hold_shard, paths[1:])
        headers += map(parse_header, shards[1:])
    tensors: dict[str, Tensor] = {}
    for number, (shard, header) in enumerate(zip(shards, headers, strict=True)):
        if count > 1 and header.values.get("split.no") != number:
            raise ModelError(f"{shard.path} is not shard {number + 1} of this model")
        for tensor in _checked_tensors(shard, header):
            if tensor.name in tensors:
                raise damaged(shard.path, f"the tensor {tensor.name[:80]!r} appears twice")
            tensors[tensor.name] = tensor
    return ModelFile(paths[0], metadata, _with_matrix_scales(tensors), tuple(shards))


def weight_format(path: Path, entry: Entry) -> WeightFormat:
    """Look up the format of a tensor, and refuse one that Stretto cannot run."""
    name = TYPE_NAMES.get(entry.type_id, str(entry.type_id))
    if name in INDEX_FORMATS:
        return INDEX_FORMATS[name]
    if name not in FORMATS:
        raise ModelError(
            f"{path}: {entry.name[:80]!r} has the unsupported weight type {name}; "
            "use a file of another type, such as Q8_0 or Q4_K_M"
        )
    return FORMATS[name]


def _with_matrix_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with each NVFP4 `X.weight` taking in its `X.scale`, one for each matrix."""
    joined = dict(tensors)
    for name, weights in tensors.items():
        stem = name.removesuffix(".weight")
        for ending in _ACTIVATION_SCALES:
            joined.pop(stem + ending, None)
        stored = tensors.get(f"{stem}.scale")
        if not (stored and weights.format.has_matrix_scale):
            continue
        matrices = math.prod(weights.shape[:-2])
        if stored.format.name in INDEX_FORMATS or stored.shape != (matrices,):
            raise damaged(stored.path, f"{stored.name[:80]!r} is not one float for each matrix")
        scales = stored.values()
        if not np.isfinite(scales).all():
            raise damaged(stored.path, f"{stored.name[:80]!r} is not finite")
        joined[name] = replace(weights, scales=tuple(scales.tolist()))
        joined.pop(stored.name, None)
    return joined


def _hold_shard(path: Path) -> HeldFile:
    if SHARD.fullmatch(path.name) and not path.exists():
        raise ModelError(f"the shard {path} is missing; put all of a model's shards in one folder")
    return HeldFile(path)


def _checked_tensors(file: HeldFile, header: Header) -> list[Tensor]:
    """List one shard's tensors, which must be aligned, must not overlap, and must fit in it."""
    path = file.path
    alignment = Metadata(str(path), header.values).integer("general.alignment", _DEFAULT_ALIGNMENT)
    data_start = header.size + -header.size % alignment
    end = data_start
    tensors = []
    for entry in sorted(header.entries, key=lambda entry: entry.offset):
        name = repr(entry.name[:80])
        format = weight_format(path, entry)
        shape = entry.shape or (1,)  # A scalar has no dimensions.
        if 0 in shape or shape[-1] % format.length:
            raise damaged(path, f"{name} has the impossible shape {entry.shape}")
        tensor = Tensor(entry.name, shape, format, file, data_start + entry.offset)
        if tensor.offset < end or entry.offset % alignment:
            raise damaged(path, f"{name} is misplaced or overlaps another tensor")
        end = tensor.offset + tensor.size
        if end > file.size:
            raise damaged(path, f"{name} ends at byte {end}, but the file ends at {file.size}")
        tensors.append(tensor)
    return tensors
