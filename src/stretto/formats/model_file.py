"""A GGUF model, whole or split: its metadata, and tensors that are known to lie within it."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.blocks import FloatFormat, WeightFormat
from stretto.formats.header import Entry, Header, damaged, read_header
from stretto.formats.metadata import Metadata
from stretto.formats.weights import FORMATS

SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
INDICES = FloatFormat("I32", "f32", 4)  # which are never read as floats
_TYPE_NAMES = {int(kind): kind.name for kind in GGMLQuantizationType}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    format: WeightFormat
    path: Path
    offset: int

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
        return self.rows * self.row_bytes

    def slice(self, first: int, count: int) -> "Tensor":
        """`count` rows from `first` on, as a matrix."""
        if not 0 <= first <= first + count <= self.rows:
            raise IndexError(f"{self.name} has no rows {first} to {first + count}")
        offset = self.offset + first * self.row_bytes
        return replace(self, shape=(count, self.columns), offset=offset)

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                if file.readinto(buffer[: self.size].data) != self.size:
                    raise damaged(self.path, f"it ends within {self.name}")
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error

    def values(self) -> NDArray[np.float32]:
        data = np.empty(self.size, np.uint8)
        self.read_into(data)
        with np.errstate(all="ignore"):
            return self.format.dequantise(data).reshape(self.shape)


@dataclass(frozen=True)
class Transposed(Tensor):
    """A matrix with rows and columns exchanged, as floats. Its offset counts their bytes."""

    source: Tensor

    @staticmethod
    def of(source: Tensor) -> "Transposed":
        format = FORMATS["F32" if source.format.name in ("F32", "BF16") else "F16"]
        return Transposed(source.name, source.shape[::-1], format, source.path, 0, source)

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        values = np.ascontiguousarray(self.source.values().T, f"<f{self.format.size}")
        buffer[: self.size] = values.reshape(-1).view(np.uint8)[self.offset :][: self.size]


@dataclass(frozen=True)
class Columns(Tensor):
    """Whole blocks of each row of a matrix. Its offset counts their bytes."""

    source: Tensor
    first: int

    @staticmethod
    def of(source: Tensor, first: int, end: int) -> "Columns":
        return Columns(
            source.name, (source.rows, end - first), source.format, source.path, 0, source, first
        )

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        rows = self.source.slice(self.offset // self.row_bytes, self.rows)
        rows.read_into(whole := np.empty(rows.size, np.uint8))
        skipped = self.first // self.format.length * self.format.size
        buffer[: self.size] = whole.reshape(self.rows, -1)[:, skipped:][:, : self.row_bytes].ravel()


@dataclass(frozen=True)
class Stack:
    """`count` matrices of one shape: of each equal part of a tensor, `height` rows from `first`."""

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
        matrix = self.tensor.slice(
            number * (self.tensor.rows // self.count) + self.first, self.height
        )
        return Transposed.of(matrix) if self.is_transposed else matrix

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(self.count))


@dataclass(frozen=True)
class ModelFile:
    path: Path
    metadata: Metadata
    tensors: dict[str, Tensor]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def bytes_by_format(self) -> dict[str, int]:
        """Largest first."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.format.name] += tensor.size
        return dict(sizes.most_common())

    @property
    def quantisation(self) -> str:
        """The name of its mix of formats, such as Q4_K_M."""
        named = (
            kind.name for kind in LlamaFileType if kind == self.metadata.get("general.file_type")
        )
        return next(named, "").partition("_")[2] or next(iter(self.bytes_by_format), "")


def shard_paths(path: Path) -> list[Path]:
    """All the files of the model that `path` is one of."""
    match = SHARD.fullmatch(path.name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    stem, _, count, suffix = match.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1)]


def read_metadata(path: Path) -> Metadata:
    first = shard_paths(path)[0]
    return Metadata(str(first), _read_shard(first).values)


def open_model(path: Path) -> ModelFile:
    first = shard_paths(path)[0]
    header = _read_shard(first)
    metadata = Metadata(str(first), header.values)
    count = metadata.integer("split.count", 1, least=0) or 1
    paths = shard_paths(path) if count > 1 else [first]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} shards: name them NAME-00001-of-{count:05}.gguf"
        )
    tensors: dict[str, Tensor] = {}
    for number, shard in enumerate(paths):
        if number:
            header = _read_shard(shard)
        if count > 1 and header.values.get("split.no") != number:
            raise ModelError(f"{shard} is not shard {number + 1} of this model")
        for tensor in _tensors(shard, header):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(shard, f"the tensor {tensor.name[:80]!r} stands twice")
    return ModelFile(first, metadata, tensors)


def _read_shard(path: Path) -> Header:
    if SHARD.fullmatch(path.name) and not path.exists():
        raise ModelError(f"the shard {path} is missing; put all of a model's shards in one folder")
    return read_header(path)


def _tensors(path: Path, header: Header) -> list[Tensor]:
    alignment = Metadata(str(path), header.values).integer("general.alignment", 32)
    start = header.size + -header.size % alignment
    tensors, end = [], start
    for entry in sorted(header.entries, key=lambda entry: entry.offset):
        name, format = repr(entry.name[:80]), _format(path, entry)
        shape = entry.shape or (1,)  # A scalar has no dimensions.
        if 0 in shape or shape[-1] % format.length:
            raise damaged(path, f"{name} has the impossible shape {entry.shape}")
        tensor = Tensor(entry.name, shape, format, path, start + entry.offset)
        if tensor.offset < end or entry.offset % alignment:
            raise damaged(path, f"{name} is misplaced or overlaps another tensor")
        end = tensor.offset + tensor.size
        if end > header.file_size:
            raise damaged(path, f"{name} ends at byte {end}, the file at {header.file_size}")
        tensors.append(tensor)
    return tensors


def _format(path: Path, entry: Entry) -> WeightFormat:
    name = _TYPE_NAMES.get(entry.type_id, str(entry.type_id))
    if name == INDICES.name:
        return INDICES
    if name not in FORMATS:
        raise ModelError(
            f"{path}: {entry.name[:80]!r} has the unsupported weight type {name}; "
            "use a file of another type, such as Q8_0 or Q4_K_M"
        )
    return FORMATS[name]
