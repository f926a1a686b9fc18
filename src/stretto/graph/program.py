"""A graph is a list of ops with named inputs and outputs. A back end makes a program of it."""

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
from stretto.graph.pictures import HostRows
from stretto.graph.recurrent import Recurrent
from stretto.graph.sparse import Entries, SparseAttention
from stretto.graph.step import Kept, Span, Step


@dataclass(frozen=True)
class Graph:
    """The ops that lead from `inputs`, which the caller supplies at each step, to `outputs`."""

    outputs: Mapping[str, Op]
    inputs: Mapping[str, Op] = field(default_factory=dict)
    borrowed: tuple[KeyValues, ...] = ()  # caches that another graph's program fills

    @cached_property
    def ops(self) -> list[Op]:
        """The ops that the graph computes, each after its inputs."""
        return _ancestry(self.outputs.values(), stop={*self.inputs.values(), *self.borrowed})

    @property
    def caches(self) -> list[KeyValues]:
        return [op for op in self.ops if isinstance(op, KeyValues)]

    @property
    def entries(self) -> list[Entries]:
        return [op for op in self.ops if isinstance(op, Entries)]

    @cached_property
    def ngram_embeddings(self) -> list[NgramEmbed]:
        """The n-gram embeddings. The host hashes their tokens, so they rule out decode bursts."""
        return [op for op in self.ops if isinstance(op, NgramEmbed)]

    @cached_property
    def host_rows(self) -> list[HostRows]:
        """The ops whose rows the host writes before each step."""
        return [op for op in self.ops if isinstance(op, HostRows)]

    @property
    def recurrent(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def mixtures(self) -> list[Experts]:
        return [op for op in self.ops if isinstance(op, Experts)]

    @property
    def cache_kinds(self) -> list[CacheKind]:
        """The kinds of cache in the graph. A sequence needs a page table for each."""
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
    """A graph, with its weights and its KV cache, ready to run."""

    # The spans of the last step whose weights could not be read, by their index in the step.
    # Their rows and pages mean nothing, but those of the other spans are valid.
    failed: dict[int, StrettoError]
    page_bytes: dict[CacheKind, int]

    @property
    def traffic(self) -> Traffic: ...

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        """Run one forward pass. Returns each output's rows, which are valid until the next run."""
        ...

    def commit(self, kept: Kept) -> None:
        """Add the paths that end at these rows of the last step's trees to their sequences."""
        ...

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        """A copy of a page's bytes. It may be called only between steps."""
        ...

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None: ...

    def close(self) -> None: ...


class JobTiming(NamedTuple):
    """The time that one job of a step took, as a profile reports it."""

    kind: str
    tiles: int  # the pieces of the job that threads or workgroups can run in parallel
    seconds: float


class ShardProgram(Program, Protocol):
    """The program of one tensor-parallel shard, whose graph has `AllReduce` ops."""

    exchange: Exchange


class Bursting(Protocol):
    """A program that can run a burst: several decode steps without waiting for the host."""

    def burst_length(self, rows: int, position: int, room: int) -> int:
        """How many steps `launch` may run, or 0 if it cannot be used."""
        ...

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        """Start decode steps. Returns a function that waits for their samples.

        A row's token is the last that its span sampled. In the first step, that is so only if
        `is_fed`.
        """
        ...


SHORTLIST_GROUP = 32  # neighbouring token ids that enter a shortlist together: one panel of weights


class Chaining(Protocol):
    """A drafter's way to take several cheap steps of one sequence without returning to Python."""

    max_steps: int

    def run(
        self,
        spans: Sequence[Span],
        features: Rows | None,
        shortlist: NDArray[np.bool_],
        min_logprobs: Sequence[float],
    ) -> tuple[Rows, Rows]:
        """Run a step for each span of one row. Returns their samples, and the last one's features.

        Each step after the first takes the token and the features of the one before. It runs only
        if the sampled tokens' log-probabilities so far sum to its entry of `min_logprobs` or more.
        Only the groups of tokens that `shortlist` marks are scored.
        """
        ...


def copy_outputs(step: Step, outputs: Mapping[str, Rows]) -> dict[str, Rows]:
    """Copies of a run's outputs. Logits are left out if they serve only for sampling."""
    needs_logits = "sample" not in outputs or any(span.shows_logits for span in step)
    return {
        name: np.array(rows) for name, rows in outputs.items() if needs_logits or name != "logits"
    }


def gather_logits_rows(x: Op, *needed: Op) -> Op:
    """The logits rows of `x`, gathered as early in the graph as possible.

    An op that feeds no KV cache, no recurrent state and no `needed` op is computed for the logits
    rows alone. In prefill, that saves most of the last layer.
    """
    ops = _ancestry([x])
    readers = Counter(op.cache for op in ops if isinstance(op, Attention))
    # Gathered attention needs a second set of step tables. That pays only for layers that share
    # a cache, so attention to a layer's own cache keeps all rows.
    own = [op for op in ops if isinstance(op, Attention) and readers[op.cache] == 1]
    stateful = [op for op in ops if isinstance(op, KeyValues | Recurrent | SparseAttention)]
    with_all_rows = set(_ancestry([*own, *needed, *stateful]))
    narrowed: dict[Op, Op] = {}

    def narrow(op: Op) -> Op:
        if op not in narrowed:
            narrowed[op] = op if isinstance(op, KeyValues) else GatherRows(op)
        return narrowed[op]

    for op in ops:
        if op not in with_all_rows and op.inputs:
            narrowed[op] = op.with_inputs(narrow)
    return narrow(x)


def rewritten(x: Op, change: Callable[[Op], Op]) -> Op:
    """`x` built anew, with `change` applied to each op after its inputs."""
    new: dict[Op, Op] = {}
    for op in _ancestry([x]):
        new[op] = change(op.with_inputs(new.__getitem__))
    return new[x]


def _ancestry(ends: Iterable[Op], stop: Container[Op] = ()) -> list[Op]:
    """The ends and all that they depend on, up to the ops in `stop`, each after its inputs."""
    found: set[Op] = set()
    pending = list(ends)
    while pending:
        op = pending.pop()
        if op not in found and op not in stop:
            found.add(op)
            pending += op.inputs
    return sorted(found, key=lambda op: op.serial)
