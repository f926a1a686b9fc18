"""Quantising rows of floats. Any number of threads may do so at once."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stretto.formats.blocks import BlockFormat
from stretto.jit.kernel import Compiled, compile_kernel
from stretto.jit.targets import choose_target
from stretto.quantisers.feedback import Feedback, Floats
from stretto.quantisers.kernel import QuantiseBlocks
from stretto.quantisers.searches import SEARCHES

# A column weighs at least this share of its group's heaviest, or else the fit's sums would cancel.
_LEAST_SHARE = 1e-4
ROWS_PER_GUESS = 256
_GUESS_POWER = 3.0
_LARGEST_GUESS = 100.0

_compiling = threading.Lock()


def quantise(
    values: Floats, format: BlockFormat, importance: Floats | None = None
) -> NDArray[np.uint8]:
    """The blocks of a matrix of finite values. `importance` weighs each column's squared error.

    Without it, the importance is guessed for each `ROWS_PER_GUESS` rows.
    """
    if importance is None:
        parts = np.split(values, range(ROWS_PER_GUESS, len(values), ROWS_PER_GUESS))
        return np.vstack([quantise(part, format, guessed_importance(part)) for part in parts])
    rows, columns = values.shape
    out = _blocks_for(values, format)
    if importance.shape != (columns,):
        raise ValueError(f"{columns} columns cannot have an importance of shape {importance.shape}")
    _kernel(format, has_feedback=False).bind(
        values=np.ascontiguousarray(values, np.float32),
        importance=_normalised(importance, format),
        out=out,
        rows=rows,
        columns=columns,
        blocks=columns // format.length,
    )(0)
    return out


def guessed_importance(values: Floats) -> Floats:
    """A guess from the weights alone: a column matters if its weights are unusually large or small.

    A trained model has a few input channels with huge activations. Some matrices read them with
    large weights, and others keep them out with tiny ones. An error in either does much harm.
    """
    energy = np.einsum("ij,ij->j", values, values) + np.finfo(np.float32).tiny
    logarithms = np.log(energy)
    chance = np.sqrt(2 / len(values))  # the logarithm's deviation, for normal weights
    unusual = np.abs(logarithms - np.median(logarithms)) - chance
    exponent = np.clip(_GUESS_POWER * unusual, 0, np.log(_LARGEST_GUESS))
    importance: Floats = np.exp(exponent, dtype=np.float32)
    return importance


def quantise_with_feedback(
    values: Floats, format: BlockFormat, spans: Sequence[Feedback]
) -> NDArray[np.uint8]:
    """The blocks of a matrix of finite values, whose columns the spans cover in turn."""
    ends = np.cumsum([len(span.order) for span in spans])
    if ends[-1] != values.shape[1]:
        raise ValueError(f"the spans cover {ends[-1]} of {values.shape[1]} columns")
    parts = np.split(values, ends[:-1], axis=1)
    return np.hstack([_span(part, format, span) for part, span in zip(parts, spans, strict=True)])


def _span(values: Floats, format: BlockFormat, span: Feedback) -> NDArray[np.uint8]:
    rows, columns = values.shape
    out = _blocks_for(values, format)
    if span.within_blocks.shape != (columns // format.length, format.length, format.length):
        raise ValueError(f"the feedback was not made for {format.name}")
    targets = np.ascontiguousarray(values.take(span.order, axis=1), np.float32)
    errors = targets.copy()  # of the blocks that are done; the others still have their values
    round_block = _kernel(format, has_feedback=True).bind(
        values=targets,
        importance=_normalised(span.importance, format),
        order=span.order,
        feedback=span.within_blocks,
        out=out,
        rows=rows,
        columns=columns,
        blocks=1,
    )
    for number, between in enumerate(span.between_blocks):
        first = number * format.length
        block = slice(first, first + format.length)
        targets[:, block] += errors[:, :first] @ between
        round_block(number)
        errors[:, block] -= targets[:, block]
    return out


def _blocks_for(values: Floats, format: BlockFormat) -> NDArray[np.uint8]:
    rows, columns = values.shape
    if columns % format.length:
        raise ValueError(f"{columns} columns are no whole blocks of {format.name}")
    return np.empty((rows, columns // format.length * format.size), np.uint8)


def _normalised(importance: Floats, format: BlockFormat) -> Floats:
    """Positive weights, of which the greatest in each block is 1."""
    blocks = importance.astype(np.float64).reshape(-1, format.length)
    greatest = blocks.max(axis=1, keepdims=True)
    shares = np.divide(blocks, greatest, out=np.ones_like(blocks), where=greatest > 0)
    groups = np.maximum(shares, _LEAST_SHARE**2).reshape(-1, format.group)
    floors = _LEAST_SHARE * groups.max(axis=1, keepdims=True)
    return np.asarray(np.maximum(groups, floors), np.float32).reshape(-1)


def _kernel(format: BlockFormat, *, has_feedback: bool) -> Compiled:
    kernel = QuantiseBlocks(format, SEARCHES[format.name], has_feedback)
    with _compiling:
        return compile_kernel(kernel, choose_target("native"))
