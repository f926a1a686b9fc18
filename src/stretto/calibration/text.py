"""From a calibration text to the sequences of tokens that the model runs."""

import logging

import numpy as np

from stretto.base.errors import InputError
from stretto.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

CHUNK_TOKENS = 512  # as in llama-imatrix
DEFAULT_CHUNKS = 64

_MIN_TOKENS = 32
_ADVISED_TOKENS = 4096
_MAX_CHARACTERS_PER_TOKEN = 8  # on average, in nearly any text


def sequences_of(text: str, tokenizer: Tokenizer, length: int, max_chunks: int) -> list[list[int]]:
    """Chunks of at most `length` tokens, each with any BOS. They spread over all of a long text."""
    window = length * _MAX_CHARACTERS_PER_TOKEN
    if len(text) > window * max_chunks:  # Most of it need not be tokenized.
        starts = np.linspace(0, len(text) - window, max_chunks).astype(int)
        text = "\n".join(text[start : start + window] for start in starts)
    bos = tokenizer.encode_prompt("")
    tokens = tokenizer.encode_prompt(text)[len(bos) :]
    if len(tokens) < _MIN_TOKENS:
        raise InputError(
            f"the calibration text has {len(tokens)} tokens, and needs at least {_MIN_TOKENS}",
            "calibration",
        )
    if len(tokens) < _ADVISED_TOKENS:
        log.warning(
            "the calibration text has only %d tokens; with %d or more, the file will be better",
            len(tokens),
            _ADVISED_TOKENS,
        )
    size = max(1, length - len(bos))
    starts = np.arange(0, len(tokens), size)
    if len(starts) > max_chunks:
        starts = np.linspace(0, len(tokens) - size, max_chunks).astype(int)
    return [bos + tokens[start : start + size] for start in starts]
