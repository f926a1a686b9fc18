"""Trees, history look-up and the controller, with no model and no clock."""

from statistics import mode
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stretto.memory.sequence import Sequence
from stretto.speculation import controller
from stretto.speculation.controller import Controller, Forecast
from stretto.speculation.costs import StepCosts
from stretto.speculation.lookup import LookupDrafter, matches
from stretto.speculation.tree import AcceptanceRate, Draft, Node
from tests.support.replay import Anywhere


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(controller, "time", SimpleNamespace(perf_counter=lambda: 0.0))


def draft_of(sequence, size=20, has_branches=True):
    root = Node(sequence.tokens[-1])
    root.cursor = Anywhere()
    return Draft(sequence, len(sequence.tokens), root, size, size, has_branches, False)


def chain(acceptance, size=20):
    draft = draft_of(Sequence([0], {}, shares=False), size)
    node = draft.root
    for _ in range(size):
        node = node.propose(1, AcceptanceRate(acceptance))
    return draft


@pytest.mark.parametrize(
    ("has_branches", "tokens", "parents"),
    [(True, [0, 1, 3, 2, 4], [-1, 0, 1, 0, 3]), (False, [0, 1, 3], [-1, 0, 1])],
)
def test_the_likeliest_nodes_are_taken_and_the_best_chain_lies_first(has_branches, tokens, parents):
    draft = draft_of(Sequence([0], {}, shares=False), 4, has_branches)
    likely, other = (
        draft.root.propose(1, AcceptanceRate(0.5)),
        draft.root.propose(2, AcceptanceRate(0.4)),
    )
    for node, token, acceptance in ((likely, 3, 0.5), (likely, 5, 0.2), (other, 4, 0.9)):
        node.propose(token, AcceptanceRate(acceptance))
    nodes, found = draft.rows(node for _, node in draft.best_first(0))
    assert ([node.token for node in nodes], found) == (tokens, parents)


def test_of_equal_guesses_the_earlier_comes_first():
    draft, tokens = draft_of(Sequence([0], {}, shares=False), 8), list(range(20, 0, -1))
    for token in tokens:
        draft.root.propose(token, AcceptanceRate(0.04))
    nodes, _ = draft.rows(node for _, node in draft.best_first(0))
    assert [node.token for node in nodes[1:]] == tokens[:8]


@given(st.text("ab", min_size=1, max_size=40))
def test_the_last_match_is_the_longest(text):
    lengths = [n for n in range(1, 23) if n < len(text) and text[-n:] in text[:-1]]
    found = list(matches(text, 1))
    assert [length for _, length in found[-1:]] == lengths[-1:]
    assert all(end < len(text) and text[end - n : end] == text[-n:] for end, n in found)


def replay(lookup, prompt, answer, width=8):
    """The steps that this answer would take."""
    sequence, steps = Sequence(list(prompt), {}, shares=False), 0
    while rest := answer[len(sequence.tokens) - len(prompt) :]:
        lookup.propose(step := Controller([draft := draft_of(sequence, width)], 1, width, None))
        chosen, node, count = step.choose().get(draft, []), draft.root, 1
        while count < len(rest) and (node := node.children.get(rest[count - 1])) in chosen:
            count += 1
        sequence.tokens += rest[:count]
        draft.learn(rest[:count])
        steps += 1
    return steps


def test_history_is_copied_past_an_edit_and_round_a_loop():
    source = list(range(100, 190))
    edited = [1000 + token if token % 10 == 9 else token for token in source]
    assert replay(LookupDrafter(1, None), source, source) <= 11
    assert replay(LookupDrafter(1, None), source, edited) <= 19
    assert replay(LookupDrafter(1, None), [1, 2, 3, 1], [2, 3, 1] * 30) == 10
    assert replay(LookupDrafter(3, 2), source, source) == 3 + 29


