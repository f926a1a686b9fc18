"""The ops of a mixture of experts (MoE): the router's top-k choice, and the experts' MLPs.

An expert's place among those that a row chose is called its rank.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stretto.formats.model_file import Stack
from stretto.graph.functions import FUNCTIONS, LIMITS
from stretto.graph.ops import Context, Linear, Norm, Op, Rows, logits_rows_of

MAX_EXPERTS = 4096  # in one layer
MAX_USED = 64  # by one row
SKIPPED = -1  # stands in a route for an expert that was pruned


@dataclass
class Traffic:
    """The counters of an expert cache. A step needs an expert once, however many rows chose it."""

    hits: int = 0
    misses: int = 0
    prefetched: int = 0  # the misses whose read was done or under way when they were needed
    bytes_read: int = 0

    @property
    def hit_rate(self) -> float:
        return 1 - self.misses / max(1, self.hits + self.misses)


@dataclass(frozen=True)
class ExpertPruning:
    """A lossy option: a row drops its lightest experts, and the rest are renormalised."""

    max_experts: int = MAX_USED  # the most experts that a row keeps
    share: float = 1.0  # The heaviest experts are kept until they have this share of the weight.


@dataclass(frozen=True)
class Routing:
    """How a router turns its logits into a choice of experts and their weights."""

    experts: int
    used: int  # the k of top-k
    scoring: str = "softmax"  # or the name of one of `FUNCTIONS`, applied to each logit
    normalises: bool = True  # whether the chosen scores are divided by their sum
    scale: float = 1.0
    # Experts are chosen only from the best groups. A group's score is that of its best expert, or
    # with sigmoid scoring the sum of its best two.
    groups: int = 1
    groups_used: int = 1
    pruning: ExpertPruning = ExpertPruning()

    @property
    def is_sigmoid(self) -> bool:
        return self.scoring == "sigmoid"

    @property
    def ranks(self) -> int:
        """How many experts a row's route has room for."""
        return min(self.used, self.pruning.max_experts)

    @property
    def group_size(self) -> int:
        return self.experts // self.groups

    @property
    def is_valid(self) -> bool:
        """Whether the numbers of experts and groups agree."""
        return (
            self.experts % self.groups == 0
            and self.groups_used <= self.groups
            and 0 < self.ranks <= self.used <= min(self.groups_used * self.group_size, MAX_USED)
        )


def _top_k(scores: Rows, count: int) -> Rows:
    """The indices of the highest scores, best first. A tie goes to the lower index."""
    return np.argsort(-scores, kind="stable")[:count]


