"""The header of one GGUF file. No count in it is believed before it is checked."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stretto.base.errors import ModelError

MAX_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # keys, and tensors
MAX_ITEMS = 1 << 22  # in all arrays together

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    type_id: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    entries: list[Entry]
    size: int
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def damaged(path: Path, problem: str) -> ModelError:
    return ModelError(f"{path} is truncated or corrupt ({problem}); download it again")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._position, self._end = 4, min(len(data), MAX_BYTES)
        self._items_left = MAX_ITEMS

    def header(self) -> Header:
        version = self._scalar("I")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version >> 24 in (2, 3) else f"GGUF version {version}"
            raise ModelError(
                f"{self._path} is {kind}; Stretto reads little-endian versions 2 and 3"
            )
        tensors, keys = self._count("tensors", MAX_ENTRIES), self._count("keys", MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(keys):
            key = self._strings(1)[0]
            if key in values:
                raise damaged(self._path, f"the key {key[:80]!r} stands twice")
            values[key] = self._value(self._scalar("I"))
        entries = [self._entry() for _ in range(tensors)]
        return Header(values, entries, self._position, len(self._data))

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._overrun()
        return self._data[start : self._position]

    def _overrun(self) -> ModelError:
        return damaged(self._path, f"its header runs past byte {self._end}")

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > limit:
            raise damaged(self._path, f"it claims {count} {what}")
        return count

    def _strings(self, count: int) -> list[str]:
        # One tight loop: a vocabulary and its merges are most of a million strings.
        data, position, end, strings = self._data, self._position, self._end, []
        length_at = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = position + 8
            if start > end or (position := start + length_at(data, position)[0]) > end:
                raise self._overrun()
            strings.append(data[start:position].decode(errors="replace"))
        self._position = position
        return strings

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._array(kind, 1)[0]
        kind, count = self._scalar("I"), self._count("array items", self._items_left)
        self._items_left -= count
        return self._array(kind, count)

    def _array(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise damaged(self._path, f"a value has the unknown type {kind}")
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _entry(self) -> Entry:
        name = self._strings(1)[0]
        shape = [self._scalar("Q") for _ in range(self._count("dimensions", 4, "I"))]
        return Entry(name, tuple(reversed(shape)), self._scalar("I"), self._scalar("Q"))
