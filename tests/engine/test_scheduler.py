"""Scheduling and page ownership, with no model: a page holds the tokens that led up to it."""

from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.scheduler import ROWS_BESIDE_DECODING, Scheduler
from stretto.graph.cache_kinds import FULL, STATE, WindowedCache, Workload
from stretto.graph.step import PAGE, Limits
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence


@dataclass(eq=False)
class Work:
    sequence: Sequence
    length: int
    is_over: bool = False
    wants_all_logits: bool = False
    computed: int = 0

    def reuse(self):
        self.sequence.reuse()


class Bench:
    def __init__(self, context=1024, rows=128, parallel=4, kinds=(FULL,)):
        pages = {kind: kind.pool_size(Workload(context, rows, parallel)) for kind in kinds}
        self.pools = {kind: PagePool(size) for kind, size in pages.items()}
        self.scheduler = Scheduler(Limits(rows, rows, context, pages), self.pools, parallel)
        self.slots = {}

    def add(self, tokens, generated=1):
        work = Work(Sequence(list(tokens), self.pools, shares=True), len(tokens) + generated)
        self.scheduler.waiting.append(work)
        return work

    def step(self):
        plan = self.scheduler.schedule()
        for work, rows in plan:
            sequence, end = work.sequence, work.sequence.num_computed_tokens + rows
            for kind, table in sequence.tables.items():
                if kind == STATE:
                    self.move_states(sequence, table, end)
                    continue
                for i in range(kind.first_entry(sequence.num_computed_tokens) * PAGE, end):
                    slot, content = (
                        (kind, table[i // PAGE], i % PAGE),
                        hash(tuple(sequence.tokens[: i + 1])),
                    )
                    if i >= sequence.num_computed_tokens:
                        self.slots[slot] = content
                    assert self.slots[slot] == content
            sequence.advance(rows)
            work.computed += rows
            if not sequence.pending:
                sequence.tokens.append(len(sequence.tokens) % 7)
                work.is_over = len(sequence.tokens) >= work.length
        return plan

    def move_states(self, sequence, table, end):
        for i in range(sequence.num_computed_tokens, end):
            assert not i or self.slots[table[(i - 1) // PAGE]] == sequence.tokens[:i]
            self.slots[table[i // PAGE]] = sequence.tokens[: i + 1]

    def finish(self):
        for _ in range(5000):
            if not self.step():
                break
        assert not self.scheduler.running
        assert not self.scheduler.waiting
        assert all(pool.available == pool.size and not pool.held for pool in self.pools.values())


requests = st.tuples(
    st.integers(0, 150), st.integers(1, 60), st.integers(1, 40), st.integers(0, 5), st.booleans()
)


@settings(max_examples=150)
@given(
    st.lists(requests, max_size=9),
    st.sampled_from(
        [(FULL,), (FULL, WindowedCache(40)), (WindowedCache(33),), (FULL, STATE), (STATE,)]
    ),
    st.sampled_from([3, 64]),
)
def test_every_row_sees_its_own_past_and_no_page_leaks(works, kinds, rows):
    bench = Bench(256, rows, 3, kinds)
    for number, (shared, own, generated, steps, cancelled) in enumerate(works):
        work = bench.add([1] * shared + [number] * own, generated)
        for _ in range(steps):
            bench.step()
        work.is_over |= cancelled
    bench.finish()


@pytest.mark.parametrize("kinds", [(FULL,), (FULL, STATE)])
def test_simultaneous_requests_compute_their_prefix_once(kinds):
    bench = Bench(rows=512, kinds=kinds)
    works = [bench.add([1] * 320 + [n] * 100) for n in range(2, 6)]
    bench.finish()
    assert sum(work.computed for work in works) == 320 + 4 * 100


def test_a_long_prompt_does_not_freeze_a_stream():
    bench = Bench(rows=512)
    stream = bench.add([1], 50)
    bench.step()
    prompt = bench.add([2] * 900)
    assert bench.step() == [(stream, 1), (prompt, ROWS_BESIDE_DECODING)]


def test_a_windowed_layer_holds_only_its_window_and_the_next_turn_is_still_cached():
    bench = Bench(4096, 64, 1, (FULL, WindowedCache(64)))
    first = bench.add(range(2000), 10)
    while bench.step():
        assert bench.pools[WindowedCache(64)].held <= 3
    second = bench.add([*first.sequence.tokens, 1, 2, 3])
    bench.finish()
    assert second.computed < PAGE + 3


def test_a_cancel_between_two_looks_leaks_no_page():
    class Fickle(Work):
        looks = 0

        def __getattribute__(self, name):
            if name != "is_over":
                return super().__getattribute__(name)
            self.looks += 1
            return self.looks > self.length

    for moment in range(2, 8):
        bench = Bench()
        bench.scheduler.waiting.append(Fickle(Sequence([1, 2], bench.pools, shares=True), moment))
        for _ in range(10):
            bench.scheduler.schedule()
        assert (bench.scheduler.running, bench.pools[FULL].held) == ([], 0)
