"""Several programs that act as one: a pipeline of stages, or a tensor-parallel group of shards.

The programs may lie on any devices. Each has a thread of its own, which hands it one call at a
time, in order.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import astuple, dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import StrettoError
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import Rows
from stretto.graph.program import Program, ShardProgram, copy_outputs
from stretto.graph.sampling import Slot
from stretto.graph.step import Kept, Span, Step, tokens_before, uncut_picture

T = TypeVar("T")
NamedRows: TypeAlias = Mapping[str, Rows]


def _wait_for_all(futures: Sequence[Future[T]]) -> list[T]:
    """Return the results, or raise an error, only once no call is still running.

    When one shard fails, the others break off at their barrier. The error raised is the cause.
    """
    wait(futures)
    errors = [error for error in (future.exception() for future in futures) if error]
    if errors:
        causes = [error for error in errors if not isinstance(error, threading.BrokenBarrierError)]
        raise (causes or errors)[0]
    return [future.result() for future in futures]


class _ProgramGroup:
    """What both kinds of group share. A page of the group is its members' pages, concatenated."""

    def __init__(self, members: Sequence[Program]) -> None:
        self.members = members
        self.failed: dict[int, StrettoError] = {}
        page_bytes: Counter[CacheKind] = Counter()
        for member in members:
            page_bytes += Counter(member.page_bytes)
        self.page_bytes = dict(page_bytes)
        self._threads = [ThreadPoolExecutor(1, "stretto-shard") for _ in members]

    @property
    def traffic(self) -> Traffic:
        counters = zip(*(astuple(member.traffic) for member in self.members), strict=True)
        return Traffic(*map(sum, counters))

    def _call_all(self, call: Callable[[Program], T]) -> list[T]:
        pairs = zip(self._threads, self.members, strict=True)
        return _wait_for_all([thread.submit(call, member) for thread, member in pairs])

    def commit(self, kept: Kept) -> None:
        self._call_all(lambda member: member.commit(kept))

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        def read(member: Program) -> NDArray[np.uint8]:
            if kind not in member.page_bytes:
                return np.empty(0, np.uint8)
            return member.read_page(kind, page)

        return np.concatenate(self._call_all(read))

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None:
        ends = np.cumsum([member.page_bytes.get(kind, 0) for member in self.members])
        parts = dict(zip(self.members, np.split(data, ends), strict=False))

        def write(member: Program) -> None:
            if len(parts[member]):
                member.write_page(kind, page, parts[member])

        self._call_all(write)

    def close(self) -> None:
        """End the group's threads. Whoever loaded the members closes them."""
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)


@dataclass
class MicroBatch:
    """A part of a step that goes through a pipeline on its own."""

    spans: list[Span] = field(default_factory=list)
    span_indices: list[int] = field(default_factory=list)  # of each span, in the whole step


def _slice_span(span: Span, first: int, end: int) -> Span:
    """The span's rows from `first` up to `end`."""
    return replace(
        span,
        tokens=span.tokens[first:end],
        start=span.start + first,
        logits_indices={
            row - first: params for row, params in span.logits_indices.items() if first <= row < end
        },
        before=tokens_before([*span.before, *span.tokens], len(span.before) + first),
    )


def micro_batches(step: Step, max_rows: int) -> list[MicroBatch]:
    """Cut a step into parts of at most `max_rows` rows. A step with draft trees must fit in one."""
    # The parts' outputs are concatenated, so either all of them return logits or none does.
    shows_logits = any(span.shows_logits for span in step)
    batches: list[MicroBatch] = []
    room = 0
    for index, span in enumerate(step):
        first = 0
        while first < len(span.tokens):
            if not room:
                batches.append(MicroBatch())
                room = max_rows
            end = min(first + room, len(span.tokens))
            if picture := uncut_picture(span.pictures, span.start + end):
                end = picture.start - span.start
                if end <= first and room == max_rows:
                    raise ValueError("a bidirectional picture does not fit in a micro-batch")
                if end <= first:
                    room = 0
                    continue
            part = replace(_slice_span(span, first, end), shows_logits=shows_logits)
            batches[-1].spans.append(part)
            batches[-1].span_indices.append(index)
            room -= end - first
            first = end
    return batches


