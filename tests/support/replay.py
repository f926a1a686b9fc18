"""Replaying known answers through a real speculator, with a made-up clock in place of a model."""

import random
from types import SimpleNamespace

from stretto.base.settings import Settings
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Limits, Span
from stretto.memory.sequence import Sequence
from stretto.speculation import controller
from stretto.speculation.speculator import Decoding, Speculator, accepted_path, choose_drafters

LIMITS = Limits(rows=512, logits_rows=32, context=100_000, pages={}, tree_rows=32)


class Anywhere:
    """A cursor that allows every token."""

    params = SamplingParams()

    def after(self, token):
        return self


class Replay:
    """`cost` gives the seconds of a step by its rows, and `noise` their relative spread."""

    def __init__(self, monkeypatch, cost=lambda rows: 1, noise=0, drafters=None, **settings):
        speculation = Settings(**settings).speculation
        self.drafters = drafters or choose_drafters(speculation, None)
        self.speculator = Speculator(self.drafters, LIMITS, LIMITS.rows, speculation)
        self.cost = cost
        self.noise = noise
        self.random = random.Random(0)
        self.seconds = 0.0
        monkeypatch.setattr(controller, "time", SimpleNamespace(perf_counter=lambda: self.seconds))

    def answer(self, prompt, answer, salt=b"", prefill_rows=0):
        """Return the number of draft tokens in each step."""
        speculator = self.speculator
        sequence = Sequence(list(prompt), {}, shares=False, cache_salt=salt)
        whole = [*prompt, *answer]
        prefill = [Span([0] * prefill_rows, 0, {}, {})] if prefill_rows else []
        speculator.retain([sequence])
        drafted = []
        while (length := len(sequence.tokens)) < len(whole):
            sequence.num_computed_tokens = length - 1
            decoding = Decoding(sequence, Anywhere(), len(whole) - length - 1, not drafted)
            tree = speculator.draft([decoding], prefill).get(sequence)
            count = 1
            if tree:
                count = len(accepted_path(tree, [whole[at + 1] for at in tree.positions()]))
            drafted.append(len(tree.tokens) - 1 if tree else 0)
            rows = prefill_rows + 1 + drafted[-1]
            seconds = self.cost(rows) * self.random.uniform(1 - self.noise, 1 + self.noise)
            self.seconds += seconds
            sequence.tokens += whole[length : length + count]
            speculator.learn(rows, seconds, has_prefill=bool(prefill))
            speculator.observe(sequence, count)
        return drafted