@dataclass(frozen=True, eq=False, repr=False)
class Route(Op):
    """A row's chosen experts by rank, followed by their weights. A tie goes to the lowest id."""

    logits: Op
    routing: Routing
    bias: NDArray[np.float32]  # added to the scores for the choice, but not for the weights
    factors: NDArray[np.float32]  # multiply each expert's weight
    # With hash routing, the experts of each token id. The scores then only rank and weigh them.
    table: NDArray[np.int32] | None = None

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
        return self.routing.is_valid and sizes == {self.routing.experts}

    def define(self, context: Context, *inputs: Rows) -> Rows:
        tokens = np.array([token for span in context.step for token in span.tokens])
        if self.only_logits_rows:
            tokens = tokens[logits_rows_of(context.step)]
        routes = list(map(self._route, inputs[0], tokens))
        return np.array(routes, np.float32).reshape(-1, self.width)

    def _choose(self, scores: Rows, token: int) -> Rows:
        routing = self.routing
        if self.table is not None:
            listed = self.table[token]
            return np.asarray(listed[_top_k(scores[listed], routing.used)])
        groups = (scores + self.bias).reshape(routing.groups, -1)
        counted = 2 if routing.is_sigmoid else 1
        group_scores = np.sort(groups, axis=1)[:, -counted:].sum(axis=1)
        unused_groups = _top_k(group_scores, routing.groups)[routing.groups_used :]
        groups[unused_groups] = -np.inf
        return _top_k(groups.reshape(-1), routing.used)

    def _route(self, logits: Rows, token: int) -> Rows:
        routing = self.routing
        if routing.scoring == "softmax":
            scores = np.exp(logits - np.logaddexp.reduce(logits))
        else:
            scores = FUNCTIONS[routing.scoring](logits)
        chosen = self._choose(scores, token)
        total = 1.0 if routing.normalises else scores[chosen].sum()

        # After pruning, the experts that remain share the weight that all of them had.
        chosen = chosen[: routing.ranks]
        weights = scores[chosen]
        if routing.pruning.share < 1:
            order = _top_k(weights, routing.ranks)
            heavier = np.cumsum(weights[order]) - weights[order]
            dropped = order[1:][heavier[1:] >= routing.pruning.share * weights.sum()]
            chosen[dropped] = SKIPPED
            weights[dropped] = 0
        weights *= routing.scale * total / (weights.sum() + 1e-20) * self.factors[chosen]
        return np.concatenate([chosen, weights])

    @property
    def chain(self) -> list[Op]:
        """The ops that lead from the residual stream to this one, with any norm first."""
        chain: list[Op] = [self]
        while not isinstance(chain[0], Norm):
            before = chain[0].inputs[0]
            if len(before.inputs) != 1 and not isinstance(before, Linear):
                break
            chain.insert(0, before)
        return chain

    @property
    def router(self) -> Linear:
        """The matmul that gives the router's logits."""
        op = self.logits
        while not isinstance(op, Linear):
            op = op.inputs[0]
        return op

    def forecast(self, earlier: "Route") -> list[Op]:
        """This chain on an earlier layer's input, which predicts the experts to prefetch."""
        ops = earlier.chain[0].inputs[:1]
        for op in self.chain:
            if isinstance(op, Linear):  # A guess does without any adapter.
                ops.append(Linear(ops[-1], op.weight))
            else:
                ops.append(op.with_inputs(lambda _: ops[-1]))
        return ops[1:]


@dataclass(frozen=True, eq=False)
class Projection:
    """One projection of an MLP, with a matrix and any bias for each expert."""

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
    ups: tuple[Projection, ...]  # the activation's arguments: gate and up, or only up
    down: Projection
    limit: float | None = None  # clamps those arguments, with the functions in `LIMITS`

    @cached_property
    def width(self) -> int:
        return self.down.weights[0].rows

    @property
    def intermediate_size(self) -> int:
        """The intermediate size of one expert's MLP."""
        return self.down.weights[0].columns

    @property
    def stacks(self) -> list[Stack]:
        return [projection.weights for projection in (*self.ups, self.down)]

    def is_well_formed(self) -> bool:
        experts = self.route.routing.experts
        biases_fit = all(
            each.bias is None or each.bias.shape == (experts, each.weights[0].rows)
            for each in (*self.ups, self.down)
        )
        return (
            self.function in FUNCTIONS
            and {len(stack) for stack in self.stacks} == {experts}
            and {up.weights[0].shape for up in self.ups} == {(self.intermediate_size, self.x.width)}
            and biases_fit
        )

    def define(self, context: Context, *inputs: Rows) -> Rows:
        x, route = inputs
        chosen, weights = np.split(route, 2, axis=1)
        results = np.zeros((*chosen.shape, self.width), np.float32)
        for expert in set(map(int, chosen.flat)) - {SKIPPED}:
            rows, ranks = np.nonzero(chosen == expert)
            results[rows, ranks] = self.down.apply(expert, self.hidden(expert, x[rows]))
        return np.asarray((results * weights[..., None]).sum(axis=1))

    def hidden(self, expert: int, x: Rows) -> Rows:
        """The input of one expert's down projection."""
        ups = [up.apply(expert, x) for up in self.ups]
        if self.limit:
            ups = [FUNCTIONS[name](y, self.limit) for name, y in zip(LIMITS, ups, strict=False)]
        return np.asarray(FUNCTIONS[self.function](*ups))
