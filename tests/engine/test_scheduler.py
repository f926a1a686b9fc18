"""Scheduling and page ownership, with no model: a page holds the tokens that led up to it."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.scheduler import PREFILL_ROWS_BESIDE_DECODE, Group, Scheduler
from stretto.graph.cache_kinds import FULL, STATE, WindowedCache, Workload
from stretto.graph.step import PAGE, Limits
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence


@dataclass(eq=False)
class Work:
    sequence: Sequence
    length: int
    group: Group = field(default_factory=Group)
    is_over: bool = False
    wants_all_logits: bool = False
    computed: int = 0

    def lacks_pictures(self, rows):
        return False

    def reuse_prefix(self):
        self.sequence.reuse()

    def fail(self, error):
        self.is_over = True
        self.error = error


class Bench:
    def __init__(self, context=1024, rows=128, parallel=4, kinds=(FULL,)):
        pages = {kind: kind.pool_size(Workload(context, rows, parallel)) for kind in kinds}
        self.pools = {kind: PagePool(size) for kind, size in pages.items()}
        self.scheduler = Scheduler(Limits(rows, rows, context, pages), self.pools, parallel)
        self.slots = {}

    def add(self, tokens, generated=1, group=None):
        sequence = Sequence(list(tokens), self.pools, shares=True)
        work = Work(sequence, len(tokens) + generated, group or Group())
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
    groups = [None, Group(3), Group(9)]
    for number, (shared, own, generated, steps, cancelled) in enumerate(works):
        work = bench.add([1] * shared + [number] * own, generated, groups[shared % 3])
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
    assert bench.step() == [(stream, 1), (prompt, PREFILL_ROWS_BESIDE_DECODE)]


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


@pytest.mark.parametrize("rows", [4, 512])
def test_the_oldest_prompt_advances_in_every_step_while_short_ones_keep_coming(rows):
    bench = Bench(8192, rows, 8)
    long = bench.add(range(1000))
    for number in range(1000):
        while len(bench.scheduler.running) + len(bench.scheduler.waiting) < 8:
            bench.add([number + 5000, len(bench.scheduler.waiting)] * 60, 3)
        before = long.computed
        bench.step()
        least = PREFILL_ROWS_BESIDE_DECODE // 2 if rows == 512 else 1
        assert long.is_over or long.computed - before >= least
        if long.is_over:
            return
    raise AssertionError("the long prompt never finished")


@pytest.mark.parametrize(("slots", "choices"), [(8, 128), (8, 8), (2, 128)])
def test_many_choices_of_one_request_never_keep_another_request_waiting(slots, choices):
    bench = Bench(8192, 128, slots)
    group = Group(choices)
    for _ in range(choices):
        bench.add([1, 2], 10, group)
    bench.step()
    assert len(bench.scheduler.running) == (slots if choices == slots else slots - 1)
    others = [bench.add([3, number], 5) for number in range(slots // 2)]
    assert set(others) <= {work for work, _ in bench.step()}
    bench.finish()


def test_with_one_slot_requests_take_turns_with_the_choices_of_another():
    bench = Bench(parallel=1)
    group = Group(20)
    choices = [bench.add([1], 2, group) for _ in range(20)]
    other = bench.add([2], 2)
    while not other.is_over:
        bench.step()
    assert sum(choice.is_over for choice in choices) == 1


def test_a_request_that_cannot_be_admitted_fails_alone():
    bench = Bench()
    broken, sound = bench.add([1]), bench.add([2])
    broken.reuse_prefix = lambda: 1 / 0
    bench.finish()
    assert "ZeroDivisionError" in str(broken.error)
    assert sound.computed == 1
