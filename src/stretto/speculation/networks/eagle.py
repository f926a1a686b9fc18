"""Drafting with an EAGLE-3 head. models/drafters/eagle3.py describes its inputs and outputs."""

from collections.abc import Mapping

import numpy as np

from stretto.graph.ops import Rows
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.memory.sequence import Sequence
from stretto.speculation.networks.candidates import Candidate, candidates_from_logits
from stretto.speculation.networks.chain import ChainDrafter


class EagleDrafter(ChainDrafter):
    """The head's row at a position has the target's features there, and the token after them."""

    def _skipped_tokens(self, length: int) -> range:
        return range(1)  # No features come before the first token.

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        if features is not None:
            rows = np.zeros((len(features), len(self._zero_features)), np.float32)
            rows[:, : features.shape[1]] = features
            features = rows
        super().follow(sequence, features, is_prompt=is_prompt)

    def _run(self, spans: list[Span], features: list[Rows]) -> Mapping[str, Rows]:
        outputs = super()._run(spans, features)
        states = outputs["features"]
        rows = np.zeros((len(states), len(self._zero_features)), np.float32)
        rows[:, -states.shape[1] :] = states
        return {"features": rows, "logits": outputs["logits"]}

    def _candidates(
        self, outputs: Mapping[str, Rows], row: int, params: SamplingParams
    ) -> list[Candidate]:
        assert self._network.scored_tokens is not None
        return candidates_from_logits(outputs["logits"][row], self._network.scored_tokens, params)
