"""The router of a mixture of experts, as `graph.experts.Route` defines it."""

import math
from dataclasses import dataclass

from stretto.backends.cpu.kernels.functions import FUNCTIONS
from stretto.backends.cuda.kernels.outputs import Output
from stretto.backends.cuda.kernels.step import logits_row, token_of
from stretto.backends.cuda.kernels.terms import Term
from stretto.graph.experts import SKIPPED, Routing
from stretto.jit.flow import when
from stretto.jit.maths import exp, maximum, minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.simt import (
    LOWEST_KEY,
    WARP,
    barrier,
    block_argmax,
    block_index,
    shared,
    shares,
    sort_key,
    steps,
    thread_index,
    warp_reduce,
)
from stretto.jit.values import Pointer, Value, Var, constant, f32, i32, i64, select

# The keys of an expert that has been chosen, and of one outside the best groups.
_TAKEN = LOWEST_KEY
_EXCLUDED = LOWEST_KEY + 1


@dataclass(frozen=True)
class HashRouting:
    """A table that lists the experts of each token id."""

    table: Parameter
    sampled_tokens: Parameter
    only_logits_rows: bool

    def experts_of(self, row: Value, used: int) -> Pointer:
        token = token_of(logits_row(row) if self.only_logits_rows else row, self.sampled_tokens)
        return self.table.pointer(i32) + token.to(i64) * used


@dataclass(frozen=True)
class ChooseExperts:
    """A warp scores one row's experts, chooses the top k, and weighs those that pruning keeps.

    Scores are compared by their sort keys, so even NaN leads to distinct experts that exist.
    """

    logits: Term
    routing: Routing
    bias: Parameter
    factors: Parameter
    hashing: HashRouting | None
    output: Output

    threads = WARP

    def trace(self) -> None:
        routing = self.routing
        row = block_index(0)
        scores = self._score(row)
        listed = self.hashing.experts_of(row, routing.used) if self.hashing else None
        candidates = routing.used if listed else routing.experts
        keys = shared(i32, candidates)  # Each is only ever touched by one thread.
        for index in shares(candidates):
            keys[index] = sort_key(scores[listed[index]] if listed else self._biased(scores, index))
        if routing.groups > 1 and not listed:
            self._exclude_groups(scores, keys)

        chosen = shared(i32, routing.used)
        for rank in steps(0, routing.used):
            best_key = Var(constant(_TAKEN, i32))
            best = Var(constant(0, i32))
            for index in shares(candidates):
                best.set(select(keys[index] > best_key, index, best))
                best_key.set(maximum(keys[index], best_key))
            winner = block_argmax(best_key.get(), best.get())
            with when(thread_index().equals(winner % WARP)):
                keys[winner] = _TAKEN
                chosen[rank] = listed[winner] if listed else winner
        barrier()
        self._weigh(row, scores, chosen)

    def _score(self, row: Value) -> Pointer:
        experts = self.routing.experts
        scores = shared(f32, experts)
        if self.routing.scoring == "softmax":
            own_top = Var(constant(-math.inf, f32))
            for expert in shares(experts):
                scores[expert] = self.logits.at(row, expert)
                own_top.set(maximum(own_top, scores[expert]))
            top = warp_reduce(own_top.get(), maximum)
            own_total = Var(constant(0, f32))
            for expert in shares(experts):
                scores[expert] = exp(scores[expert] - top)
                own_total += scores[expert]
            total = warp_reduce(own_total.get())
            for expert in shares(experts):
                scores[expert] /= total
        else:
            for expert in shares(experts):
                scores[expert] = FUNCTIONS[self.routing.scoring](self.logits.at(row, expert))
        barrier()
        return scores

    def _biased(self, scores: Pointer, expert: Value) -> Value:
        return scores[expert] + self.bias.pointer(f32)[expert]

    def _exclude_groups(self, scores: Pointer, keys: Pointer) -> None:
        routing = self.routing
        size = routing.group_size
        group_keys = shared(i32, routing.groups)
        for group in shares(routing.groups):
            best, second = (Var(constant(-math.inf, f32)) for _ in range(2))
            for expert in steps(group * size, group * size + size):
                score = self._biased(scores, expert)
                second.set(maximum(second, minimum(best, score)))
                best.set(maximum(best, score))
            counts_two = routing.is_sigmoid and size > 1
            group_keys[group] = sort_key(best + second if counts_two else best.get())
        barrier()
        for expert in shares(routing.experts):
            own = expert // size
            better = Var(constant(0, i32))
            for other in steps(0, routing.groups):
                better += _precedes(group_keys[other], other, group_keys[own], own).to(i32)
            with when(better >= routing.groups_used):
                keys[expert] = _EXCLUDED

    def _weigh(self, row: Value, scores: Pointer, chosen: Pointer) -> None:
        """After pruning, the experts that remain share the weight that all of them had."""
        routing = self.routing

        def sum_of_ranks(count: int) -> Value:
            total = Var(constant(0, f32))
            for rank in shares(count):
                total += scores[chosen[rank]]
            return warp_reduce(total.get())

        needed_weight = routing.pruning.share * sum_of_ranks(routing.ranks)

        def is_kept(rank: Value) -> Value:
            if routing.pruning.share >= 1:
                return rank >= 0
            heavier = Var(constant(0, f32))
            for other in steps(0, routing.ranks):
                weight = scores[chosen[other]]
                heavier += select(_precedes(weight, other, scores[chosen[rank]], rank), weight, 0.0)
            return heavier.equals(0.0) | (heavier < needed_weight)

        kept_weight = Var(constant(0, f32))
        for rank in shares(routing.ranks):
            kept_weight += select(is_kept(rank), scores[chosen[rank]], 0.0)
        goal = constant(1, f32) if routing.normalises else sum_of_ranks(routing.used)
        gain = goal * routing.scale / (warp_reduce(kept_weight.get()) + 1e-20)
        for rank in shares(routing.ranks):
            expert = chosen[rank]
            weight = scores[expert] * (gain * self.factors.pointer(f32)[expert])
            stays = is_kept(rank)
            self.output.write(row, rank, select(stays, expert, SKIPPED).to(f32))
            self.output.write(row, rank + routing.ranks, select(stays, weight, 0.0))


def _precedes(score: Value, index: Value, other_score: Value, other_index: Value) -> Value:
    """Whether one candidate ranks above another. A tie goes to the lower index."""
    return (score > other_score) | (score.equals(other_score) & (index < other_index))
