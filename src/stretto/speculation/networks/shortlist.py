"""The tokens that a draft network scores after its first pass, to save most of its output layer."""

import numpy as np
from numpy.typing import NDArray

from stretto.graph.program import SHORTLIST_GROUP

# Tokenizers number their tokens roughly by frequency, so these are the first ids. With the
# request's own tokens, they keep 97% of SmolLM2-135M's right guesses, and half as many keep 94%.
FREQUENT_TOKENS = 16_384


class Shortlist:
    """The frequent tokens and those of one sequence, each with its neighbours in the vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        self._groups = np.zeros(-(-vocab_size // SHORTLIST_GROUP), np.bool_)
        self._groups[: FREQUENT_TOKENS // SHORTLIST_GROUP] = True
        self._length = 0  # of the sequence, when it was last seen

    def groups_for(self, tokens: list[int]) -> NDArray[np.bool_]:
        """Return which groups to score, now that the sequence has these tokens."""
        new = np.array(tokens[self._length :], np.int64) // SHORTLIST_GROUP
        self._groups[new[new < len(self._groups)]] = True
        self._length = len(tokens)
        return self._groups
