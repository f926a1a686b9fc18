"""Seeded simulations of the controller, which hold its constants to their reasons."""

import random
from statistics import mean

import pytest

from stretto.speculation.drafter import Drafter
from stretto.speculation.tree import AcceptanceRate
from tests.support.replay import Replay

# The time of a step by its rows, relative to one row.
MACHINES = {
    "memory-bound CPU": lambda rows: max(1 + (rows - 1) / 25, 0.3 + rows / 5),
    "tiles of four rows": lambda rows: 0.4 + 0.6 * -(-rows // 4),
    "experts": lambda rows: 1 + 0.42 * (rows - 1) ** 0.9,
    "GPU": lambda rows: 1 + (rows - 1) / 100,
    "no gain": lambda rows: rows,
}
DEPTH = 12


class Guesser(Drafter):
    """Always guesses 1, and learns how often that is right."""

    def __init__(self):
        self.rate = AcceptanceRate(0.5)

    def propose(self, controller):
        for draft in controller.drafts:
            node = draft.root
            for _ in range(min(DEPTH, draft.max_depth)):
                node = node.propose(1, self.rate)


def text(acceptance, length=1000):
    draws = random.Random(1)
    return [int(draws.random() < acceptance) for _ in range(length)]


def best_fixed_seconds(answer, cost):
    """The time with the one draft size that is best in hindsight."""

    def seconds(size):
        steps = position = 0
        while position < len(answer):
            position += [*answer[position : position + size], 0].index(0) + 1
            steps += 1
        return steps * cost(1 + size)

    return min(map(seconds, range(DEPTH + 1)))


@pytest.mark.parametrize("acceptance", [0.15, 0.5, 0.85])
@pytest.mark.parametrize("machine", MACHINES)
def test_it_nears_the_best_size_and_never_loses(machine, acceptance, monkeypatch):
    cost = MACHINES[machine]
    answer = text(acceptance)
    replay = Replay(monkeypatch, cost, noise=0.1, drafters=[Guesser()])
    replay.answer([0], answer)
    assert len(answer) * cost(1) / replay.seconds > 0.98
    assert best_fixed_seconds(answer, cost) / replay.seconds > 0.92


class SlowGuesser(Guesser):
    """Takes a tenth of a step, as Python does beside a very small model."""

    def propose(self, controller):
        self.replay.seconds += 0.1
        super().propose(controller)


@pytest.mark.parametrize(("acceptance", "least_speedup"), [(0.02, 0.98), (0.9, 1.3)])
def test_a_drafter_rests_while_it_does_not_earn_its_time(acceptance, least_speedup, monkeypatch):
    guesser = SlowGuesser()
    guesser.replay = Replay(monkeypatch, MACHINES["experts"], noise=0.1, drafters=[guesser])
    guesser.replay.answer([0], text(acceptance))
    assert 1000 / guesser.replay.seconds > least_speedup


def test_draft_sizes_grow_step_by_step_to_the_largest(monkeypatch):
    replay = Replay(monkeypatch, MACHINES["GPU"], drafters=[Guesser()])
    replay.drafters[0].rate.value = 0.95
    assert replay.answer([0], [1] * 60)[:5] == [0, 0, 3, 9, DEPTH]


def test_it_follows_a_change_of_text_and_of_the_machines_speed(monkeypatch):
    cost = MACHINES["experts"]
    replay = Replay(monkeypatch, cost, noise=0.1, drafters=[Guesser()])
    assert mean(replay.answer([0], text(0.05, 400))[-100:]) < 0.1
    replay.cost = lambda rows: 3 * cost(rows)
    assert mean(replay.answer([0], text(0.95, 1200))[-50:]) > 3


@pytest.mark.parametrize(("acceptance", "drafts"), [(0.05, False), (0.9, True)])
def test_beside_a_prefill_only_likely_tokens_are_drafted(acceptance, drafts, monkeypatch):
    replay = Replay(monkeypatch, lambda rows: max(1, rows / 4), drafters=[Guesser()])
    replay.answer([0], text(acceptance, 200))
    drafted = replay.answer([0], text(acceptance, 200), prefill_rows=96)
    assert drafted[0] == 0  # No such step has been timed yet.
    assert any(drafted) == drafts
    assert max(drafted) < DEPTH
