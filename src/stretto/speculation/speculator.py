"""Speculative decoding as the step loop sees it.

A step calls `draft` before the target's forward pass, `accepted_path` on each tree's samples, and
then `learn` and `follow`. Every new token of an answer, also from a burst, goes to `observe`.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median

from stretto.base.settings import SpeculationSettings
from stretto.graph.ops import Rows
from stretto.graph.step import Limits, Span, tokens_before
from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Controller, Credit
from stretto.speculation.costs import Costs, CostsBesidePrefill, StepCosts
from stretto.speculation.counts import Counts
from stretto.speculation.drafter import Drafter
from stretto.speculation.lookup import LookupDrafter
from stretto.speculation.ngram import NgramDrafter
from stretto.speculation.tree import Cursor, Draft, Node

_MIN_PREFILL_ROWS = 16  # A shorter chunk is timed mostly by reading the weights, not by its rows.
_PREFILL_SAMPLES = 5  # Their median ignores a stray slow step.


@dataclass(frozen=True)
class Decoding:
    """A sequence in its decode phase: only its newest token has yet to be run."""

    sequence: Sequence
    cursor: Cursor
    max_draft_depth: int  # how many tokens the answer may still have after the next
    is_first_step: bool


def accepted_path(span: Span, sampled: list[int]) -> list[int]:
    """Return the root's row, and each row whose token the target sampled at the row before."""
    edges = zip(span.parents or (), span.tokens, strict=False)
    children = {edge: row for row, edge in enumerate(edges)}
    path = [0]
    while (path[-1], sampled[path[-1]]) in children:
        path.append(children[path[-1], sampled[path[-1]]])
    return path


def choose_drafters(
    settings: SpeculationSettings, network: Drafter | None, primed: Counts | None = None
) -> list[Drafter]:
    """Return the drafters that the settings ask for, the cheapest first.

    A network then runs only if it can add to what the others have proposed.
    """
    drafters: list[Drafter] = []
    min_match = settings.spec_lookup_chain_min
    max_chain = settings.spec_lookup_chain
    if network and max_chain >= 0:  # --spec-lookup-chain overrides --spec-type.
        if max_chain:
            drafters.append(LookupDrafter(min_match, max_chain))
    elif settings.asks_for("lookup"):
        drafters.append(LookupDrafter(min_match, None))
    if settings.asks_for("ngram"):
        drafters.append(NgramDrafter(primed))
    if network:
        drafters.append(network)
    return drafters


class Speculator:
    """Owns an engine's drafters, and the measured costs of the target's steps."""

    def __init__(
        self,
        drafters: list[Drafter],
        limits: Limits,
        rows_per_pass: int,
        settings: SpeculationSettings,
    ) -> None:
        self._rows_per_pass = rows_per_pass
        self._drafters = drafters
        self._limits = limits
        self._settings = settings
        self._costs = StepCosts()  # of steps that only decode
        self._credit = Credit()
        self._prefill_row_seconds: deque[float] = deque(maxlen=_PREFILL_SAMPLES)
        self._drafts: list[Draft] = []  # of the step under way

    def retain(self, sequences: Collection[Sequence]) -> None:
        """Drop the drafters' state for all sequences but these."""
        for drafter in self._drafters:
            drafter.retain(sequences)

    def draft(self, batch: list[Decoding], prefill: list[Span]) -> dict[Sequence, Span]:
        """Return a tree for each sequence where one pays. `prefill` is the rest of the step."""
        self._drafts = []
        max_draft_tokens = self._rows_for_trees(prefill) - len(batch)
        if not batch or max_draft_tokens <= 0:
            return {}
        costs: Costs | None = None
        if not self._settings.verify_width:
            costs = self._known_costs(len(batch), has_prefill=bool(prefill))
            if not (costs and self._credit.allows_draft()):
                return {}
        self._drafts = [draft for draft in map(self._empty_draft, batch) if draft.max_depth > 0]
        if not self._drafts:
            return {}
        controller = Controller(self._drafts, len(batch), max_draft_tokens, costs)
        if controller.min_probability >= 1:
            return {}

        for drafter in self._drafters:
            drafter.propose(controller)
        for drafter in self._drafters:
            drafter.extend(controller)
        chosen = controller.choose()
        if costs:
            self._credit.add(controller.expected_gain())

        return {
            draft.sequence: _tree_span(draft, nodes)
            for draft, nodes in chosen.items()
            if draft.sequence.reserve(1 + len(nodes))
        }

    def _rows_for_trees(self, prefill: list[Span]) -> int:
        limits = self._limits
        # A pipeline would cut a step of more rows, and a tree must lie in one forward pass.
        rows = min(limits.rows, self._rows_per_pass) - sum(len(span.tokens) for span in prefill)
        logits_rows = limits.logits_rows - sum(len(span.logits_indices) for span in prefill)
        return min(limits.tree_rows, rows, logits_rows)

    def _known_costs(self, batch_size: int, *, has_prefill: bool) -> Costs | None:
        """Return the costs of this step's draft tokens, once steps without any have been timed."""
        if not has_prefill:
            return self._costs if self._costs.is_measured(batch_size) else None
        plain_seconds = self._costs.seconds(batch_size)
        if not (plain_seconds and self._prefill_row_seconds):
            return None
        return CostsBesidePrefill(batch_size, plain_seconds, median(self._prefill_row_seconds))

    def _empty_draft(self, decoding: Decoding) -> Draft:
        settings = self._settings
        tokens = decoding.sequence.tokens
        root = Node(tokens[-1])
        root.cursor = decoding.cursor
        max_nodes = min(settings.draft_nodes, self._limits.context - len(tokens))
        max_depth = min(max_nodes, decoding.max_draft_depth, self._limits.max_tree_depth)
        if settings.spec_draft_n_max >= 0:
            max_depth = min(max_depth, settings.spec_draft_n_max)
        return Draft(
            decoding.sequence,
            start_length=len(tokens),
            root=root,
            max_depth=max_depth,
            max_nodes=max_nodes,
            may_branch=settings.ddtree,
            is_first_step=decoding.is_first_step,
        )

    def learn(self, rows: int, seconds: float, *, has_prefill: bool) -> None:
        """Update the costs and the acceptance rates after a step of so many rows."""
        if not has_prefill:
            self._costs.record(rows, seconds)
        elif rows >= _MIN_PREFILL_ROWS:
            self._prefill_row_seconds.append(seconds / rows)
        for draft in self._drafts:
            draft.learn(draft.sequence.tokens[draft.start_length :])

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        """Show the drafters a sequence that goes on, with the features of its accepted rows."""
        for drafter in self._drafters:
            drafter.follow(sequence, features, is_prompt=is_prompt)

    def observe(self, sequence: Sequence, count: int) -> None:
        """Tell the drafters that an answer has so many new tokens, even if they are its last."""
        for drafter in self._drafters:
            drafter.observe(sequence, count)


def _tree_span(draft: Draft, chosen: list[Node]) -> Span:
    """Return the span that verifies these nodes. The target samples a token at every row."""
    sequence = draft.sequence
    nodes, parents = draft.rows(chosen)
    return Span(
        [node.token for node in nodes],
        sequence.num_computed_tokens,
        sequence.tables,
        {row: node.cursor.params for row, node in enumerate(nodes) if node.cursor},
        parents=parents,
        pinned=sequence.pinned,
        rope_lag=sequence.rope_lag,
        adapter_scales=sequence.adapter_scales,
        before=tokens_before(sequence.tokens, sequence.num_computed_tokens),
    )
