"""Several programs as one: stages that follow each other, or shares that run side by side.

Each member has a thread, which hands it one call at a time, in order.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import astuple, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import StrettoError
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Traffic
from stretto.graph.ops import Rows
from stretto.graph.program import Program, Sharing, shown
from stretto.graph.sampling import Slot
from stretto.graph.step import Kept, Span, Step, tokens_before

T = TypeVar("T")
Named = Mapping[str, Rows]


class _Ensemble:
    """A page's bytes are those of each member, side by side."""

    def __init__(self, members: Sequence[Program]) -> None:
        self.members = members
        self.failed: dict[int, StrettoError] = {}
        self.page_bytes = dict(
            sum((Counter(each.page_bytes) for each in members), Counter[CacheKind]())
        )
        self._threads = [ThreadPoolExecutor(1, "stretto-shard") for _ in members]

    @property
    def traffic(self) -> Traffic:
        return Traffic(
            *map(sum, zip(*(astuple(each.traffic) for each in self.members), strict=True))
        )

    def _on_all(self, call: Callable[[Program], T]) -> list[T]:
        return _results(
            [
                thread.submit(call, each)
                for thread, each in zip(self._threads, self.members, strict=True)
            ]
        )

    def commit(self, kept: Kept) -> None:
        self._on_all(lambda member: member.commit(kept))

    def read_page(self, kind: CacheKind, page: int) -> NDArray[np.uint8]:
        nothing = np.empty(0, np.uint8)
        return np.concatenate(
            self._on_all(lambda m: m.read_page(kind, page) if kind in m.page_bytes else nothing)
        )

    def write_page(self, kind: CacheKind, page: int, data: NDArray[np.uint8]) -> None:
        ends = np.cumsum([each.page_bytes.get(kind, 0) for each in self.members])
        parts = dict(zip(self.members, np.split(data, ends), strict=False))
        self._on_all(lambda m: m.write_page(kind, page, parts[m]) if len(parts[m]) else None)

    def close(self) -> None:
        """Of the threads. The members have their own owner."""
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)


def _results(futures: Sequence[Future[T]]) -> list[T]:
    """Nothing is under way when it raises, and it raises the cause rather than a consequence."""
    wait(futures)
    errors = [error for future in futures if (error := future.exception())]
    for error in sorted(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError)):
        raise error
    return [future.result() for future in futures]


def cut(step: Step, most: int) -> list[tuple[list[int], list[Span]]]:
    """Steps of at most `most` rows, with each span's number in the whole. Trees stay in one."""
    parts: list[tuple[list[int], list[Span]]] = []
    room, shows = 0, any(span.shows_logits for span in step)
    for number, span in enumerate(step):
        first = 0
        while first < len(span.tokens):
            if not room:
                parts.append(([], []))
                room = most
            end = min(first + room, len(span.tokens))
            wanted = {
                row - first: draw for row, draw in span.logits_indices.items() if first <= row < end
            }
            parts[-1][0].append(number)
            parts[-1][1].append(
                replace(
                    span,
                    tokens=span.tokens[first:end],
                    start=span.start + first,
                    logits_indices=wanted,
                    before=tokens_before([*span.before, *span.tokens], len(span.before) + first),
                    shows_logits=shows,
                )
            )
            room, first = room - (end - first), end
    return parts


class Pipeline(_Ensemble):
    """A step flows through the stages in parts, so that they work at the same time."""

    def __init__(
        self, stages: Sequence[Program], inputs: Sequence[Sequence[str]], rows: int, burst: int = 0
    ) -> None:
        """Each stage takes the values that `inputs` names, and at most `rows` rows."""
        super().__init__(stages)
        self._inputs, self._rows, self._burst = inputs, rows, burst
        self._newest: list[Future[Named]] = []  # of each group of the last burst

    def _flow(
        self, step: Callable[[], Step], numbers: Sequence[int], given: Named
    ) -> Future[Named]:
        """`step` is asked for when the first stage has its turn."""
        spans: list[Span] = []

        def stage(number: int, before: Future[Named] | None) -> Named:
            known = before.result() if before else {}
            spans[:] = spans or step()
            program, values = self.members[number], {**given, **known}
            outputs = shown(
                spans, program.run(spans, {name: values[name] for name in self._inputs[number]})
            )
            self.failed |= {numbers[n]: error for n, error in program.failed.items()}
            return {**known, **outputs}

        future = None
        for number, thread in enumerate(self._threads):
            future = thread.submit(stage, number, future)
        assert future
        return future

    def run(self, step: Step, inputs: Named | None = None) -> Named:
        self.failed = {}
        parts = _results(
            [
                self._flow(partial(list, spans), numbers, inputs or {})
                for numbers, spans in cut(step, self._rows)
            ]
        )
        names = [name for name in parts[0] if not name.startswith("#")]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}

    def burst_length(self, rows: int, position: int, room: int) -> int:
        """A lone sequence can be in only one stage at a time."""
        return self._burst if 1 < rows <= self._rows else 0

    def launch(self, steps: Sequence[Step], *, is_fed: bool) -> Callable[[], list[Rows]]:
        """The sequences go round in as many groups as there are stages."""
        count = min(len(self.members), len(steps[0]))
        groups = [
            range(a, b) for a, b in pairwise(len(steps[0]) * n // count for n in range(count + 1))
        ]
        newest: Sequence[Future[Named] | None] = self._newest if is_fed else [None] * count
        rounds = []
        for step in steps:
            fed = (
                partial(_fed, [step[n] for n in group], last)
                for group, last in zip(groups, newest, strict=True)
            )
            newest = self._newest = [
                self._flow(*pair, {}) for pair in zip(fed, groups, strict=True)
            ]
            rounds.append(self._newest)
        return lambda: [
            np.concatenate([part["sample"] for part in _results(each)]) for each in rounds
        ]


def _fed(spans: list[Span], before: Future[Named] | None) -> Step:
    if not before:
        return spans
    drawn = before.result()["sample"][:, Slot.TOKEN].astype(int).tolist()
    return [replace(span, tokens=[max(token, 0)]) for span, token in zip(spans, drawn, strict=True)]


class TensorParallelGroup(_Ensemble):
    """Every member runs the whole step on its share. The first has the outputs."""

    def __init__(self, shares: Sequence[Sharing]) -> None:
        super().__init__(shares)
        self._parts: list[Any] = [None] * len(shares)
        self._meeting = threading.Barrier(len(shares), self._add)
        for number, share in enumerate(shares):
            share.exchange = partial(self._exchange, number)

    def _add(self) -> None:
        """In one order, so that every member goes on with the same bits."""
        self._sum: Rows = sum(self._parts[1:], self._parts[0])

    def _exchange(self, number: int, rows: Rows) -> Rows:
        self._parts[number] = rows
        self._meeting.wait()
        return self._sum

    def run(self, step: Step, inputs: Named | None = None) -> Named:
        def run_share(member: Program) -> Named:
            try:
                return member.run(step)
            except BaseException:
                self._meeting.abort()
                raise

        self._meeting.reset()
        outputs = self._on_all(run_share)[0]
        self.failed = {n: error for each in self.members for n, error in each.failed.items()}
        return outputs
