"""What all network drafters share: keeping the network's KV cache in step with the target's.

A network has a KV cache of its own, for the same tokens as the target's and with prefix caching of
its own. Some networks also read features, which are hidden states of the target. Where the target
found a prefix in its cache and so computed no features, they count as zeros.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Rows
from stretto.graph.program import Chaining, Graph, Program
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import PAGE, Limits, Span, tokens_before
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence
from stretto.models.drafters.network import Network
from stretto.speculation.controller import Controller, Forecast
from stretto.speculation.costs import StepCosts
from stretto.speculation.drafter import Drafter
from stretto.speculation.networks.candidates import TOP_LOGPROBS, Calibration
from stretto.speculation.networks.shortlist import FREQUENT_TOKENS, Shortlist
from stretto.speculation.tree import Draft

# A step that drafts leaves about so many rows of backlog, which are no reason to stop drafting.
_USUAL_BACKLOG = 4
# A long prompt's middle is left out in multiples of this, so that a chat's next turn often leaves
# out the same tokens and finds the network's pages in the cache.
_SKIP_UNIT = 256


@dataclass(eq=False)
class DraftState:
    """A network's state for one of the target's sequences.

    Its backlog is the tokens that the target has computed and the network has not.
    """

    own: Sequence  # has a copy of the target's tokens, and holds the network's pages
    skipped: int  # how many of the target's early tokens the copy leaves out
    features: dict[int, Rows] = field(default_factory=dict)  # by position, until they are used
    cached_draft: list[int] = field(default_factory=list)  # draft tokens that its KV cache holds
    shortlist: Shortlist | None = None  # once it has drafted in a chain
    times_deferred: int = 0  # steps in a row in which only the backlog prevented a draft

    @property
    def pending_tokens(self) -> list[int]:
        """The backlog, and then the sequence's newest token."""
        return self.own.tokens[self.own.num_computed_tokens :]