def test_each_length_of_match_learns_its_own_rate(rng):
    lookup = LookupDrafter(1, None)
    replay(lookup, [0], rng.integers(0, 30, 400).tolist())
    replay(lookup, source := list(range(100, 400)), source)
    assert lookup._rate(1).value < 0.1 < 0.98 < lookup._rate(30).value


def settled_width(cost, acceptance, sequences=1):
    costs, widths = StepCosts(), []
    for step in range(60):
        chosen = {}
        if costs.is_measured(sequences):
            chosen = Controller(
                [chain(acceptance) for _ in range(sequences)], sequences, 31, costs
            ).choose()
        widths.append(sum(map(len, chosen.values())))
        costs.record(sequences + widths[-1], cost(sequences + widths[-1]) * (1 + step // 30))
    return mode(widths[30:])  # Now and then it tries another.


@pytest.mark.parametrize(
    ("acceptance", "sequences", "width"),
    [(0.6, 1, 3), (0.9, 1, 3), (0.01, 1, 0), (0.9, 2, 2), (0.9, 8, 0)],
)
def test_rows_are_added_while_they_are_free(acceptance, sequences, width):
    assert settled_width(lambda rows: max(rows, 4), acceptance, sequences) == width


@pytest.mark.parametrize("acceptance", [0.3, 0.7, 0.95])
def test_the_width_comes_near_the_best_that_there_is(acceptance):
    def rate(width):
        return sum(acceptance**n for n in range(width + 1)) / (1 + width / 8)

    assert rate(settled_width(lambda rows: 7 + rows, acceptance)) > 0.99 * max(map(rate, range(21)))


def test_a_network_runs_only_if_its_guess_is_worth_its_time():
    costs = StepCosts()
    for rows in (1, 1, 2, 2):
        costs.record(rows, 1.0)
    step = Controller([chain(0.5, 0)], 1, 8, costs)
    assert [step.is_worthwhile([Forecast([0.5], seconds)]) for seconds in (0.4, 0.6)] == [
        True,
        False,
    ]


def test_two_more_guesses_may_pay_where_one_does_not():
    costs = StepCosts()
    for rows, seconds in 3 * [(1, 27), (2, 29), (3, 41), (4, 42)]:
        costs.record(rows, seconds)
    step, steps = Controller([chain(0.9, 1)], 1, 8, costs), [Forecast([0.8], 3), Forecast([0.7], 3)]
    assert [step.is_worthwhile(steps[:count]) for count in (1, 2)] == [False, True]


def share_of_best_rate(cost, acceptance):
    """Over a long run, by the true costs."""

    def tokens(width):
        return sum(acceptance**n for n in range(width + 1))

    costs, widths = StepCosts(), []
    for _ in range(800):
        chosen = (
            Controller([chain(acceptance)], 1, 31, costs).choose() if costs.is_measured(1) else {}
        )
        widths.append(width := sum(map(len, chosen.values())))
        costs.record(1 + width, cost(1 + width))
    best = max(tokens(width) / cost(1 + width) for width in range(21))
    return sum(map(tokens, widths)) / sum(cost(1 + width) for width in widths) / best


def test_a_width_that_met_a_slow_moment_is_tried_again():
    costs, widths = StepCosts(), []
    for rows, seconds in 3 * [(1, 30), (2, 33), (3, 56), (4, 70), (9, 160)]:
        costs.record(rows, seconds)
    for _ in range(200):
        widths.append(sum(map(len, Controller([chain(0.95)], 1, 31, costs).choose().values())))
        rows = 1 + widths[-1]
        costs.record(rows, {1: 30, 2: 33, 3: 40, 4: 43}.get(rows, 12 * rows))
    assert (widths[0], mode(widths[-50:])) == (1, 3)


@pytest.mark.parametrize(("slope", "acceptance"), [(0.6, 0.3), (0.6, 0.5), (0.3, 0.2), (0.3, 0.6)])
def test_trying_again_costs_little(slope, acceptance):
    assert share_of_best_rate(lambda rows: 1 + slope * (rows - 1), acceptance) > 0.98
