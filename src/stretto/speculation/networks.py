"""Drafts from a network: a small model, a head on the target's features, or a block drafter.

A network has pages of its own, for the same tokens as the target's and with the same prefix cache.
Features that the target never computed, because it had those pages, count as zeros.
"""

import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from operator import eq

import numpy as np

from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.ops import Rows
from stretto.graph.program import Graph, Program
from stretto.graph.sampling import SamplingParams, Slot, gumbel_noise
from stretto.graph.step import PAGE, Limits, Span, tokens_before
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence
from stretto.models.drafters.network import Kind, Network
from stretto.speculation.controller import Costs, Round
from stretto.speculation.drafter import Drafter
from stretto.speculation.tree import Draft, Node, Rate, Rates

_CANDIDATES, _SIBLINGS = 10, 4
_FORESIGHT = 4  # steps of a chain
_BAND = 2 / 3  # of the log-odds of a guess
_SLIGHT_BACKLOG = 4  # rows, as a round of drafting leaves them
_HOPE = 0.8  # for a network's first choice. The rate drifts back to it while no draft is made.


@dataclass(eq=False)
class _Track:
    own: Sequence
    features: dict[int, Rows] = field(default_factory=dict)  # by position
    guessed: list[int] = field(default_factory=list)  # stored behind the sequence's own tokens
    declined: int = 0  # rounds in which only its backlog stood in the way of a draft


def candidates(sample: list[float], draw: SamplingParams) -> list[tuple[int, float]]:
    """The drawn token and its rivals, each with its share once the draw's noise is counted in."""
    drawn, count = int(sample[Slot.TOKEN]), draw.alternatives or 0
    if drawn < 0:
        return []
    best = zip(
        map(int, sample[Slot.BEST_TOKENS :][:count]), sample[Slot.BEST_LOGPROBS :], strict=False
    )
    scores = {drawn: sample[Slot.LOGPROB]} | {t: score for t, score in best if draw.allows(t)}
    covered = 1.0 if draw.allowed else sum(map(math.exp, scores.values()))
    if not draw.is_greedy:
        floor = min(max(scores.values()) + draw.log_min_p, scores[drawn])
        noise = gumbel_noise(np.array(list(scores), np.uint32), draw.key).tolist()
        pairs = zip(scores.items(), noise, strict=True)
        scores = {t: score + draw.temperature * n for (t, score), n in pairs if score >= floor}
    top = max(scores.values())
    weights = {token: math.exp(score - top) for token, score in scores.items()}
    rivals = sorted(weights.keys() - {drawn}, key=lambda token: -weights[token])
    scale = covered / sum(weights.values())
    # The scores know nothing of penalties, so whichever token was drawn gets the greatest share.
    shares = sorted((weight * scale for weight in weights.values()), reverse=True)
    return list(zip((drawn, *rivals[: _SIBLINGS - 1]), shares, strict=False))


