"""Around the experts' products: choosing, sorting the rows by expert, and weighing the results.

A route is a row's choice at one rank. Its place is its number among the sorted rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stretto.backends.cpu.kernels.formula import ROWS_PER_TILE, Batch
from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cpu.kernels.rows import first_highest, row_of, write_row
from stretto.backends.layout.activations import BLOCK, RowLayout, blocks_in
from stretto.graph.experts import SKIPPED, Routing
from stretto.jit.flow import loop, when
from stretto.jit.kernel import Frame
from stretto.jit.maths import ceil_divide, exp, lane_sum, maximum, minimum
from stretto.jit.primitives import CACHE_LINE, fma
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select, u8, vector


def _take_best(scores: Pointer, count: int) -> Value:
    place = first_highest(scores, count)[1]
    scores[place] = -math.inf
    return place


@dataclass(frozen=True)
class RouteRow:
    """Whatever the logits are, it names only experts that exist."""

    routing: Routing
    has_table: bool = False  # whose row for the token of `rows[tile]` lists the experts

    def trace(self, tile: Value, frame: Frame) -> None:
        r, scores = self.routing, frame.scratch(f32, self.routing.experts + BLOCK)
        self._score(row_of(frame, "logits", tile, r.experts).cast(f32), scores)
        chosen, weights = frame.scratch(i64, r.used), frame.scratch(f32, r.used)
        total, choose = Var(constant(0, f32)), self._listed if self.has_table else self._best
        for rank, expert in choose(frame, tile, scores):
            chosen[rank] = expert
            weights[rank] = scores[chosen[rank]]
            total += weights[rank]

        out, kept = row_of(frame, "out", tile, 2 * r.ranks).cast(f32), Var(constant(0, f32))
        for rank in loop(r.ranks):
            stays = self._stays(weights, rank)
            out[rank] = select(stays, chosen[rank], SKIPPED).to(f32)
            out[r.ranks + rank] = select(stays, weights[rank], 0.0)
            kept += out[r.ranks + rank]
        growth = (r.scale if r.normalises else r.scale * total) / (kept + 1e-20)
        for rank in loop(r.ranks):
            factor = frame.pointer("factors", f32)[chosen[rank]]
            out[r.ranks + rank] = out[r.ranks + rank] * growth * factor

    def _best(self, frame: Frame, tile: Value, scores: Pointer) -> Iterator[tuple[Value, Value]]:
        r, merits = self.routing, frame.scratch(f32, self.routing.experts + BLOCK)
        for at in loop(0, r.experts, BLOCK):
            biased = scores.load(at, BLOCK) + frame.pointer("bias", f32).load(at, BLOCK)
            merits[at] = select(self._exists(at), biased, -math.inf)
        if r.groups_used < r.groups:
            self._close_groups(frame, merits)
        for rank in loop(r.used):
            yield rank, _take_best(merits, r.experts)

    def _listed(self, frame: Frame, tile: Value, scores: Pointer) -> Iterator[tuple[Value, Value]]:
        used, token = (
            self.routing.used,
            frame.pointer("tokens", i32)[frame.pointer("rows", i32)[tile]],
        )
        listed, merits = (
            frame.pointer("table", i32) + token.to(i64) * used,
            frame.scratch(f32, used + BLOCK),
        )
        merits[used] = constant(-math.inf, f32, BLOCK)
        for number in loop(used):
            merits[number] = scores[listed[number]]
        for rank in loop(used):
            yield rank, listed[_take_best(merits, used)].to(i64)

    def _exists(self, at: Value) -> Value:
        return vector(range(BLOCK), i32) + at.to(i32) < self.routing.experts

    def _score(self, logits: Pointer, scores: Pointer) -> None:
        count, scoring = self.routing.experts, self.routing.scoring
        for at in loop(0, count, BLOCK):
            block = select(self._exists(at), logits.load(at, BLOCK), -math.inf)
            scores[at] = block if scoring == "softmax" else FUNCTIONS[scoring](block)
        if scoring != "softmax":
            return
        top, mass = first_highest(scores, count)[0], Var(constant(0, f32, BLOCK))
        for at in loop(0, count, BLOCK):
            scores[at] = block = exp(scores.load(at, BLOCK) - top)
            mass += block
        total = lane_sum(mass.get())
        for at in loop(0, count, BLOCK):
            scores[at] = scores.load(at, BLOCK) / total

    def _close_groups(self, frame: Frame, merits: Pointer) -> None:
        r = self.routing
        groups, is_open = frame.scratch(f32, r.groups + BLOCK), frame.scratch(i32, r.groups)
        groups[r.groups] = constant(-math.inf, f32, BLOCK)
        for group in loop(r.groups):
            best, second = Var(constant(-math.inf, f32)), Var(constant(-math.inf, f32))
            for expert in loop(group * r.group_size, (group + 1) * r.group_size):
                second.set(maximum(second, minimum(best, merits[expert])))
                best.set(maximum(best, merits[expert]))
            groups[group] = best + second if r.is_sigmoid and r.group_size > 1 else best
            is_open[group] = 0
        for _ in loop(r.groups_used):
            is_open[_take_best(groups, r.groups)] = 1
        for expert in loop(r.experts):
            merits[expert] = select(is_open[expert // r.group_size] > 0, merits[expert], -math.inf)

    def _stays(self, weights: Pointer, rank: Value) -> Value:
        if self.routing.pruning.share == 1:
            return rank >= 0
        heavier, total = Var(constant(0, f32)), Var(constant(0, f32))
        for other in loop(self.routing.ranks):
            ties = weights[other].equals(weights[rank]) & (other < rank)
            heavier += select((weights[other] > weights[rank]) | ties, weights[other], 0.0)
            total += weights[other]
        return ~(heavier >= total * self.routing.pruning.share) | heavier.equals(0.0)


@dataclass(frozen=True)
class SortRoutes:
    """One tile gives each route its place, lists the batches, and counts each expert's uses."""

    experts: int
    ranks: int

    def trace(self, tile: Value, frame: Frame) -> None:
        cursors, places = frame.scratch(i32, self.experts + 1) + 1, frame.pointer("places", i32)
        rows, batches = frame.count("rows"), Var(0)
        for expert in loop(SKIPPED, self.experts):
            cursors[expert] = 0
        for row in loop(rows):
            route = row_of(frame, "routes", row, 2 * self.ranks).cast(f32)
            for rank in loop(self.ranks):
                places[row * self.ranks + rank] = expert = route[rank].to(i32)
                cursors[expert] = cursors[expert] + 1
        first, uses = Var(constant(0, i32)), frame.pointer("uses", i64)
        for expert in loop(self.experts):
            count, cursors[expert] = cursors[expert], first
            uses[expert] = uses[expert] + count.to(i64)
            end = first + count
            for left in loop(-ceil_divide(count, ROWS_PER_TILE), 0):  # of even sizes
                batch = frame.pointer("batches", i32) + batches * Batch.SIZE
                batch[Batch.FIRST] = first
                batch[Batch.ROWS] = ceil_divide(end - first, -left.to(i32))
                batch[Batch.EXPERT] = batch[Batch.SLOT] = expert.to(i32)
                first += batch[Batch.ROWS]
                batches += 1
        frame.pointer("batch_count", i64)[0] = batches
        for number in loop(rows * self.ranks):
            expert = places[number]
            with when(expert >= 0):
                places[number] = cursors[expert]
                cursors[expert] = cursors[expert] + 1


