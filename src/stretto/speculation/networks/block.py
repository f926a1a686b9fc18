"""Block drafting (DFlash): one pass of the network fills in a whole block of mask tokens."""

from collections.abc import Iterator

from stretto.graph.ops import Rows
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.speculation.controller import Controller, Forecast
from stretto.speculation.networks.base import NetworkDrafter
from stretto.speculation.networks.candidates import Candidate, candidates
from stretto.speculation.tree import Draft, Node


class BlockDrafter(NetworkDrafter):
    """Predicts every depth at once, so all nodes of one depth get the same candidate children."""

    def propose(self, controller: Controller) -> None:
        masks = min(
            self._network.block - 1,
            max(draft.max_depth for draft in controller.drafts),
            self._limits.context - max(len(draft.sequence.tokens) for draft in controller.drafts),
        )
        drafts = self._admit(controller, extra_rows=masks)
        if not drafts:
            return
        spans = []
        features: list[Rows] = []
        for draft in drafts:
            spans.append(self._block_span(draft, masks))
            features += self._features(self._states[draft.sequence], spans[-1])
        samples = iter(self._run(spans, features)["sample"].tolist())

        for draft, span in zip(drafts, spans, strict=True):
            state = self._states[draft.sequence]
            state.own.advance(state.own.pending - 1)  # The newest token has no features yet.
            self._drop_used_features(state)
            by_row = [candidates(next(samples), params) for params in span.logits_indices.values()]
            self._grow_tree(draft, by_row[1:], controller)

    def _block_span(self, draft: Draft, masks: int) -> Span:
        """Return a span of the pending tokens and the masks.

        The sampled rows mark the block, which starts with the newest token. That row's sample is
        not used, and each mask's row predicts the token in the mask's own place.
        """
        state = self._states[draft.sequence]
        cursor = draft.root.cursor
        assert cursor
        tokens = state.pending_tokens
        params = [SamplingParams(), cursor.params, *map(cursor.ahead, range(1, masks))]
        sampled = dict(enumerate(params, len(tokens) - 1))
        tokens += [self._network.mask] * masks
        return self._span(state, state.own.num_computed_tokens, tokens, sampled)

    def _grow_tree(
        self, draft: Draft, by_depth: list[list[Candidate]], controller: Controller
    ) -> None:
        """Give children to the nodes that a best-first walk reaches, and to no others."""

        def expand(node: Node) -> None:
            if node.depth < len(by_depth):
                first_choice = self._calibration.add_children(node, by_depth[node.depth])
                if first_choice and node is (draft.tip or draft.root):
                    draft.tip = first_choice

        controller.grow(draft, expand)

    def _forecasts(self, drafts: list[Draft], rows: int) -> Iterator[Forecast]:
        probabilities = []
        for draft in drafts:
            length = min(self._network.block - 1, draft.max_depth)
            probabilities += self._calibration.expected_chain(draft.root, length)
        yield Forecast(probabilities, self._costs.seconds(rows))
