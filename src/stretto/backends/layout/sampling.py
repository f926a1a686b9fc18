"""A step's sampling parameters as the kernels of every back end read them.

The table is one array of 32-bit words. It starts with a record for each sampled row. Behind the
records lie the masks and the lists of adjustments, which the records point to by their offsets
from the table's start. An adjustment is three f32: token id, penalty and shift.
"""

import struct
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from stretto.base.logit_bias import LogitBias
from stretto.graph.sampling import MIN_TEMPERATURE, SamplingParams
from stretto.graph.step import Step

ADJUSTMENT_WORDS = 3
FILTER_BITS = 4  # of one entry in `Param.FILTERS`


class Param(IntEnum):
    """The words of one row's record."""

    BIASES = 0  # the start of a list of adjustments that rows may share
    BIASES_END = auto()
    ADJUSTMENTS = auto()  # the start of the row's own list, which overrides the shared one
    ADJUSTMENTS_END = auto()
    MASK = auto()  # the start of the mask, or -1
    ALTERNATIVES = auto()  # -1 for no log-probabilities
    FILTERS = auto()  # the `Filter` values to apply, the first in the lowest bits; 0 ends them
    IS_GREEDY = auto()
    TOP_K = auto()
    MIN_KEEP = auto()
    KEY_LOW = auto()
    KEY_HIGH = auto()
    TOP_N_SIGMA = auto()  # This word and those after it are f32.
    TYPICAL_P = auto()
    TOP_P = auto()
    LOG_MIN_P = auto()
    XTC_THRESHOLD = auto()
    INVERSE_TEMPERATURE = auto()


_RECORD = struct.Struct("<10iQ6f")


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def max_sampling_words(rows: int, vocab_size: int) -> int:
    """Return the size of the largest table: both lists of each row name every token."""
    return rows * (len(Param) + mask_words(vocab_size) + 2 * ADJUSTMENT_WORDS * vocab_size)


def sampling_table(step: Step, vocab_size: int) -> NDArray[np.int32]:
    """Return the table for a step, whose token ids `Limits.check` has checked."""
    rows = [params for span in step for params in span.logits_indices.values()]
    table = bytearray(len(rows) * _RECORD.size)

    def append(data: bytes) -> tuple[int, int]:
        start = len(table) // 4
        table.extend(data)
        return start, len(table) // 4

    shared_biases: dict[int, tuple[int, int]] = {}  # by the identity of a LogitBias
    for number, params in enumerate(rows):
        if id(params.logit_bias) not in shared_biases:
            shared_biases[id(params.logit_bias)] = append(_bias_list(params.logit_bias))
        adjustments = append(_adjustment_list(params))
        mask = -1
        if params.allowed is not None:
            size = 4 * mask_words(vocab_size)
            mask, _ = append(params.allowed[:size].ljust(size, b"\0"))
        _RECORD.pack_into(
            table,
            number * _RECORD.size,
            *shared_biases[id(params.logit_bias)],
            *adjustments,
            mask,
            -1 if params.alternatives is None else params.alternatives,
            sum(stage << FILTER_BITS * place for place, stage in enumerate(params.filters)),
            int(params.is_greedy),
            min(params.top_k, vocab_size),
            min(params.min_keep, vocab_size),
            params.key,
            params.top_n_sigma,
            params.typical_p,
            params.top_p,
            min(params.log_min_p, 0) if params.min_p > 0 else 0,
            params.xtc_threshold,
            1 / max(params.temperature, MIN_TEMPERATURE),
        )
    return np.frombuffer(table, np.int32)


def _bias_list(logit_bias: LogitBias) -> bytes:
    if not logit_bias:
        return b""
    entries = np.ones((len(logit_bias), ADJUSTMENT_WORDS), np.float32)
    entries[:, 0] = logit_bias.tokens
    entries[:, 2] = logit_bias.biases
    return entries.tobytes()


def _adjustment_list(params: SamplingParams) -> bytes:
    words = [word for token, change in params.adjustments.items() for word in (token, *change)]
    return struct.pack(f"<{len(words)}f", *words)
