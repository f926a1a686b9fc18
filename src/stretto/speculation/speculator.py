"""Speculative decoding as the step loop sees it.

A decode step calls `draft` before the target's forward pass, `accepted_path` on each tree's
samples, and then `learn`. Every step, prefill included, ends with `follow`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stretto.base.settings import SpeculationSettings
from stretto.graph.ops import Rows
from stretto.graph.step import Limits, Span, tokens_before
from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Controller
from stretto.speculation.costs import StepCosts
from stretto.speculation.drafter import Drafter
from stretto.speculation.lookup import LookupDrafter
from stretto.speculation.tree import Cursor, Draft, Node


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


def _lookup_drafter(settings: SpeculationSettings, has_network: bool) -> LookupDrafter | None:
    """Beside a network, --spec-lookup-chain overrides what --spec-type says of lookup."""
    min_match = settings.spec_lookup_chain_min
    max_chain = settings.spec_lookup_chain
    if has_network and max_chain >= 0:
        return LookupDrafter(min_match, max_chain) if max_chain else None
    return LookupDrafter(min_match, None) if {"auto", "lookup"} & settings.spec_types else None


class Speculator:
    """Owns an engine's drafters, and the measured costs of the target's steps."""

    def __init__(
        self, network: Drafter | None, limits: Limits, settings: SpeculationSettings
    ) -> None:
        self._limits = limits
        self._settings = settings
        self._costs = StepCosts()
        self._network = network
        self._lookup = _lookup_drafter(settings, has_network=network is not None)
        # Lookup is nearly free, so it goes first. A network then runs only if it can add to that.
        self._drafters = [each for each in (self._lookup, network) if each]
        self._drafts: list[Draft] = []  # of the step under way

    def retain(self, sequences: Collection[Sequence]) -> None:
        """Drop the drafters' state for all sequences but these."""
        for drafter in self._drafters:
            drafter.retain(sequences)

    def draft(self, batch: list[Decoding]) -> dict[Sequence, Span]:
        """Return a tree for each sequence where one pays, for a step that only decodes."""
        self._drafts = []
        costs = None if self._settings.verify_width else self._costs
        max_draft_tokens = min(self._limits.tree_rows, self._limits.logits_rows) - len(batch)
        lacks_baseline = costs is not None and not costs.is_measured(len(batch))
        if max_draft_tokens <= 0 or lacks_baseline:
            return {}
        self._drafts = [draft for draft in map(self._empty_draft, batch) if draft.max_depth > 0]
        if not self._drafts:
            return {}
        controller = Controller(self._drafts, len(batch), max_draft_tokens, costs)
        if controller.min_probability >= 1:
            return {}

        for drafter in self._drafters:
            drafter.propose(controller)
        if self._lookup and self._network:  # Lookup goes on where the network has stopped.
            controller.drafts = [draft for draft in self._drafts if draft.tip]
            self._lookup.propose(controller)

        return {
            draft.sequence: _tree_span(draft, chosen)
            for draft, chosen in controller.choose().items()
            if draft.sequence.reserve(1 + len(chosen))
        }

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

    def learn(self, rows: int, seconds: float) -> None:
        """Update the costs and the acceptance rates after a step that only decoded."""
        self._costs.record(rows, seconds)
        for draft in self._drafts:
            draft.learn(draft.sequence.tokens[draft.start_length :])

    def follow(self, features: Mapping[Sequence, Rows | None], *, is_prompt: bool) -> None:
        """Show the drafters each sequence that goes on, with the features of its accepted rows."""
        for sequence, rows in features.items():
            for drafter in self._drafters:
                drafter.follow(sequence, rows, is_prompt=is_prompt)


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
        before=tokens_before(sequence.tokens, sequence.num_computed_tokens),
    )