class _NetworkDrafter(Drafter):
    _LAG = 0  # positions by which a row's features lie behind its token

    def __init__(
        self,
        network: Network,
        graph: Graph,
        program: Program,
        limits: Limits,
        pools: Mapping[CacheKind, PagePool],
        least_confidence: float,
    ) -> None:
        self._network, self._program, self._limits, self._pools = network, program, limits, pools
        self._vocabulary, self._least_confidence = graph.vocabulary, least_confidence
        self._zeros = np.zeros(graph.inputs["features"].width, "f4") if graph.inputs else None
        self._tracks: dict[Sequence, _Track] = {}
        self._costs, self._rates, self._first_choice = Costs(), Rates(), Rate(_HOPE)

    def retain(self, sequences: Collection[Sequence]) -> None:
        for sequence in self._tracks.keys() - sequences:
            self._tracks.pop(sequence).own.release()

    def _track(self, sequence: Sequence) -> _Track:
        if sequence not in self._tracks:
            self._tracks[sequence] = _Track(
                Sequence(
                    sequence.tokens,
                    self._pools,
                    shares=sequence.shares,
                    cache_salt=sequence.cache_salt,
                )
            )
        return self._tracks[sequence]

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        track = self._track(sequence)
        own, guessed, track.guessed = track.own, track.guessed, []
        if features is not None:
            track.features.update(
                enumerate(features.copy(), sequence.num_computed_tokens - len(features))
            )
        right = list(
            takewhile(
                bool,
                map(
                    eq, guessed, own.tokens[own.num_computed_tokens : sequence.num_computed_tokens]
                ),
            )
        )
        own.advance(len(right))
        # While no draft is asked for, rows gather: they may never be needed. Features cannot be
        # had again, so those are used before the answer ends and its next turn finds its pages.
        most = PAGE if is_prompt or self._zeros is not None else self._limits.rows
        if sequence.num_computed_tokens - own.num_computed_tokens >= most:
            self._catch_up(track, sequence.num_computed_tokens)

    def _catch_up(self, track: _Track, end: int) -> None:
        own = track.own
        own.reuse()
        while (rows := min(end - own.num_computed_tokens, self._limits.rows)) > 0 and own.reserve(
            rows
        ):
            span = self._span(
                track,
                own.num_computed_tokens,
                own.tokens[own.num_computed_tokens : own.num_computed_tokens + rows],
                {},
            )
            self._run([span], self._features(track, span))
            own.advance(rows)
        self._forget(track)

    def _forget(self, track: _Track) -> None:
        oldest = min(track.own.num_computed_tokens, len(track.own.tokens) - 1) - self._LAG
        track.features = {at: row for at, row in track.features.items() if at >= oldest}

    def _span(
        self, track: _Track, start: int, tokens: list[int], wanted: Mapping[int, SamplingParams]
    ) -> Span:
        """The two models may pad their vocabularies differently."""
        size = self._vocabulary
        draws = {
            row: replace(draw.within(size), alternatives=_CANDIDATES)
            for row, draw in wanted.items()
        }
        known, before = (
            [t if t < size else 0 for t in tokens],
            tokens_before(track.own.tokens, start),
        )
        return Span(known, start, track.own.tables, draws, before=before)

    def _features(self, track: _Track, span: Span) -> list[Rows]:
        if self._zeros is None:
            return []
        return [track.features.get(at - self._LAG, self._zeros) for at in span.positions()]

    def _run(self, spans: list[Span], features: list[Rows]) -> Mapping[str, Rows]:
        started = time.perf_counter()
        outputs = self._program.run(spans, {"features": np.stack(features)} if features else None)
        self._costs.record(sum(len(span.tokens) for span in spans), time.perf_counter() - started)
        return outputs

    def _ready(self, round: Round, extra: int) -> list[Draft]:
        """The drafts whose first step pays and fits. It has `extra` rows after each one's own."""
        tracks = [self._track(draft.sequence) for draft in round.drafts]
        rows = len(tracks) * (1 + extra)
        # A backlog is paid for once and serves many rounds, so it weighs less each time it has to.
        backlog = sum((track.own.pending - 1) // (1 + track.declined) ** 2 for track in tracks)
        if not round.is_probe:
            if not round.pays(self._outlook(round.drafts, rows)):
                self._first_choice.observe(max(_HOPE, self._first_choice.value), weight=0.5)
                return []
            dearer = self._outlook(round.drafts, rows + backlog)
            if backlog > _SLIGHT_BACKLOG * len(tracks) and not round.pays(dearer):
                for track in tracks:
                    track.declined += 1
                return []
        ready, rows = [], 0
        for draft in round.drafts[: self._limits.logits_rows // (1 + extra)]:
            track = self._tracks[draft.sequence]
            track.declined = 0
            if rows + track.own.pending + extra > self._limits.rows:
                self._catch_up(track, draft.sequence.num_computed_tokens)
            needed = track.own.pending + extra
            if rows + needed <= self._limits.rows and track.own.reserve(needed):
                ready.append(draft)
                rows += needed
        return ready

    def _outlook(self, drafts: list[Draft], rows: int) -> Iterator[tuple[list[float], float]]:
        """The chances that its next steps would add, and their seconds. The first has `rows`."""
        raise NotImplementedError

    def _gains(self, node: Node, count: int) -> list[float]:
        """The chances that `count` more guesses would add behind a node."""
        doubt = 1 - max((node.odds_of(child) for child in node.children.values()), default=0)
        return [node.chance * doubt * self._first_choice.value ** (n + 1) for n in range(count)]

    def _rate(self, share: float, *, is_rival: bool) -> Rate:
        """Like shares learn together. They start from their middle, which keeps their order."""
        band = round(math.log(max(share, 0.01) / max(1 - share, 0.01)) / _BAND)
        return self._rates.of((is_rival, band), min(1 / (1 + math.exp(-band * _BAND)), 0.95))

    def _offer(self, node: Node, found: list[tuple[int, float]]) -> Node | None:
        """Returns the first choice, unless the network is too unsure of it."""
        first = None
        for rank, (token, share) in enumerate(found):
            if share < max(self._least_confidence, 0.01 * rank):
                break
            child = node.offer(token, self._rate(share, is_rival=rank > 0))
            first = first or child
        if first:
            first.rates.append(self._first_choice)
        return first


class Chain(_NetworkDrafter):
    """A model of its own. Its first choices form a chain, and their rivals are leaves."""

    def grow(self, round: Round) -> None:
        # The features that go with the guesses of each draft's next step.
        carried: dict[Draft, list[Rows]] = {d: [] for d in self._ready(round, extra=0)}
        while carried:
            steps = [self._step(draft, features) for draft, features in carried.items()]
            spans = [span for span, _ in steps]
            outputs = self._run(spans, [row for _, features in steps for row in features])
            drafts, carried = carried, {}
            for number, (draft, span) in enumerate(zip(drafts, spans, strict=True)):
                track, (draw,) = self._tracks[draft.sequence], span.logits_indices.values()
                self._stored(track, draft)
                tip = self._offer(
                    draft.tip or draft.root, candidates(outputs["sample"][number].tolist(), draw)
                )
                draft.tip = tip or draft.tip
                if tip and tip.place and tip.depth < draft.depth and track.own.reserve(tip.depth):
                    carried[draft] = drafts[draft] if self._reruns else []
                    if "features" in outputs:
                        carried[draft].append(outputs["features"][number].copy())
            rows = sum(draft.tip.depth if draft.tip and self._reruns else 1 for draft in carried)
            if self._reruns and rows > self._limits.tree_rows:
                return
            if carried and not round.pays(self._outlook(list(carried), rows)):
                return

    def _outlook(self, drafts: list[Draft], rows: int) -> Iterator[tuple[list[float], float]]:
        """Several, since rows get dearer in leaps: two more may pay where one does not."""
        tips = [(draft.tip or draft.root, draft.depth) for draft in drafts]
        hopes = [self._gains(tip, min(_FORESIGHT, depth - tip.depth)) for tip, depth in tips]
        for gains in zip_longest(*hopes, fillvalue=0.0):
            yield list(gains), self._costs.seconds(rows)
            rows = rows + len(drafts) if self._reruns else len(drafts)

    @property
    def _reruns(self) -> bool:
        """A recurrent state cannot forget a guess, so each step runs the chain as a tree."""
        return STATE in self._pools

    def _step(self, draft: Draft, carried: list[Rows]) -> tuple[Span, list[Rows]]:
        track, node = self._tracks[draft.sequence], draft.tip or draft.root
        assert node.place
        start, tokens = (
            track.own.num_computed_tokens,
            track.own.tokens[track.own.num_computed_tokens :],
        )
        if draft.tip:
            tokens = node.path if self._reruns else [node.token]
            start += node.depth - len(tokens)
        span = self._span(track, start, tokens, {len(tokens) - 1: node.place.draw})
        if draft.tip and self._reruns:
            span = replace(span, parents=range(-1, len(tokens) - 1))
        return span, carried or self._features(track, span)

    def _stored(self, track: _Track, draft: Draft) -> None:
        if not draft.tip:
            track.own.advance(track.own.pending)
            self._forget(track)
        elif self._zeros is None and not self._reruns:  # Then it is what a right guess would store.
            track.guessed = draft.tip.path


class Head(Chain):
    """A row takes the features that chose its token: the target's, or for a guess its own."""

    _LAG = 1


class Assistant(Head):
    """It stores nothing. Every guess is made at the newest position, on the target's pages."""

    def _catch_up(self, track: _Track, end: int) -> None:
        track.own.advance(max(end - track.own.num_computed_tokens, 0))
        self._forget(track)

    def _step(self, draft: Draft, carried: list[Rows]) -> tuple[Span, list[Rows]]:
        track, node = self._tracks[draft.sequence], draft.tip or draft.root
        assert node.place
        span = self._span(
            track, draft.sequence.num_computed_tokens, [node.token], {0: node.place.draw}
        )
        span = replace(span, pages=draft.sequence.tables)
        return span, carried or self._features(track, span)


class Block(_NetworkDrafter):
    """One pass guesses every depth, so each node gets the same candidates as its cousins."""

    def grow(self, round: Round) -> None:
        masks = min(self._network.block - 1, max(draft.depth for draft in round.drafts))
        masks = min(masks, *(self._limits.context - len(d.sequence.tokens) for d in round.drafts))
        if not (drafts := self._ready(round, extra=masks)):
            return
        spans, features = [], list[Rows]()
        for draft in drafts:
            track, place = self._tracks[draft.sequence], draft.root.place
            assert place
            tokens = track.own.tokens[track.own.num_computed_tokens :]
            draws = [SamplingParams(), place.draw, *map(place.ahead, range(1, masks))]
            wanted = dict(enumerate(draws, len(tokens) - 1))
            spans.append(
                self._span(
                    track,
                    track.own.num_computed_tokens,
                    tokens + [self._network.mask] * masks,
                    wanted,
                )
            )
            features += self._features(track, spans[-1])
        samples = iter(self._run(spans, features)["sample"].tolist())
        for draft, span in zip(drafts, spans, strict=True):
            track = self._tracks[draft.sequence]
            track.own.advance(track.own.pending - 1)  # The newest token has no features yet.
            self._forget(track)
            self._fill(
                draft,
                [candidates(next(samples), draw) for draw in span.logits_indices.values()][1:],
                round.least,
            )

    def _outlook(self, drafts: list[Draft], rows: int) -> Iterator[tuple[list[float], float]]:
        masks = self._network.block - 1
        gains = [gain for d in drafts for gain in self._gains(d.root, min(masks, d.depth))]
        yield gains, self._costs.seconds(rows)

    def _fill(self, draft: Draft, by_depth: list[list[tuple[int, float]]], least: float) -> None:
        def expand(node: Node) -> None:
            first = self._offer(node, by_depth[node.depth]) if node.depth < len(by_depth) else None
            if first and node is (draft.tip or draft.root):
                draft.tip = first

        for _ in draft.best_first(least, expand):
            pass


DRAFTERS = {Kind.SIMPLE: Chain, Kind.HEAD: Head, Kind.ASSISTANT: Assistant, Kind.BLOCK: Block}
