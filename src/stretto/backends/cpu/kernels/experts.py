"""A mixture of experts, apart from its matmuls: routing, permuting the rows, and combining.

A row chooses several experts, and its rank 0 is the best of them. A route is one row's choice at
one rank. The routes are sorted by expert, so that each expert multiplies consecutive rows, and the
argument `sorted_rows` gives each route's number in that order, or SKIPPED.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.cpu.kernels.formula import ROWS_PER_TILE, BatchField
from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cpu.kernels.rows import first_highest, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout, blocks_in
from stretto.graph.experts import SKIPPED, Routing
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_sum, maximum, minimum
from stretto.jit.primitives import CACHE_LINE, fma
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select, u8, vector

_EPSILON = 1e-20  # keeps the renormalisation finite if all weights are 0


def _pop_highest(scores: Pointer, count: int) -> Value:
    """The index of the highest score, which is then struck out."""
    _, best = first_highest(scores, count)
    scores[best] = -math.inf
    return best


@dataclass(frozen=True)
class RouteRow:
    """The router's top-k for one row. It writes each rank's expert, and then each rank's weight.

    Whatever the logits are, it names only experts that exist.
    """

    routing: Routing
    has_table: bool = False  # whether the token's row of `table` lists the experts (hash routing)

    def trace(self, tile: Value, frame: Frame) -> None:
        routing = self.routing
        ranks = routing.ranks  # fewer than `used` if experts are pruned
        scores = frame.scratch(f32, routing.experts + BLOCK)
        self._score(row_of(frame, "logits", tile, routing.experts).cast(f32), scores)

        chosen = frame.scratch(i64, routing.used)
        weights = frame.scratch(f32, routing.used)
        total = Var(constant(0, f32))
        choose = self._choose_from_table if self.has_table else self._choose_top_k
        for rank, expert in choose(frame, tile, scores):
            chosen[rank] = expert
            weights[rank] = scores[chosen[rank]]
            total += weights[rank]

        out = row_of(frame, "out", tile, 2 * ranks).cast(f32)
        kept_total = Var(constant(0, f32))
        for rank in loop(ranks):
            is_kept = self._survives_pruning(weights, rank)
            out[rank] = select(is_kept, chosen[rank], SKIPPED).to(f32)
            out[ranks + rank] = select(is_kept, weights[rank], 0.0)
            kept_total += out[ranks + rank]
        # The experts that are left are renormalised to the weight that all had.
        desired_total = routing.scale if routing.normalises else routing.scale * total
        normaliser = desired_total / (kept_total + _EPSILON)
        for rank in loop(ranks):
            factor = frame.pointer("factors", f32)[chosen[rank]]
            out[ranks + rank] = out[ranks + rank] * normaliser * factor

    def _score(self, logits: Pointer, scores: Pointer) -> None:
        """Apply the scoring function: a softmax, or a function of each logit by itself."""
        count = self.routing.experts
        scoring = self.routing.scoring
        for at in loop(0, count, BLOCK):
            block = select(self._exists(at), logits.load(at, BLOCK), -math.inf)
            scores[at] = block if scoring == "softmax" else FUNCTIONS[scoring](block)
        if scoring != "softmax":
            return
        highest, _ = first_highest(scores, count)
        lane_sums = Var(constant(0, f32, BLOCK))
        for at in loop(0, count, BLOCK):
            block = exp(scores.load(at, BLOCK) - highest)
            scores[at] = block
            lane_sums += block
        total = lane_sum(lane_sums.get())
        for at in loop(0, count, BLOCK):
            scores[at] = scores.load(at, BLOCK) / total

    def _exists(self, first: Value) -> Value:
        """Which lanes of the block that starts with expert number `first` are not padding."""
        return vector(range(BLOCK), i32) + first.to(i32) < self.routing.experts

    def _choose_top_k(
        self, frame: Frame, tile: Value, scores: Pointer
    ) -> Iterator[tuple[Value, Value]]:
        """Yield each rank with its expert. The bias counts for choosing, and not for weighing."""
        routing = self.routing
        biased = frame.scratch(f32, routing.experts + BLOCK)
        for at in loop(0, routing.experts, BLOCK):
            block = scores.load(at, BLOCK) + frame.pointer("bias", f32).load(at, BLOCK)
            biased[at] = select(self._exists(at), block, -math.inf)
        if routing.groups_used < routing.groups:
            self._mask_weak_groups(frame, biased)
        for rank in loop(routing.used):
            yield rank, _pop_highest(biased, routing.experts)

    def _choose_from_table(
        self, frame: Frame, tile: Value, scores: Pointer
    ) -> Iterator[tuple[Value, Value]]:
        """Yield each rank with its expert. The token decides which, and the scores rank them."""
        used = self.routing.used
        token = frame.pointer("tokens", i32)[frame.pointer("rows", i32)[tile]]
        experts = frame.pointer("table", i32) + token.to(i64) * used
        own_scores = frame.scratch(f32, used + BLOCK)
        own_scores[used] = constant(-math.inf, f32, BLOCK)
        for number in loop(used):
            own_scores[number] = scores[experts[number]]
        for rank in loop(used):
            yield rank, experts[_pop_highest(own_scores, used)].to(i64)

    def _mask_weak_groups(self, frame: Frame, scores: Pointer) -> None:
        """Group-limited routing: strike out the experts of all but the best groups."""
        routing = self.routing
        size = routing.group_size
        counts_two = routing.is_sigmoid and size > 1
        group_scores = frame.scratch(f32, routing.groups + BLOCK)
        is_chosen = frame.scratch(i32, routing.groups)
        group_scores[routing.groups] = constant(-math.inf, f32, BLOCK)
        for group in loop(routing.groups):
            best = Var(constant(-math.inf, f32))
            second = Var(constant(-math.inf, f32))
            for expert in loop(group * size, (group + 1) * size):
                second.set(maximum(second, minimum(best, scores[expert])))
                best.set(maximum(best, scores[expert]))
            group_scores[group] = best + second if counts_two else best
            is_chosen[group] = 0
        for _ in loop(routing.groups_used):
            is_chosen[_pop_highest(group_scores, routing.groups)] = 1
        for expert in loop(routing.experts):
            scores[expert] = select(is_chosen[expert // size] > 0, scores[expert], -math.inf)

    def _survives_pruning(self, weights: Pointer, rank: Value) -> Value:
        """Whether the experts that are heavier than this rank's fall short of the share to keep."""
        share = self.routing.pruning.share
        if share == 1:
            return rank >= 0  # always
        heavier = Var(constant(0, f32))
        total = Var(constant(0, f32))
        for other in loop(self.routing.ranks):
            wins_tie = weights[other].equals(weights[rank]) & (other < rank)
            heavier += select((weights[other] > weights[rank]) | wins_tie, weights[other], 0.0)
            total += weights[other]
        return ~(heavier >= total * share) | heavier.equals(0.0)