class NetworkDrafter(Drafter):
    """Runs a draft network. Subclasses say which rows to run, and how they become a tree."""

    _FEATURE_LAG = 0  # by how many positions a row's features lie behind its token

    def __init__(
        self,
        network: Network,
        graph: Graph,
        program: Program,
        limits: Limits,
        pools: Mapping[CacheKind, PagePool],
        min_confidence: float,
        open_chains: Callable[[], Chaining | None],
    ) -> None:
        self._network = network
        self._program = program
        self._limits = limits
        self._pools = pools
        self._vocab_size = graph.vocabulary
        self._reads_features = bool(graph.inputs)
        width = graph.inputs["features"].width if graph.inputs else 0
        self._zero_features = np.zeros(width, np.float32)
        self._states: dict[Sequence, DraftState] = {}
        self._costs = StepCosts()  # of the network's own passes
        self._calibration = Calibration(min_confidence)
        is_large = self._vocab_size > FREQUENT_TOKENS
        self._chains = open_chains() if is_large and not network.block else None
        self._chain_costs = StepCosts()  # of one step within a chain

    def retain(self, sequences: Collection[Sequence]) -> None:
        for sequence in self._states.keys() - sequences:
            self._states.pop(sequence).own.release()

    def _state(self, sequence: Sequence) -> DraftState:
        """Return the network's state for a sequence, with the tokens that it has by now."""
        tokens = sequence.tokens
        if sequence not in self._states:
            skipped = self._skipped_tokens(len(tokens))
            own = Sequence(
                tokens[: skipped.start] + tokens[skipped.stop :],
                self._pools,
                shares=sequence.shares,
                cache_salt=sequence.cache_salt,
            )
            self._states[sequence] = DraftState(own, len(skipped))
        state = self._states[sequence]
        state.own.tokens += tokens[state.skipped + len(state.own.tokens) :]
        return state

    def _skipped_tokens(self, length: int) -> range:
        """Return the part of a prompt that the network never sees.

        The first page stays, because models rest their attention on the first tokens.
        """
        excess = max(length - (self._network.max_prompt or length), 0)
        return range(PAGE, PAGE + excess - excess % _SKIP_UNIT)

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        state = self._state(sequence)
        computed = sequence.num_computed_tokens
        if features is not None:
            state.features.update(enumerate(features.copy(), computed - len(features)))
        computed = max(computed - state.skipped, 0)

        # The network has already cached those of its draft tokens that were accepted.
        backlog = state.own.tokens[state.own.num_computed_tokens : computed]
        state.own.advance(_common_prefix_length(state.cached_draft, backlog))
        state.cached_draft = []

        # While no draft is asked for, the backlog grows, since it may never be needed. Features
        # cannot be had again, so they are used page by page, for the next turn to find the pages.
        max_backlog = PAGE if is_prompt or self._reads_features else self._limits.rows
        if computed - state.own.num_computed_tokens >= max_backlog:
            self._catch_up(state, computed)

    def _catch_up(self, state: DraftState, end: int) -> None:
        """Prefill the network's KV cache up to position `end`, as far as it has pages."""
        own = state.own
        own.reuse()
        while own.num_computed_tokens < end:
            start = own.num_computed_tokens
            rows = min(end - start, self._limits.rows)
            if not own.reserve(rows):
                break
            span = self._span(state, start, own.tokens[start : start + rows], {})
            self._run([span], self._features(state, span))
            own.advance(rows)
        self._drop_used_features(state)

    def _drop_used_features(self, state: DraftState) -> None:
        next_row = min(state.own.num_computed_tokens, len(state.own.tokens) - 1)
        oldest = next_row - self._FEATURE_LAG
        state.features = {at: row for at, row in state.features.items() if at >= oldest}

    def _span(
        self,
        state: DraftState,
        start: int,
        tokens: list[int],
        sampled: Mapping[int, SamplingParams],
    ) -> Span:
        """Return a span for the network, whose vocabulary may be shorter than the target's."""
        size = self._vocab_size
        return Span(
            [token if token < size else 0 for token in tokens],
            start,
            state.own.tables,
            {
                row: replace(params.within(size), alternatives=TOP_LOGPROBS)
                for row, params in sampled.items()
            },
            before=tokens_before(state.own.tokens, start),
        )

    def _features(self, state: DraftState, span: Span) -> list[Rows]:
        """Return the target's features for each row of a span, if the network reads features."""
        if not self._reads_features:
            return []
        positions = [position - self._FEATURE_LAG for position in span.positions()]
        return [state.features.get(position, self._zero_features) for position in positions]

    def _run(self, spans: list[Span], features: list[Rows]) -> Mapping[str, Rows]:
        """Run one pass of the network, and record its time."""
        started = time.perf_counter()
        outputs = self._program.run(spans, {"features": np.stack(features)} if features else None)
        self._costs.record(sum(len(span.tokens) for span in spans), time.perf_counter() - started)
        return outputs

    def _admit(self, controller: Controller, extra_rows: int) -> list[Draft]:
        """Return the drafts for the network's first pass, with their pages reserved.

        Each draft takes a row for each of its pending tokens, and `extra_rows` more.
        """
        states = [self._state(draft.sequence) for draft in controller.drafts]
        if not (controller.must_explore or self._is_worth_starting(controller, states, extra_rows)):
            return []
        admitted = []
        rows = 0
        for draft in controller.drafts[: self._limits.logits_rows // (1 + extra_rows)]:
            state = self._states[draft.sequence]
            state.times_deferred = 0
            if rows + state.own.pending + extra_rows > self._limits.rows:
                self._catch_up(state, len(state.own.tokens) - 1)
            needed = state.own.pending + extra_rows
            if 0 < needed <= self._limits.rows - rows and state.own.reserve(needed):
                admitted.append(draft)
                rows += needed
        return admitted

    def _is_worth_starting(
        self, controller: Controller, states: list[DraftState], extra_rows: int
    ) -> bool:
        """Ask the controller whether drafting pays: by itself, and then with the backlog."""
        rows = len(states) * (1 + extra_rows)
        if not controller.is_worthwhile(self._forecasts(controller.drafts, rows)):
            self._calibration.drift_to_prior()
            return False
        # A backlog is paid for once and serves many steps, so it weighs less with each deferral.
        backlog = sum((each.own.pending - 1) // (1 + each.times_deferred) ** 2 for each in states)
        if backlog <= _USUAL_BACKLOG * len(states):
            return True
        if controller.is_worthwhile(self._forecasts(controller.drafts, rows + backlog)):
            return True
        for state in states:
            state.times_deferred += 1
        return False

    def _forecasts(self, drafts: list[Draft], rows: int) -> Iterator[Forecast]:
        """Yield a forecast for each of the network's next passes. The first pass has `rows`."""
        raise NotImplementedError


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))
