"""Autoregressive drafters: one pass of the network for each level of the draft.

The network's first choices form a chain, whose end is the draft's tip. Their rivals become leaves.

The first pass decides the most, so it scores the whole vocabulary. For a lone draft on the CPU, the
later passes score a shortlist, and several of them run in one native call.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest

from stretto.graph.cache_kinds import STATE
from stretto.graph.ops import Rows
from stretto.graph.program import Chaining
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.speculation.controller import Controller, Forecast
from stretto.speculation.networks.base import DraftState, NetworkDrafter
from stretto.speculation.networks.candidates import Candidate, candidates
from stretto.speculation.networks.shortlist import Shortlist
from stretto.speculation.tree import Draft

# How many passes are forecast. The target's cost rises in leaps, so two more draft tokens may pay
# where one does not.
_FORECAST_PASSES = 4


class ChainDrafter(NetworkDrafter):
    """Drafts with a small model that has the target's vocabulary."""

    _POSITIONS_PER_PASS = 1

    @property
    def _reruns_chain(self) -> bool:
        """A recurrent state cannot drop a token, so each pass runs the whole chain tentatively."""
        return STATE in self._pools

    def propose(self, controller: Controller) -> None:
        # The drafts that are still growing, each with the network's features for its next pass.
        growing: dict[Draft, list[Rows]] = {
            draft: [] for draft in self._admit(controller, extra_rows=0)
        }
        while growing:
            chains = self._chains_for(list(growing))
            if chains:
                growing = self._extend_in_chain(chains, growing, controller)
            else:
                growing = self._extend(growing)
            rows = len(growing)
            if self._reruns_chain:
                rows = sum(draft.tip.depth for draft in growing if draft.tip)
                if rows > self._limits.tree_rows:
                    return
            if growing and not controller.is_worthwhile(self._forecasts(list(growing), rows)):
                return

    def _extend(self, growing: dict[Draft, list[Rows]]) -> dict[Draft, list[Rows]]:
        """Add a level to each draft in one pass, and return the drafts that can take another."""
        spans = []
        features: list[Rows] = []
        for draft, own_features in growing.items():
            spans.append(self._next_span(draft))
            features += own_features or self._features(self._states[draft.sequence], spans[-1])
        outputs = self._run(spans, features)

        still_growing: dict[Draft, list[Rows]] = {}
        for number, (draft, span) in enumerate(zip(growing, spans, strict=True)):
            (params,) = span.logits_indices.values()
            if self._add_level(draft, self._candidates(outputs, number, params)):
                still_growing[draft] = growing[draft] if self._reruns_chain else []
                if "features" in outputs:
                    still_growing[draft].append(outputs["features"][number].copy())
        return still_growing

    def _add_level(self, draft: Draft, found: list[Candidate]) -> bool:
        """Add the result of one pass to a draft, and return whether it can take another."""
        state = self._states[draft.sequence]
        self._note_cached(state, draft)
        tip = self._calibration.add_children(draft.tip or draft.root, found)
        if not tip:
            return False
        draft.tip = tip
        return bool(tip.cursor) and tip.depth < draft.max_depth and state.own.reserve(tip.depth)

    def _chains_for(self, drafts: list[Draft]) -> Chaining | None:
        """Return the chains, if they suit the next passes. A grammar's next mask is not known."""
        cursor = drafts[0].tip.cursor if len(drafts) == 1 and drafts[0].tip else None
        return self._chains if cursor and cursor.params.allowed is None else None

    def _extend_in_chain(
        self, chains: Chaining, growing: dict[Draft, list[Rows]], controller: Controller
    ) -> dict[Draft, list[Rows]]:
        """Add levels to a lone draft, as long as the network stays sure enough."""
        ((draft, features),) = growing.items()
        state = self._states[draft.sequence]
        min_logprobs = self._min_logprobs(draft, controller, chains.max_steps)
        spans = self._chain_spans(draft, 1 + len(min_logprobs))
        state.shortlist = state.shortlist or Shortlist(self._vocab_size)
        shortlist = state.shortlist.groups_for(draft.sequence.tokens)

        started = time.perf_counter()
        first_features = features[0] if features else None
        samples, last_features = chains.run(spans, first_features, shortlist, min_logprobs)
        self._chain_costs.record(1, (time.perf_counter() - started) / len(samples))

        for span, sample in zip(spans, samples.tolist(), strict=False):
            if not self._add_level(draft, candidates(sample, span.logits_indices[0])):
                return {}
        return {draft: [last_features.copy()] if features else []}

    def _min_logprobs(self, draft: Draft, controller: Controller, most: int) -> list[float]:
        """For each pass after the next that could pay, how sure those before it must have been."""
        assert draft.tip
        own = self._states[draft.sequence].own
        passes = min(most, draft.max_depth - draft.tip.depth)
        _, *break_even = controller.break_even_chain(passes, self._chain_costs.seconds(1))
        if_certain = draft.tip.cumulative_probability * self._calibration.first_choice_rate
        min_logprobs = []
        for depth, needed in enumerate(break_even, draft.tip.depth + 1):
            if needed > if_certain or not own.reserve(depth):
                break
            min_logprobs.append(math.log(needed / if_certain) if needed else -math.inf)
        return min_logprobs

    def _chain_spans(self, draft: Draft, count: int) -> list[Span]:
        """Return a span for each of the next passes. Only the first one's token is known."""
        assert draft.tip
        assert draft.tip.cursor
        state = self._states[draft.sequence]
        first = self._next_span(draft)
        spans = [first]
        for ahead in range(1, count):
            start = first.start + ahead * self._POSITIONS_PER_PASS
            span = self._span(state, start, [0], {0: draft.tip.cursor.ahead(ahead)})
            spans.append(replace(span, pages=first.pages))
        return spans

    def _candidates(
        self, outputs: Mapping[str, Rows], row: int, params: SamplingParams
    ) -> list[Candidate]:
        return candidates(outputs["sample"][row].tolist(), params)

    def _next_span(self, draft: Draft) -> Span:
        """Return the rows of a draft's next pass: first its pending tokens, and later its tip."""
        state = self._states[draft.sequence]
        node = draft.tip or draft.root
        assert node.cursor
        start = state.own.num_computed_tokens
        tokens = state.pending_tokens
        if draft.tip:
            tokens = node.path if self._reruns_chain else [node.token]
            start += node.depth - len(tokens)
        span = self._span(state, start, tokens, {len(tokens) - 1: node.cursor.params})
        if draft.tip and self._reruns_chain:
            return replace(span, parents=range(-1, len(tokens) - 1))  # A tree is tentative.
        return span

    def _note_cached(self, state: DraftState, draft: Draft) -> None:
        """Record what the pass that has just run left in the network's KV cache."""
        if not draft.tip:
            state.own.advance(state.own.pending)
            state.cached_draft = []  # If a burst came between, `follow` has not cleared it.
            self._drop_used_features(state)
        elif not (self._reads_features or self._reruns_chain):
            # Only then is a draft token's entry the same as if it had been a real token.
            state.cached_draft = draft.tip.path

    def _forecasts(self, drafts: list[Draft], rows: int) -> Iterator[Forecast]:
        chains = []
        for draft in drafts:
            tip = draft.tip or draft.root
            length = min(_FORECAST_PASSES, draft.max_depth - tip.depth)
            chains.append(self._calibration.expected_chain(tip, length))
        later_costs = self._chain_costs if self._chains and len(drafts) == 1 else self._costs
        costs = later_costs if drafts[0].tip else self._costs
        for level in zip_longest(*chains, fillvalue=0.0):
            yield Forecast(list(level), costs.seconds(rows) or self._costs.seconds(rows))
            costs = later_costs
            rows = rows + len(drafts) if self._reruns_chain else len(drafts)


class HeadDrafter(ChainDrafter):
    """Drafts with a multi-token prediction (MTP) head.

    Each row reads the features from which its token was sampled: the target's for a real token,
    and the head's own for a draft token.
    """

    _FEATURE_LAG = 1


class AssistantDrafter(HeadDrafter):
    """Drafts with Gemma's assistant, a head that attends to the target's KV cache.

    It caches nothing itself, and runs every draft token at the sequence's newest position.
    """

    _POSITIONS_PER_PASS = 0

    def _catch_up(self, state: DraftState, end: int) -> None:
        state.own.advance(max(end - state.own.num_computed_tokens, 0))
        self._drop_used_features(state)

    def _next_span(self, draft: Draft) -> Span:
        target = draft.sequence
        node = draft.tip or draft.root
        assert node.cursor
        sampled = {0: node.cursor.params}
        span = self._span(self._states[target], target.num_computed_tokens, [node.token], sampled)
        return replace(span, pages=target.tables)