@dataclass(frozen=True)
class SpreadRow:
    """A tile puts one row, in the form that the experts read, at each of its places."""

    width: int
    ranks: int
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        x, stride = row_of(frame, "x", tile, self.width).cast(f32), self.form.stride(self.width)
        row = frame.scratch(u8, stride)
        for block in loop(blocks_in(self.width)):
            self.form.write(row, block, x.load(block * BLOCK, BLOCK))
        for rank in loop(self.ranks):
            place = frame.pointer("places", i32)[tile * self.ranks + rank].to(i64)
            with when(place >= 0):
                out = frame.pointer("out") + place * stride
                for line in loop(0, stride, CACHE_LINE):
                    out[line] = row.load(line, CACHE_LINE)


@dataclass(frozen=True)
class WeighRow:
    """A tile adds one row's results in the order of their ranks."""

    width: int
    ranks: int
    form: RowLayout

    def trace(self, tile: Value, frame: Frame) -> None:
        weights = row_of(frame, "routes", tile, 2 * self.ranks).cast(f32) + self.ranks
        total = frame.scratch(f32, self.width + BLOCK)
        for at in loop(0, self.width, BLOCK):
            total[at] = constant(0, f32, BLOCK)
        for rank in loop(self.ranks):
            place = frame.pointer("places", i32)[tile * self.ranks + rank].to(i64)
            with when(place >= 0):
                result, weight = (
                    row_of(frame, "results", place, self.width).cast(f32),
                    weights[rank],
                )
                for at in loop(0, self.width, BLOCK):
                    total[at] = fma(result.load(at, BLOCK), weight, total.load(at, BLOCK))
        write_row(frame, tile, self.width, self.form, total)
