"""Parsing the header of one GGUF file. Every count in it is checked before it is used."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stretto.base.errors import ModelError
from stretto.formats.held_file import HeldFile

MAGIC = b"GGUF"
MAX_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # The limit on keys, and also the limit on tensors.
MAX_ITEMS = 1 << 22  # The limit on the items of all arrays together.

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_FIRST_READ_BYTES = 1 << 20

# GGUF's ids of value types. Scalars map to the codes of the `struct` module.
_STRING = 8
_ARRAY = 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_SCALARS |= {10: "Q", 11: "q", 12: "d"}


class TruncatedHeaderError(ModelError):
    """The file ends within its header, as the start of a download does."""


@dataclass(frozen=True)
class Entry:
    """What the header says about one tensor."""

    name: str
    shape: tuple[int, ...]  # outermost dimension first, as in NumPy
    type_id: int
    offset: int  # from the start of the tensor data


@dataclass(frozen=True)
class Header:
    """A file's metadata, its list of tensors, and the header's length in bytes."""

    values: dict[str, Any]
    entries: list[Entry]
    size: int
    spans: dict[str, range] = field(default_factory=dict)  # the bytes of each key with its value


def read_header(path: Path) -> Header:
    return parse_header(HeldFile(path))


def read_general_keys(path: Path) -> dict[str, Any]:
    """Read the keys that come before the vocabulary, which is slow to read."""
    return _Parser(HeldFile(path)).header(until="tokenizer.").values


def parse_header(file: HeldFile) -> Header:
    return _Parser(file).header()


def damaged(path: Path, problem: str) -> ModelError:
    """The error for a model file whose structure is broken."""
    return ModelError(f"{path} is truncated or corrupt ({problem}); download it again")


class _Parser:
    """A cursor over the header, which reads more of the file as it advances.

    The file is not memory-mapped, because touching a mapping of a file that someone has truncated
    kills the process.
    """

    def __init__(self, file: HeldFile) -> None:
        if file.read(0, len(MAGIC)) != MAGIC:
            raise ModelError(f"{file.path} is not a GGUF file")
        self._file = file
        self._data = b""
        self._position = len(MAGIC)
        self._items_left = MAX_ITEMS

    def header(self, until: str | None = None) -> Header:
        """With `until`, it ends at a key that begins so, once the architecture is known."""
        self._check_version(self._scalar("I"))
        num_tensors = self._count("tensors", MAX_ENTRIES)
        num_keys = self._count("keys", MAX_ENTRIES)
        values: dict[str, Any] = {}
        spans = {}
        for _ in range(num_keys):
            start = self._position
            (key,) = self._strings(1)
            if until and key.startswith(until) and "general.architecture" in values:
                return Header(values, [], self._position)
            if key in values:
                raise damaged(self._file.path, f"the key {key[:80]!r} appears twice")
            values[key] = self._value(self._scalar("I"))
            spans[key] = range(start, self._position)
        entries = [self._entry() for _ in range(num_tensors)]
        return Header(values, entries, self._position, spans)

    def _check_version(self, version: int) -> None:
        if version in _VERSIONS:
            return
        is_big_endian = version >> 24 in _VERSIONS
        found = "big-endian GGUF" if is_big_endian else f"GGUF version {version}"
        raise ModelError(
            f"{self._file.path} is {found}; Stretto reads little-endian versions 2 and 3"
        )

    def _read_up_to(self, end: int) -> bytes:
        """Return the start of the file, with at least `end` bytes."""
        limit = min(self._file.size, MAX_BYTES)
        if end > limit:
            error = damaged(self._file.path, f"its header runs past byte {limit}")
            raise TruncatedHeaderError(str(error)) if end <= MAX_BYTES else error
        loaded = len(self._data)
        if end > loaded:
            goal = min(max(end, 2 * loaded, _FIRST_READ_BYTES), limit)
            self._data += self._file.read(loaded, goal - loaded)
        return self._data

    def _take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        return self._read_up_to(self._position)[start : self._position]

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, noun: str, limit: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > limit:
            raise damaged(self._file.path, f"it claims {count} {noun}")
        return count

    def _strings(self, count: int) -> list[str]:
        # One tight loop over locals: a vocabulary and its merges are most of a million strings.
        data = self._data
        position = self._position
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > len(data):
                data = self._read_up_to(start)
            position = start + length_at(data, position)[0]
            if position > len(data):
                data = self._read_up_to(position)
            strings.append(data[start:position].decode(errors="replace"))
        self._position = position
        return strings

    def _value(self, type_id: int) -> Any:
        if type_id != _ARRAY:
            return self._array(type_id, 1)[0]
        item_type_id = self._scalar("I")
        count = self._count("array items", self._items_left)
        self._items_left -= count
        return self._array(item_type_id, count)

    def _array(self, type_id: int, count: int) -> list[Any]:
        if type_id == _STRING:
            return self._strings(count)
        if type_id not in _SCALARS:
            raise damaged(self._file.path, f"a value has the unknown type {type_id}")
        dtype = np.dtype(f"<{_SCALARS[type_id]}")
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _entry(self) -> Entry:
        (name,) = self._strings(1)
        num_dimensions = self._count("dimensions", _MAX_DIMENSIONS, "I")
        innermost_first = [self._scalar("Q") for _ in range(num_dimensions)]
        type_id = self._scalar("I")
        offset = self._scalar("Q")
        return Entry(name, tuple(reversed(innermost_first)), type_id, offset)
