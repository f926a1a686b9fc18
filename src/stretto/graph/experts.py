"""A mixture of experts: a route picks a few for each row, and their results are weighed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.formats.model_file import Stack
from stretto.graph.functions import FUNCTIONS, LIMITS
from stretto.graph.ops import Context, Linear, Norm, Op, Rows, wanted_rows

MAX_EXPERTS, MAX_USED = 4096, 64
SKIPPED = -1  # in place of an expert


@dataclass
class Traffic:
    """Of an expert cache. A step needs each expert once, however many of its rows chose it."""

    hits: int = 0
    misses: int = 0
    prefetched: int = 0  # among the misses: already read, or under way, when they were needed
    bytes_read: int = 0

    @property
    def hit_rate(self) -> float:
        return 1 - self.misses / max(1, self.hits + self.misses)


@dataclass(frozen=True)
class ExpertPruning:
    """Lossy: a row drops its least experts, and the others grow to the weight that all had."""

    most: int = MAX_USED
    share: float = 1.0  # the heaviest are kept until they have this share of the weight


@dataclass(frozen=True)
class Routing:
    experts: int
    used: int
    scoring: str = "softmax"  # or one of `FUNCTIONS`, of each logit by itself
    normalises: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1.0
    # Only the best groups take part. A group counts as its best score, or two after a sigmoid.
    groups: int = 1
    groups_used: int = 1
    pruning: ExpertPruning = ExpertPruning()

    @property
    def is_sigmoid(self) -> bool:
        return self.scoring == "sigmoid"

    @property
    def ranks(self) -> int:
        return min(self.used, self.pruning.most)

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def is_sound(self) -> bool:
        return (
            self.experts % self.groups == 0
            and self.groups_used <= self.groups
            and 0 < self.ranks <= self.used <= min(self.groups_used * self.group_size, MAX_USED)
        )


def _best(scores: Rows, count: int) -> Rows:
    return np.argsort(-scores, kind="stable")[:count]


@dataclass(frozen=True, eq=False, repr=False)
class Route(Op):
    """For each rank an expert, and then for each its weight. Ties go to the lowest id."""

    logits: Op
    routing: Routing
    bias: NDArray[np.float32]  # added to the scores for choosing, and not for weighing
    factors: NDArray[np.float32]  # of each expert's weight
    table: NDArray[np.int32] | None = None  # for each token, its experts: scores only rank them

    @cached_property
    def width(self) -> int:
        return 2 * self.routing.ranks

    def is_well_formed(self) -> bool:
        sizes = {self.logits.width, len(self.bias), len(self.factors)}
        if self.table is not None and not (
            self.table.shape[1:] == (self.routing.used,)
            and 0 <= self.table.min() <= self.table.max() < self.routing.experts
        ):
            return False
        return self.routing.is_sound and sizes == {self.routing.experts}

    def define(self, context: Context, *inputs: Rows) -> Rows:
        tokens = np.array([token for span in context.step for token in span.tokens])
        tokens = tokens[wanted_rows(context.step)] if self.only_logits_rows else tokens
        routes = list(map(self._route, inputs[0], tokens))
        return np.array(routes, np.float32).reshape(-1, self.width)

    def _choose(self, scores: Rows, token: int) -> Rows:
        r = self.routing
        if self.table is not None:
            return np.asarray(self.table[token][_best(scores[self.table[token]], r.used)])
        groups = (scores + self.bias).reshape(r.groups, -1)
        merits = np.sort(groups, axis=1)[:, -1 - r.is_sigmoid :].sum(axis=1)
        groups[_best(merits, r.groups)[r.groups_used :]] = -np.inf
        return _best(groups.reshape(-1), r.used)

    def _route(self, logits: Rows, token: int) -> Rows:
        r = self.routing
        if r.scoring == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits))
        else:
            scores = FUNCTIONS[r.scoring](logits)
        chosen = self._choose(scores, token)
        total = 1.0 if r.normalises else scores[chosen].sum()

        chosen = chosen[: r.ranks]
        weights, order = scores[chosen], _best(scores[chosen], r.ranks)
        if r.pruning.share < 1:
            heavier = np.cumsum(weights[order]) - weights[order]
            dropped = order[1:][heavier[1:] >= r.pruning.share * weights.sum()]
            chosen[dropped], weights[dropped] = SKIPPED, 0
        weights *= r.scale * total / (weights.sum() + 1e-20) * self.factors[chosen]
        return np.concatenate([chosen, weights])

    @property
    def chain(self) -> list[Op]:
        """The ops from the layer's input on, this one last. A norm is the first, if it has one."""
        chain: list[Op] = [self]
        while not isinstance(chain[0], Norm) and len(chain[0].inputs[0].inputs) == 1:
            chain.insert(0, chain[0].inputs[0])
        return chain

    @property
    def router(self) -> Linear:
        return next(op for op in self.chain if isinstance(op, Linear))

    def forecast(self, earlier: "Route") -> list[Op]:
        """Its chain on an earlier layer's input: a guess at its choice, made in advance."""
        ops = earlier.chain[0].inputs[:1]
        for op in self.chain:
            ops.append(op.with_inputs(lambda _: ops[-1]))
        return ops[1:]


@dataclass(frozen=True, eq=False)
class Projection:
    """One matrix for each expert."""

    weights: Stack
    bias: NDArray[np.float32] | None = None  # [expert][output]

    def apply(self, expert: int, x: Rows) -> Rows:
        y = x @ self.weights[expert].values().T
        return np.asarray(y if self.bias is None else y + self.bias[expert])


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Op):
    """The sum over ranks, in their order, of weight * down(function(gate(x), up(x)))."""

    x: Op
    route: Route
    function: str
    ups: tuple[Projection, ...]  # its arguments
    down: Projection
    limit: float | None = None  # of those arguments, as `LIMITS` applies it

    @cached_property
    def width(self) -> int:
        return self.down.weights[0].rows

    @property
    def hidden(self) -> int:
        return self.down.weights[0].columns

    @property
    def stacks(self) -> list[Stack]:
        return [projection.weights for projection in (*self.ups, self.down)]

    def is_well_formed(self) -> bool:
        experts, both = self.route.routing.experts, (*self.ups, self.down)
        return (
            self.function in FUNCTIONS
            and {len(stack) for stack in self.stacks} == {experts}
            and {up.weights[0].shape for up in self.ups} == {(self.hidden, self.x.width)}
            and all(p.bias is None or p.bias.shape == (experts, p.weights[0].rows) for p in both)
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x, (chosen, weights) = inputs[0], np.split(inputs[1], 2, axis=1)
        results = np.zeros((*chosen.shape, self.width), np.float32)
        for expert in set(map(int, chosen.flat)) - {SKIPPED}:
            rows, ranks = np.nonzero(chosen == expert)
            ups = [up.apply(expert, x[rows]) for up in self.ups]
            if self.limit:
                ups = [FUNCTIONS[name](y, self.limit) for name, y in zip(LIMITS, ups, strict=False)]
            results[rows, ranks] = self.down.apply(expert, FUNCTIONS[self.function](*ups))
        return np.asarray((results * weights[..., None]).sum(axis=1))
