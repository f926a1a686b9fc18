"""Writing a conversion's GGUF file, on all cores and with only a few pieces in memory."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import call
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from stretto.base import machine
from stretto.base.errors import ModelError
from stretto.formats.blocks import BlockFormat, WeightFormat
from stretto.formats.header import parse_header, read_header
from stretto.formats.model_file import INDICES, ModelFile, Tensor
from stretto.models.conversion.recipe import Values
from stretto.quantisers.mixes import FLOAT_TYPES, PLAIN_TYPES
from stretto.quantisers.rows import quantise
from stretto.store.conversion import Conversion, Piece
from stretto.store.convert_formats import chosen_formats
from stretto.store.progress import progress
from stretto.store.stored_forms import Indices, Mxfp4, read_bytes

CONVERSION_VERSION = 1  # of the `stretto.*` keys

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_MAX_VALUES_IN_WORK = 1 << 27  # in all threads together, unless a single piece has more
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)  # for F16, and for the f16 scales of blocks
_KEY_COUNT_OFFSET = 16  # in a GGUF header
# These keys of a GGUF source describe its files or its quantisation, and not the model.
_NOT_COPIED = (
    "general.architecture",
    "general.alignment",
    "split.",
    "quantize.",
    "stretto.conversion.",
)


@dataclass(frozen=True)
class Job:
    """The work that gives some rows of a tensor, as a matrix of their bytes."""

    name: str
    rows: range
    encode: Callable[[], NDArray[Any]]


class Writer:
    """Fills in the tensors of a file whose header is written. Rows may come in any order."""

    def __init__(
        self,
        conversion: Conversion,
        formats: Mapping[str, WeightFormat],
        file: BinaryIO,
        threads: int,
        show: Callable[[int], None],
    ) -> None:
        self.conversion = conversion
        self.formats = formats
        self.threads = threads
        self.executor = ThreadPoolExecutor(threads)
        self._file = file
        self._show = show
        self._bytes_done = 0
        self._offsets = {}
        self._is_written = {}
        end = _aligned(file.tell())
        for name, output in conversion.outputs.items():
            self._offsets[name] = end
            self._is_written[name] = np.zeros(output.rows, bool)
            end = _aligned(end + _stored_bytes(output.shape, formats[name]))
        file.truncate(end)

    def run(self, jobs: Iterable[Job]) -> None:
        """Do the jobs, except those whose rows are written already."""
        pending: dict[Future[NDArray[Any]], Job] = {}

        def store_some() -> None:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                self._store(pending.pop(future), future.result())

        def is_full() -> bool:
            values = sum(map(self._values_in, pending.values()))
            return len(pending) >= 2 * self.threads or values >= _MAX_VALUES_IN_WORK

        for job in jobs:
            if not self._is_written[job.name][job.rows.start : job.rows.stop].all():
                pending[self.executor.submit(job.encode)] = job
            while is_full():
                store_some()
        while pending:
            store_some()

    def write_rest(self, importance: Mapping[str, Values], *, searches: bool) -> None:
        """Write the rows that are left. Unless it `searches`, blocks are rounded as ggml does."""
        self.run(
            Job(name, rows, partial(self._encode, name, rows, piece, importance, searches))
            for name, output in self.conversion.outputs.items()
            for rows, piece in output.placed_pieces()
        )

    def check_weights(self) -> None:
        """Read all weights now, to refuse those that writing them would."""
        for name, output in self.conversion.outputs.items():
            if output.fixed_format in (None, *FLOAT_TYPES):
                checks = [partial(self._check, name, *each) for each in output.placed_pieces()]
                list(self.executor.map(call, checks))

    def _check(self, name: str, rows: range, piece: Piece) -> None:
        self._checked(name, rows, piece)

    def _values_in(self, job: Job) -> int:
        return len(job.rows) * self.conversion.outputs[job.name].shape[-1]

    def _store(self, job: Job, encoded: NDArray[Any]) -> None:
        data = np.ascontiguousarray(encoded).view(np.uint8).reshape(len(job.rows), -1)
        is_written = self._is_written[job.name][job.rows.start : job.rows.stop]
        first = 0
        for is_done, run in groupby(is_written.tolist()):
            end = first + len(list(run))
            if not is_done:
                self._file.seek(self._offsets[job.name] + job.rows[first] * data.shape[1])
                self._bytes_done += self._file.write(data[first:end].data)
            first = end
        is_written[:] = True
        self._show(self._bytes_done)

    def _encode(
        self, name: str, rows: range, piece: Piece, importance: Mapping[str, Values], searches: bool
    ) -> NDArray[Any]:
        output = self.conversion.outputs[name]
        format = self.formats[name]
        if isinstance(piece, Mxfp4 | Indices):  # These are in their stored form already.
            return output.read(rows.start, piece)
        values = self._checked(name, rows, piece)
        if isinstance(piece, Tensor) and output.is_copied(piece, format):
            return read_bytes(piece)
        if not (searches and isinstance(format, BlockFormat)):
            with np.errstate(all="ignore"):
                return gguf.quantize(values, gguf.GGMLQuantizationType[format.name])
        if name not in importance:
            return quantise(values, format)
        # Each of the tensor's matrices has an importance of its own.
        height = output.shape[-2]
        cuts = range(height - rows.start % height, len(rows), height)
        parts = zip(np.split(values, cuts), importance[name][rows.start // height :], strict=False)
        return np.vstack([quantise(part, format, weights) for part, weights in parts])

    def _checked(self, name: str, rows: range, piece: Piece) -> Values:
        """A piece's floats. They are refused if their tensor's format would corrupt them."""
        format = self.formats[name]
        output = self.conversion.outputs[name]
        values = np.ascontiguousarray(output.read(rows.start, piece), np.float32)
        largest = np.maximum(values.max(), -values.min())  # NaN if any value is
        if format == INDICES or largest <= _LARGEST_WEIGHT:
            return values
        is_wide = format.name in ("F32", "BF16")
        if np.isnan(largest) or (np.isinf(largest) and len(output.shape) > 1):
            problem = "NaN" if np.isnan(largest) else "infinite"
            raise ModelError(
                f"{self.conversion.name}: the tensor {name} has {problem} weights; "
                "the source is damaged, or its training diverged"
            )
        if not is_wide:
            raise ModelError(
                f"{self.conversion.name}: the tensor {name} has a weight of {largest:.3g}, which "
                f"is too large for {format.name}; convert to BF16 or F32"
            )
        return values


@contextmanager
def writing(
    conversion: Conversion,
    path: Path,
    type: str,
    *,
    threads: int | None = None,
    importance: Mapping[str, Values] | None = None,
    verb: str = "converting",
) -> Iterator[Writer]:
    """Write the file to `path`. The block may write some rows, and the rest follow after it.

    With an `importance`, even an empty one, Q8_0 and Q4_0 are searched too.
    """
    formats = chosen_formats(conversion, type, is_weighted=importance is not None)
    _write_header(conversion, formats, type, path)
    shapes = conversion.shapes
    total = sum(_stored_bytes(shapes[name], format) for name, format in formats.items())
    with path.open("r+b") as file, progress(f"{verb} {conversion.name}", total) as show:
        file.seek(0, 2)
        writer = Writer(conversion, formats, file, threads or machine.default_threads(), show)
        try:
            yield writer
            searches = importance is not None or type not in PLAIN_TYPES
            writer.write_rest(importance or {}, searches=searches)
        finally:
            writer.executor.shutdown(cancel_futures=True)


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _stored_bytes(shape: tuple[int, ...], format: WeightFormat) -> int:
    return math.prod(shape) // format.length * format.size


def _write_header(
    conversion: Conversion, formats: Mapping[str, WeightFormat], type: str, path: Path
) -> None:
    metadata = {
        "general.file_type": gguf.LlamaFileType[
            "ALL_F32" if type == "F32" else f"MOSTLY_{type}"
        ].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "stretto.conversion.version": CONVERSION_VERSION,
        **conversion.metadata,
    }
    writer = gguf.GGUFWriter(path, conversion.architecture)
    types = gguf.GGUFValueType
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist() or [0], types.ARRAY, types.UINT64)
        elif isinstance(value, bytes):
            writer.add_key_value(key, value, types.ARRAY, types.UINT8)
        elif can_store(value):
            # llama.cpp reads every integer as unsigned, except the recommended top_k.
            kind = types.get_type(value)
            is_unsigned = kind == types.INT32 and not key.endswith("sampling.top_k")
            writer.add_key_value(key, value, types.UINT32 if is_unsigned else kind)
    for name, shape in conversion.shapes.items():
        stored_type = gguf.GGMLQuantizationType[formats[name].name]
        size = _stored_bytes(shape, formats[name])
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, stored_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    if conversion.source:
        _insert_keys(path, conversion.source, left_out=metadata)


def can_store(value: Any) -> bool:
    """The gguf package cannot write an empty string or list."""
    return value not in ("", [])


def _insert_keys(path: Path, source: ModelFile, left_out: Mapping[str, Any]) -> None:
    """Copy the source's keys into a header byte for byte, since llama.cpp checks their types."""
    shard = source.shards[0]
    copied = [
        shard.read(span.start, len(span))
        for key, span in parse_header(shard).spans.items()
        if key not in left_out and not key.startswith(_NOT_COPIED)
    ]
    own = read_header(path)
    data = bytearray(path.read_bytes())
    end = max(span.stop for span in own.spans.values())
    data[end:end] = b"".join(copied)
    struct.pack_into("<Q", data, _KEY_COUNT_OFFSET, len(own.spans) + len(copied))
    path.write_bytes(data)