class Pipeline(_ProgramGroup):
    """Pipeline parallelism: micro-batches follow each other through the stages.

    `input_names` lists the values that each stage takes from earlier ones. A stage takes at most
    `max_rows` rows at a time, and a burst has at most `burst_steps` steps.
    """

    def __init__(
        self,
        stages: Sequence[Program],
        input_names: Sequence[Sequence[str]],
        max_rows: int,
        burst_steps: int,
    ) -> None:
        super().__init__(stages)
        self._input_names = input_names
        self._max_rows = max_rows
        self._burst_steps = burst_steps
        # For each group of sequences, the outputs of the last step of the last burst.
        self._last_outputs: list[Future[NamedRows]] = []

    def _enqueue(
        self, make_step: Callable[[], Step], span_indices: Sequence[int], inputs: NamedRows
    ) -> Future[NamedRows]:
        """Queue a micro-batch at every stage.

        `make_step` is called only when the first stage's turn comes, because in a burst the
        tokens are not known any earlier.
        """
        get_step = cache(make_step)

        def run_stage(index: int, previous: Future[NamedRows] | None) -> NamedRows:
            earlier_outputs = previous.result() if previous else {}
            step = get_step()
            program = self.members[index]
            values = {**inputs, **earlier_outputs}
            outputs = program.run(step, {name: values[name] for name in self._input_names[index]})
            self.failed |= {span_indices[span]: error for span, error in program.failed.items()}
            return {**earlier_outputs, **copy_outputs(step, outputs)}

        future = self._threads[0].submit(run_stage, 0, None)
        for index in range(1, len(self.members)):
            future = self._threads[index].submit(run_stage, index, future)
        return future

    def run(self, step: Step, inputs: NamedRows | None = None) -> NamedRows:
        self.failed = {}
        futures = [
            self._enqueue(batch.spans.copy, batch.span_indices, inputs or {})
            for batch in micro_batches(step, self._max_rows)
        ]
        parts = _wait_for_all(futures)
        # The names of values that only pass between stages start with "#".
        names = [name for name in parts[0] if not name.startswith("#")]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def burst_length(self, rows: int, position: int, room: int) -> int:
        """A single sequence gains nothing from a burst: it can be in only one stage at a time."""
        return self._burst_steps if 1 < rows <= self._max_rows else 0

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        """Start a burst. The sequences circulate in up to one group for each stage."""
        sequences = len(steps[0])
        group_count = min(len(self.members), sequences)
        bounds = [sequences * index // group_count for index in range(group_count + 1)]
        groups = [range(first, end) for first, end in pairwise(bounds)]

        previous: Sequence[Future[NamedRows] | None]
        previous = self._last_outputs if is_fed else [None] * group_count
        rounds = []
        for step in steps:
            futures = []
            for group, outputs in zip(groups, previous, strict=True):
                spans = [step[index] for index in group]
                make_step = partial(_with_sampled_tokens, spans, outputs)
                futures.append(self._enqueue(make_step, group, {}))
            rounds.append(futures)
            previous = futures
        self._last_outputs = rounds[-1]

        def wait_for_samples() -> list[Rows]:
            return [
                np.concatenate([outputs["sample"] for outputs in _wait_for_all(futures)])
                for futures in rounds
            ]

        return wait_for_samples


def _with_sampled_tokens(spans: list[Span], previous: Future[NamedRows] | None) -> Step:
    """The spans, each with the token that its sequence sampled in the previous step, if any."""
    if not previous:
        return spans
    tokens = previous.result()["sample"][:, Slot.TOKEN].astype(int).tolist()
    # A failed sample is negative. The engine drops what follows it, but the id must be valid.
    pairs = zip(spans, tokens, strict=True)
    return [replace(span, tokens=[max(token, 0)]) for span, token in pairs]


class TensorParallelGroup(_ProgramGroup):
    """Tensor parallelism: every shard runs the whole step, and rank 0 returns the outputs."""

    def __init__(self, shards: Sequence[ShardProgram]) -> None:
        super().__init__(shards)
        self._partial_sums: list[Any] = [None] * len(shards)
        self._barrier = threading.Barrier(len(shards), self._reduce)
        for rank, shard in enumerate(shards):
            shard.exchange = partial(self._all_reduce, rank)

    def _reduce(self) -> None:
        """Add once, in the order of the ranks, so that every shard goes on with the same bits."""
        self._sum: Rows = sum(self._partial_sums[1:], self._partial_sums[0])

    def _all_reduce(self, rank: int, rows: Rows) -> Rows:
        self._partial_sums[rank] = rows
        self._barrier.wait()
        return self._sum

    def run(self, step: Step, inputs: NamedRows | None = None) -> NamedRows:
        def run_shard(shard: Program) -> NamedRows:
            try:
                return shard.run(step)
            except BaseException:
                self._barrier.abort()  # The other shards would wait for this one for ever.
                raise

        self._barrier.reset()
        outputs = self._call_all(run_shard)[0]
        self.failed = {}
        for shard in self.members:
            self.failed |= shard.failed
        return outputs
