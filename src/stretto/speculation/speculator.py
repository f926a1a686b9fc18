"""The draft part of the step loop."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stretto.base.settings import SpeculationSettings
from stretto.graph.ops import Rows
from stretto.graph.step import Limits, Span, tokens_before
from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Costs, Round
from stretto.speculation.drafter import Drafter
from stretto.speculation.lookup import Lookup
from stretto.speculation.tree import Draft, Node, Place


@dataclass(frozen=True)
class Decoding:
    """A sequence that needs only its newest token run."""

    sequence: Sequence
    place: Place
    room: int  # tokens that it can use after the next
    is_first: bool


def walk(span: Span, drawn: list[int]) -> list[int]:
    """The rows whose tokens are those that their parents drew."""
    rows = {key: row for row, key in enumerate(zip(span.parents or (), span.tokens, strict=False))}
    path = [0]
    while row := rows.get((path[-1], drawn[path[-1]])):
        path.append(row)
    return path


class Speculator:
    def __init__(
        self, network: Drafter | None, limits: Limits, settings: SpeculationSettings
    ) -> None:
        self._limits, self._settings, self._costs = limits, settings, Costs()
        self._drafters = [network] if network else []
        chain = (
            None if settings.spec_lookup_chain < 0 or not network else settings.spec_lookup_chain
        )
        if chain or (chain is None and {"auto", "lookup"} & settings.spec_types):
            self._drafters.insert(0, Lookup(settings.spec_lookup_chain_min, chain))
        self._drafts: list[Draft] = []

    def retain(self, sequences: Collection[Sequence]) -> None:
        for drafter in self._drafters:
            drafter.retain(sequences)

    def draft(self, decoding: list[Decoding]) -> dict[Sequence, Span]:
        """A tree for each sequence where that pays, for a step that has only these."""
        self._drafts = []
        limits, is_fixed = self._limits, bool(self._settings.verify_width)
        room = min(limits.tree_rows, limits.logits_rows) - len(decoding)
        if room <= 0 or not (is_fixed or self._costs.knows(len(decoding))):
            return {}
        self._drafts = [draft for draft in map(self._begin, decoding) if draft.depth > 0]
        if not self._drafts:
            return {}
        round = Round(self._drafts, len(decoding), room, None if is_fixed else self._costs)
        if round.least >= 1:
            return {}
        for drafter in self._drafters:
            drafter.grow(round)
        if len(self._drafters) > 1:  # History goes on where the network has stopped.
            round.drafts = [draft for draft in self._drafts if draft.tip]
            self._drafters[0].grow(round)
        spans = {}
        for draft, chosen in round.choose().items():
            sequence, (nodes, parents) = draft.sequence, draft.rows(chosen)
            if sequence.reserve(len(nodes)):
                draws = {row: node.place.draw for row, node in enumerate(nodes) if node.place}
                tokens = [node.token for node in nodes]
                before = tokens_before(sequence.tokens, sequence.num_computed_tokens)
                spans[sequence] = Span(
                    tokens,
                    sequence.num_computed_tokens,
                    sequence.tables,
                    draws,
                    parents,
                    sequence.pinned,
                    before,
                )
        return spans

    def _begin(self, each: Decoding) -> Draft:
        settings, root = self._settings, Node(each.sequence.tokens[-1])
        root.place = each.place
        size = min(settings.draft_nodes, self._limits.context - len(each.sequence.tokens))
        depth = min(
            size, each.room, size if settings.spec_draft_n_max < 0 else settings.spec_draft_n_max
        )
        depth = min(depth, self._limits.max_tree_depth)
        return Draft(
            each.sequence,
            len(each.sequence.tokens),
            root,
            depth,
            size,
            settings.ddtree,
            each.is_first,
        )

    def follow(self, features: Mapping[Sequence, Rows | None], *, is_prompt: bool) -> None:
        """After a step, with each sequence that goes on and the features of the rows it kept."""
        for sequence, rows in features.items():
            for drafter in self._drafters:
                drafter.follow(sequence, rows, is_prompt=is_prompt)

    def learn(self, rows: int, seconds: float) -> None:
        """After a step that only decoded."""
        self._costs.record(rows, seconds)
        for draft in self._drafts:
            draft.learn(draft.sequence.tokens[draft.length :])
