"""Reading the importance matrices of llama-imatrix, in its GGUF form and its older binary form.

For each matrix, such a file has the sum of the squares of every input column. A tensor of experts
has those sums for each expert in turn. Only the ratios within one matrix matter to the search.
"""

import io
import logging
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stretto.base.errors import InputError
from stretto.formats.header import MAGIC, MAX_ENTRIES
from stretto.formats.model_file import open_model
from stretto.quantisers.feedback import Floats
from stretto.quantisers.mixes import Shape, is_quantisable

log = logging.getLogger(__name__)

_SUMS = ".in_sum2"
_MAX_NAME_BYTES = 1024


def read_imatrix(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Floats]:
    """For the model's tensors that the file covers: the importance as [matrix][column]."""
    with path.open("rb") as file:
        is_gguf = file.read(len(MAGIC)) == MAGIC
    sums = _read_gguf(path) if is_gguf else _read_binary(path)
    if not sums:
        raise _error(path, "is no importance matrix; make one with llama-imatrix")

    # Converters differ in which matrices they fuse, but not in a model's layers.
    unknown = [name for name in sums if name not in shapes]
    layers = set(map(_layer_of, shapes))
    for name in unknown:
        if _layer_of(name) not in layers or len(unknown) == len(sums):
            raise _error(path, f"is for another model: this one has no tensor {name!r:.80}")
    _warn_of(path, "has entries for tensors that this model lacks", unknown)
    matrices_of_layers = (
        name for name, shape in shapes.items() if _layer_of(name) and is_quantisable(name, shape)
    )
    uncovered = [name for name in matrices_of_layers if name not in sums]

    importance = {}
    for name, values in sums.items():
        if name not in shapes:
            continue
        *outer, columns = shapes[name]
        matrices = int(np.prod(outer[:-1]))
        if values.size != matrices * columns:
            raise _error(
                path,
                f"is for another model: it has {values.size} columns for {name}, "
                f"and this model has {matrices * columns}",
            )
        if not (np.isfinite(values) & (values >= 0)).all():
            raise _error(path, f"has a negative or non-finite value for {name}; make it again")
        importance[name] = values.reshape(matrices, columns)
    _warn_of(path, "lacks some matrices, which are quantised without it", uncovered)
    return importance


def _layer_of(name: str) -> str:
    """A tensor's layer number, which is empty outside the layers."""
    return name.split(".")[1] if name.startswith("blk.") else ""


def _warn_of(path: Path, problem: str, names: list[str]) -> None:
    if names:
        log.warning("%s %s: %d in all, such as %.80r", path, problem, len(names), names[0])


def _error(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}", "imatrix")


def _read_gguf(path: Path) -> dict[str, Floats]:
    tensors = open_model(path).tensors
    return {
        name.removesuffix(_SUMS): tensor.values()
        for name, tensor in tensors.items()
        if name.endswith(_SUMS)
    }


def _read_binary(path: Path) -> dict[str, Floats]:
    """The count of entries, and for each its name, a count of calls, and its values."""
    size = path.stat().st_size

    def count(file: io.BufferedReader, limit: int) -> int:
        data = file.read(4)
        number: int = struct.unpack("<i", data)[0] if len(data) == 4 else -1
        if not 0 <= number <= limit:
            raise _error(path, "is no importance matrix of llama-imatrix, or is cut short")
        return number

    sums = {}
    with path.open("rb") as file:
        for _ in range(count(file, MAX_ENTRIES)):
            name = file.read(count(file, _MAX_NAME_BYTES)).decode(errors="replace")
            count(file, 2**31)
            length = count(file, (size - file.tell()) // 4 - 1)
            sums[name] = np.frombuffer(file.read(4 * length), "<f4")
    return sums
