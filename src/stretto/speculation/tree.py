"""A draft is a tree of guesses. Every drafter adds to the same one, and the best nodes are run."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from stretto.graph.sampling import SamplingParams
from stretto.memory.sequence import Sequence

_PRIOR_TRIALS, _MOST_TRIALS = 4, 64


class Place(Protocol):
    """An answer as it would stand after some more tokens."""

    @property
    def draw(self) -> SamplingParams: ...

    def ahead(self, count: int) -> SamplingParams:
        """What is known of the draw so many tokens later."""
        ...

    def after(self, token: int) -> "Place | None":
        """None if the token cannot come next, or ends the answer."""
        ...


class Rate:
    """How often guesses of one kind have been right of late."""

    def __init__(self, prior: float) -> None:
        self.value, self._trials = prior, _PRIOR_TRIALS

    def observe(self, outcome: float, weight: float = 1) -> None:
        self._trials = min(self._trials + 1, _MOST_TRIALS)
        self.value += (outcome - self.value) * weight / self._trials


class Rates(dict[Hashable, Rate]):
    def of(self, kind: Hashable, prior: float) -> Rate:
        return self.get(kind) or self.setdefault(kind, Rate(prior))


@dataclass(eq=False)
class Node:
    token: int
    parent: "Node | None" = None
    depth: int = 0
    odds: float = 0.0  # that it is right if its parent is
    rates: list[Rate] = field(default_factory=list)  # of the guesses that named it
    children: dict[int, "Node"] = field(default_factory=dict)

    @cached_property
    def place(self) -> Place | None:
        place = self.parent.place if self.parent else None
        return place and place.after(self.token)

    @property
    def path(self) -> list[int]:
        """The tokens after the root's."""
        return [*self.parent.path, self.token] if self.parent else []

    @property
    def chance(self) -> float:
        return self.parent.chance * self.parent.odds_of(self) if self.parent else 1.0

    def offer(self, token: int, rate: Rate, *, is_fresh: bool = True) -> "Node":
        """A fresh guess is further evidence; any other only repeats one in another way."""
        if not (child := self.children.get(token)):
            child = self.children[token] = Node(token, self, self.depth + 1)
        agreed = 1 - (1 - child.odds) * (1 - rate.value)
        child.odds = agreed if is_fresh else max(child.odds, rate.value)
        child.rates.append(rate)
        return child

    def odds_of(self, child: "Node") -> float:
        return child.odds / max(1.0, sum(each.odds for each in self.children.values()))


@dataclass(eq=False)
class Draft:
    sequence: Sequence
    length: int  # of that, when the draft began
    root: Node  # its newest token, which has not been run
    depth: int  # limits
    size: int
    has_branches: bool
    is_first: bool  # of its answer
    tip: Node | None = None  # the end of the chain that a network has grown

    def best_first(
        self, least: float, expand: Callable[[Node], None] | None = None
    ) -> Iterator[tuple[float, Node]]:
        """The likeliest nodes with their chances. `expand` may give a node its children."""
        heap, count, order = [(-1.0, 0, self.root)], 0, itertools.count()
        while heap and count <= self.size:
            minus_chance, _, node = heapq.heappop(heap)
            if not node.place:
                continue
            if count:
                yield -minus_chance, node
            if not self.has_branches:
                heap.clear()
            count += 1
            if node.depth == self.depth:
                continue
            if (forced := node.place.draw.only_token) is not None:
                node.children = {
                    forced: node.children.get(forced) or Node(forced, node, node.depth + 1)
                }
                node.children[forced].odds = 1.0
            elif expand:
                expand(node)
            for child in node.children.values():
                if (chance := -minus_chance * node.odds_of(child)) >= least:
                    heapq.heappush(heap, (-chance, next(order), child))

    def rows(self, chosen: Iterable[Node]) -> tuple[list[Node], list[int]]:
        """The root and these nodes, with their parents' rows. The likeliest chain lies first."""
        kept, nodes, parents, stack = set(chosen), list[Node](), [], [(self.root, -1)]
        while stack:
            node, parent = stack.pop()
            children = sorted(node.children.values(), key=lambda child: -child.odds)
            stack += [(child, len(nodes)) for child in reversed(children) if child in kept]
            nodes.append(node)
            parents.append(parent)
        return nodes, parents

    def learn(self, tokens: Iterable[int]) -> None:
        """Judge every guess that stood beside one of the true tokens, whether or not it was run."""
        node = self.root
        for token in tokens:
            for child in node.children.values():
                for rate in child.rates:
                    rate.observe(child.token == token)
            if token not in node.children:
                return
            node = node.children[token]
