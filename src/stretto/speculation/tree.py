"""A sequence's draft: a tree of proposed tokens, which all drafters add to.

Each node has a conditional probability, that it is accepted if its parent is. The product of those
along its path is its cumulative probability, by which the controller ranks nodes.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from stretto.graph.sampling import SamplingParams
from stretto.memory.sequence import Sequence

_PRIOR_TRIALS = 4  # A rate's prior weighs as much as so many observations.
_MAX_TRIALS = 64  # From here on a rate is a moving average, so that it follows a change of text.

_BIN_WIDTH = 2 / 3  # of a bin of probabilities, in log-odds
_MIN_TAIL = 0.01  # Probabilities nearer than this to 0 or 1 share the outermost bins.
_MAX_PRIOR = 0.95


class Cursor(Protocol):
    """A position in an answer, possibly after some draft tokens. The engine implements it."""

    @property
    def params(self) -> SamplingParams:
        """The sampling parameters of the token that comes next."""
        ...

    def ahead(self, count: int) -> SamplingParams:
        """Return the parameters `count` tokens later, as far as they are known without those."""
        ...

    def after(self, token: int) -> "Cursor | None":
        """Return the position after a draft token, unless it is forbidden or ends the answer."""
        ...


class AcceptanceRate:
    """How often proposals of one kind have been right of late."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._trials = _PRIOR_TRIALS

    def observe(self, outcome: float, weight: float = 1) -> None:
        self._trials = min(self._trials + 1, _MAX_TRIALS)
        self.value += (outcome - self.value) * weight / self._trials


class AcceptanceRates:
    """An acceptance rate for each kind of proposal that a drafter tells apart."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, AcceptanceRate] = {}

    def of(self, kind: Hashable, prior: float) -> AcceptanceRate:
        """Return the rate of this kind, which starts at `prior` when it is first asked for."""
        if kind not in self._rates:
            self._rates[kind] = AcceptanceRate(prior)
        return self._rates[kind]

    def near(self, probability: float, kind: Hashable) -> AcceptanceRate:
        """Return the rate of this kind's proposals that were given about this probability.

        A drafter's own probability is not its acceptance rate, so each bin learns its own rate.
        """
        odds = max(probability, _MIN_TAIL) / max(1 - probability, _MIN_TAIL)
        number = round(math.log(odds) / _BIN_WIDTH)
        middle = 1 / (1 + math.exp(-number * _BIN_WIDTH))
        return self.of((kind, number), min(middle, _MAX_PRIOR))


@dataclass(eq=False)
class Node:
    """One token of a draft."""

    token: int
    parent: "Node | None" = None
    depth: int = 0
    # The proposers' estimate of its conditional probability. Siblings' may sum to more than 1.
    estimate: float = 0.0
    rates: list[AcceptanceRate] = field(default_factory=list)  # those that learn from its outcome
    children: dict[int, "Node"] = field(default_factory=dict)  # by token

    @cached_property
    def cursor(self) -> Cursor | None:
        """The position after this token, or None if the answer cannot go on from here."""
        before = self.parent.cursor if self.parent else None
        return before.after(self.token) if before else None

    @property
    def path(self) -> list[int]:
        """The tokens after the root's, down to this one."""
        return [*self.parent.path, self.token] if self.parent else []

    @property
    def cumulative_probability(self) -> float:
        """The probability that this node and all its ancestors are accepted."""
        if not self.parent:
            return 1.0
        return self.parent.cumulative_probability * self.parent.conditional_probability(self)

    @property
    def total_estimate(self) -> float:
        """What the children's estimates are divided by, since only one child can be accepted."""
        return max(1.0, sum([child.estimate for child in self.children.values()]))

    def conditional_probability(self, child: "Node") -> float:
        return child.estimate / self.total_estimate

    def propose(self, token: int, rate: AcceptanceRate, *, replaces: bool = False) -> "Node":
        """Add a child, or give the one that has this token a further estimate, and return it.

        The higher estimate stands, unless the new one `replaces` the old, having taken it in.
        """
        if token not in self.children:
            self.children[token] = Node(token, self, self.depth + 1)
        child = self.children[token]
        child.estimate = rate.value if replaces else max(child.estimate, rate.value)
        child.rates.append(rate)
        return child

    def evidence(self) -> dict[int, float]:
        """Return a weight for each child, by which a later drafter pools it with its own guesses.

        It is the odds of the child's estimate, discounted for a weak one, which mostly restates
        what the later drafter knows anyway.
        """
        return {
            token: child.estimate**2 / max(1 - child.estimate, _MIN_TAIL)
            for token, child in self.children.items()
        }

    def force(self, token: int) -> None:
        """Make this token the only child, and a certain one."""
        child = self.children.get(token) or Node(token, self, self.depth + 1)
        child.estimate = 1.0
        self.children = {token: child}


@dataclass(eq=False)
class Draft:
    """The tree of one sequence in one step, with its limits."""

    sequence: Sequence
    start_length: int  # of the sequence, when the draft began
    root: Node  # the sequence's newest token, which the target has yet to run
    max_depth: int
    max_nodes: int  # without the root
    may_branch: bool
    is_first_step: bool  # whether this is the answer's first decode step
    tip: Node | None = None  # the end of the chain of a network's first choices

    def best_first(
        self, min_probability: float, expand: Callable[[Node], None] | None = None
    ) -> Iterator[tuple[float, Node]]:
        """Yield the likeliest nodes within the limits, each with its cumulative probability.

        `expand` may give a node its children just before they are needed. Where a grammar allows
        only one token, that token becomes the node's only child.
        """
        arrival = itertools.count()  # Of equally likely nodes, the earlier proposal comes first.
        heap = [(-1.0, 0, self.root)]
        visited = 0
        while heap and visited <= self.max_nodes:
            negated, _, node = heapq.heappop(heap)
            probability = -negated
            if not node.cursor:
                continue
            if node is not self.root:
                yield probability, node
            if not self.may_branch:
                heap.clear()
            visited += 1
            if node.depth == self.max_depth:
                continue
            forced = node.cursor.params.only_token
            if forced is not None:
                node.force(forced)
            elif expand:
                expand(node)
            scale = probability / node.total_estimate
            for child in node.children.values():
                cumulative = child.estimate * scale
                if cumulative >= min_probability:
                    heapq.heappush(heap, (-cumulative, next(arrival), child))

    def rows(self, chosen: Iterable[Node]) -> tuple[list[Node], list[int]]:
        """Lay the root and these nodes out as rows, and return them with each one's parent row.

        The order is depth first, with the likeliest chain first. If that chain is accepted, its
        entries of the KV cache are already in place.
        """
        kept = set(chosen)
        nodes: list[Node] = []
        parents = []
        stack = [(self.root, -1)]
        while stack:
            node, parent = stack.pop()
            children = sorted(node.children.values(), key=lambda child: -child.estimate)
            stack += [(child, len(nodes)) for child in reversed(children) if child in kept]
            nodes.append(node)
            parents.append(parent)
        return nodes, parents

    def learn(self, generated: Iterable[int]) -> None:
        """Update the rates of all proposals for the generated tokens' places, verified or not."""
        node = self.root
        for token in generated:
            for child in node.children.values():
                for rate in child.rates:
                    rate.observe(child.token == token)
            if token not in node.children:
                return
            node = node.children[token]