@dataclass(frozen=True)
class SortRoutes:
    """A counting sort of the routes by expert, in a single tile.

    It fills `sorted_rows`, lists the experts' `batches`, and adds to each expert's count of `uses`.
    """

    experts: int
    ranks: int

    def trace(self, tile: Value, frame: Frame) -> None:
        # For each expert, first its number of routes and then its next free sorted row. The entry
        # before them counts the skipped routes.
        cursors = frame.scratch(i32, self.experts + 1) + 1
        sorted_rows = frame.pointer("sorted_rows", i32)
        rows = frame.count("rows")
        batch_count = Var(0)
        for expert in loop(SKIPPED, self.experts):
            cursors[expert] = 0
        for row in loop(rows):
            route = row_of(frame, "routes", row, 2 * self.ranks).cast(f32)
            for rank in loop(self.ranks):
                expert = route[rank].to(i32)
                sorted_rows[row * self.ranks + rank] = expert  # until the last loop replaces it
                cursors[expert] = cursors[expert] + 1

        first = Var(constant(0, i32))
        uses = frame.pointer("uses", i64)
        for expert in loop(self.experts):
            count = cursors[expert]
            cursors[expert] = first
            uses[expert] = uses[expert] + count.to(i64)
            end = first + count
            # The expert's batches have nearly equal sizes. This counts those left, negated.
            for countdown in loop(-ceil_divide(count, ROWS_PER_TILE), 0):
                batch = frame.pointer("batches", i32) + batch_count * BatchField.SIZE
                batch[BatchField.FIRST_ROW] = first
                batch[BatchField.ROWS] = ceil_divide(end - first, -countdown.to(i32))
                # With an expert cache, the host replaces the slot.
                batch[BatchField.EXPERT] = batch[BatchField.SLOT] = expert.to(i32)
                first += batch[BatchField.ROWS]
                batch_count += 1
        frame.pointer("batch_count", i64)[0] = batch_count

        for number in loop(rows * self.ranks):
            expert = sorted_rows[number]
            with when(expert >= 0):
                sorted_rows[number] = cursors[expert]
                cursors[expert] = cursors[expert] + 1


@dataclass(frozen=True)
class PermuteRow:
    """A tile converts one row to the experts' layout, and copies it to each of its sorted rows."""

    width: int
    ranks: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        x = row_of(frame, "x", tile, self.width).cast(f32)
        stride = self.out_layout.stride(self.width)
        converted = frame.scratch(u8, stride)
        for block in loop(blocks_in(self.width)):
            self.out_layout.write(converted, block, x.load(block * BLOCK, BLOCK))
        for rank in loop(self.ranks):
            sorted_row = frame.pointer("sorted_rows", i32)[tile * self.ranks + rank].to(i64)
            with when(sorted_row >= 0):
                out = frame.pointer("out") + sorted_row * stride
                for line in loop(0, stride, CACHE_LINE):
                    out[line] = converted.load(line, CACHE_LINE)


@dataclass(frozen=True)
class CombineRow:
    """A tile takes the weighted sum of one row's experts' results, in the order of their ranks."""

    width: int
    ranks: int
    out_layout: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        weights = row_of(frame, "routes", tile, 2 * self.ranks).cast(f32) + self.ranks
        total = frame.scratch(f32, self.width + BLOCK)
        for at in loop(0, self.width, BLOCK):
            total[at] = constant(0, f32, BLOCK)
        for rank in loop(self.ranks):
            sorted_row = frame.pointer("sorted_rows", i32)[tile * self.ranks + rank].to(i64)
            with when(sorted_row >= 0):
                result = row_of(frame, "results", sorted_row, self.width).cast(f32)
                weight = weights[rank]
                for at in loop(0, self.width, BLOCK):
                    total[at] = fma(result.load(at, BLOCK), weight, total.load(at, BLOCK))
        write_row(frame, tile, self.width, self.out_layout, total)
