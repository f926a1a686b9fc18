"""A graph is a slice of the op list with named ends; a back end turns it into a program."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import StrettoError
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.cache_kinds import STATE, CacheKind
from stretto.graph.experts import Experts, Route, Traffic
from stretto.graph.ngrams import NgramEmbed
from stretto.graph.ops import Embed, Exchange, GatherRows, Op, Rows, Sample
from stretto.graph.recurrent import Recurrent
from stretto.graph.sparse import Entries, SparseAttention
from stretto.graph.step import Kept, Step


@dataclass(frozen=True)
class Graph:
    """The ops that lead from `inputs`, which the caller supplies at each step, to `outputs`."""

    outputs: Mapping[str, Op]
    inputs: Mapping[str, Op] = field(default_factory=dict)
    borrowed: tuple[KeyValues, ...] = ()  # caches that another graph's program fills

    @cached_property
    def ops(self) -> list[Op]:
        return _ancestry(self.outputs.values(), stop={*self.inputs.values(), *self.borrowed})

    @property
    def caches(self) -> list[KeyValues]:
        return [op for op in self.ops if isinstance(op, KeyValues)]

    @property
    def entries(self) -> list[Entries]:
        return [op for op in self.ops if isinstance(op, Entries)]

    @cached_property
    def hashed(self) -> list[NgramEmbed]:
        """For these the host must know each token before its step, so there are no bursts."""
        return [op for op in self.ops if isinstance(op, NgramEmbed)]

    @property
    def recurrent(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def mixtures(self) -> list[Experts]:
        return [op for op in self.ops if isinstance(op, Experts)]

    @property
    def cache_kinds(self) -> list[CacheKind]:
        """One for each page table that a sequence needs."""
        states: list[CacheKind] = [STATE] if self.recurrent else []
        caches = (*self.caches, *self.borrowed)
        kinds = [kind for cache in caches for kind in (cache.kind, cache.f16_kind)]
        return [*dict.fromkeys(kinds + [op.kind for op in self.entries]), *states]

    @cached_property
    def vocabulary(self) -> int:
        """Token ids below this are safe for every op."""
        sizes = [op.vocabulary for op in self.ops if isinstance(op, Embed)]
        sizes += [op.logits.width for op in self.ops if isinstance(op, Sample)]
        routes = (op for op in self.ops if isinstance(op, Route))
        sizes += [len(op.table) for op in routes if op.table is not None]
        return min(sizes, default=2**31)


class Program(Protocol):
    """A graph, with its weights and its cache of keys and values, ready to run."""

    # Spans of the last step, by their place in it, whose weights could not be read. Their rows
    # and pages mean nothing; the others' are whole.
    failed: dict[int, StrettoError]
    page_bytes: dict[CacheKind, int]

    @property
    def traffic(self) -> Traffic: ...

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        """Each output's rows, valid until the next run."""
        ...

    def commit(self, kept: Kept) -> None:
        """Add the paths that end at these rows of the last step's trees to their sequences."""
        ...

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        """A copy of its bytes, between steps."""
        ...

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None: ...

    def close(self) -> None: ...


class Timed(NamedTuple):
    """One job of a step."""

    kind: str
    tiles: int  # that workers or workgroups could take at the same time
    seconds: float


class Sharing(Program, Protocol):
    """A program whose graph may exchange sums with others."""

    exchange: Exchange


class Bursting(Protocol):
    """A program that can take several decoding steps without the host."""

    def burst_length(self, rows: int, position: int, room: int) -> int:
        """Steps that `launch` may take; 0 if it cannot be used."""
        ...

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        """Start steps of one row a span. The function that it returns waits for their samples.

        A row's token is what its span last drew; in the first step only if `is_fed`.
        """
        ...


def shown(step: Step, outputs: Mapping[str, Rows]) -> dict[str, Rows]:
    """Lasting copies of a run's outputs, but for logits that only serve to be drawn from."""
    skips = "sample" in outputs and not any(span.shows_logits for span in step)
    return {name: np.array(outputs[name]) for name in outputs if not (skips and name == "logits")}


def wanted(x: Op, *needed: Op) -> Op:
    """The wanted rows of `x`. What feeds no cache, state or `needed` op is done for those alone."""
    ops = _ancestry([x])
    readers = Counter(op.cache for op in ops if isinstance(op, Attention))
    # Attention to a layer's own cache is not worth a second set of tables; layers that borrow are.
    own = [op for op in ops if isinstance(op, Attention) and readers[op.cache] == 1]
    stateful = [op for op in ops if isinstance(op, KeyValues | Recurrent | SparseAttention)]
    whole = set(_ancestry([*own, *needed, *stateful]))
    narrowed: dict[Op, Op] = {}

    def narrow(op: Op) -> Op:
        if op not in narrowed:
            narrowed[op] = op if isinstance(op, KeyValues) else GatherRows(op)
        return narrowed[op]

    for op in ops:
        if op not in whole and op.inputs:
            narrowed[op] = op.with_inputs(narrow)
    return narrow(x)


def rewritten(x: Op, change: Callable[[Op], Op]) -> Op:
    """`x` built anew, with `change` applied to each op after its inputs."""
    new: dict[Op, Op] = {}
    for op in _ancestry([x]):
        new[op] = change(op.with_inputs(new.__getitem__))
    return new[x]


def _ancestry(ends: Iterable[Op], stop: Container[Op] = ()) -> list[Op]:
    found: set[Op] = set()
    pending = list(ends)
    while pending:
        op = pending.pop()
        if op not in found and op not in stop:
            found.add(op)
            pending += op.inputs
    return sorted(found, key=lambda op: op.serial)
