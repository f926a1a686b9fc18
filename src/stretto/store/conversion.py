"""A model on its way into a GGUF file: its keys, and tensors that are read a piece at a time.

`convert.py` makes a `Conversion` from a checkpoint, and `convert_gguf.py` from a GGUF file. Neither
reads any weights. `convert_writer.py` reads them, and writes the file in some type.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stretto.compat.ollama import plain_view
from stretto.formats.blocks import WeightFormat
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, Tensor
from stretto.models.conversion.recipe import Transform, Values
from stretto.quantisers.rows import ROWS_PER_GUESS
from stretto.store.stored_forms import Indices, Joined, Mxfp4

Piece: TypeAlias = Tensor | Mxfp4 | Indices | Joined | Values
# From the number of a tensor's row, and the f32 rows that start there, to the rows that replace
# them. Rows are counted through all of a tensor's matrices. Several threads call it at once.
Edit: TypeAlias = Callable[[int, Values], Values]

_VALUES_PER_PIECE = 1 << 19  # So many floats stay in the cache.


@dataclass(frozen=True)
class Output:
    """One tensor of the GGUF file. Its rows are those of its pieces, in order."""

    pieces: Sequence[Piece]
    shape: tuple[int, ...]
    fixed_format: str | None = None  # which it has in a file of any type
    transform: Transform | None = None  # applies to each piece, and gives them all one shape
    edits: tuple[Edit, ...] = ()

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def placed_pieces(self) -> Iterator[tuple[range, Piece]]:
        """Each piece with the rows that it becomes."""
        first = 0
        for piece in self.pieces:
            count = self.rows // len(self.pieces) if self.transform else math.prod(piece.shape[:-1])
            yield range(first, first + count), piece
            first += count

    def is_copied(self, piece: Piece, format: WeightFormat) -> bool:
        """Whether a piece's bytes go unchanged into a tensor of this format."""
        is_unchanged = not (self.transform or self.edits)
        return is_unchanged and isinstance(piece, Tensor) and piece.format == format

    def read(self, first_row: int, piece: Piece) -> Values:
        """A piece's rows as a matrix: floats, or the stored form of `Mxfp4` and `Indices`."""
        values = piece if isinstance(piece, np.ndarray) else piece.values()
        if self.transform:
            values = self.transform(values)
        values = values.reshape(-1, values.shape[-1])
        for edit in self.edits:
            values = edit(first_row, values)
        return values


@dataclass(frozen=True)
class Conversion:
    """Everything that goes into the file, except the choice of its type."""

    name: str  # of the source, for messages
    architecture: str
    metadata: Mapping[str, Any]
    outputs: Mapping[str, Output]
    is_drafter: bool = False
    # A GGUF source. The file gets a copy of those of its keys that `metadata` lacks.
    source: ModelFile | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: output.shape for name, output in self.outputs.items()}

    @cached_property
    def keys(self) -> Metadata:
        """The model's metadata, as whoever opens the file to run it will see it."""
        if self.source:
            return plain_view(self.source).metadata
        return Metadata(self.name, {"general.architecture": self.architecture, **self.metadata})

    def fixed(self, formats: Mapping[str, WeightFormat]) -> "Conversion":
        """The same conversion, in which these tensors have these formats in a file of any type."""
        changed = {
            name: replace(self.outputs[name], fixed_format=format.name)
            for name, format in formats.items()
        }
        return replace(self, outputs={**self.outputs, **changed})

    def edited(self, name: str, edit: Edit) -> "Conversion":
        """The same conversion, with one tensor's floats changed before they are quantised."""
        output = self.outputs[name]
        # A tensor that was to be copied in a block format now has new values to store.
        if output.fixed_format not in (None, "F32", "F16", "BF16"):
            if not isinstance(output.pieces[0], Tensor):
                raise ValueError(f"{name} is stored as {output.fixed_format}, and not as floats")
            output = replace(output, fixed_format=None)
        changed = replace(output, edits=(*output.edits, edit))
        return replace(self, outputs={**self.outputs, name: changed})


def row_slices(tensor: Tensor) -> list[Tensor]:
    """Cut a matrix into pieces, at rows where a cut does not change how it is quantised."""
    rows = max(1, _VALUES_PER_PIECE // (tensor.columns * ROWS_PER_GUESS)) * ROWS_PER_GUESS
    starts = range(0, tensor.rows, rows)
    return [tensor.slice(start, min(rows, tensor.rows - start)) for start in starts]
