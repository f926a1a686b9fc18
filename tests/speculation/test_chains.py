"""A drafter's later passes: several in one native call, over a shortlist of the vocabulary."""

import math
from contextlib import closing

import numpy as np
import pytest

from stretto import LLM
from stretto.backends.cpu.chains import CpuChains
from stretto.graph.sampling import SamplingParams, Slot
from stretto.graph.step import Span
from stretto.loading import load_model
from stretto.speculation.networks import base, shortlist
from stretto.speculation.networks.chain import ChainDrafter
from tests.support.tiers import slow_except
from tests.support.tiny import FIXTURES

PROMPT = list(range(3, 33))  # The chain crosses a page boundary.
WHOLE = np.ones(9, bool)  # The tiny vocabulary has nine groups.


@pytest.fixture(scope="module")
def program(model_path):
    with closing(load_model(model_path, {"ctx_size": 64, "spec_type": "none"})) as model:
        pages = dict.fromkeys(model.program.page_bytes, (0, 1))
        model.program.run([Span(PROMPT, 0, pages, {})])
        yield model.program


@pytest.fixture(scope="module")
def chains(program):
    with closing(program.open_chains()) as opened:
        yield opened


def spans_for(program, tokens):
    pages = dict.fromkeys(program.page_bytes, (0, 1))
    return [
        Span([token], at, pages, {0: SamplingParams(temperature=0.7, key=at, alternatives=3)})
        for at, token in enumerate(tokens, len(PROMPT))
    ]


def test_a_chain_equals_single_steps_and_stops_where_it_is_unsure(program, chains):
    spans = spans_for(program, [9, 0, 0])
    samples = chains.run(spans, None, WHOLE, [-math.inf] * 2)[0].copy()
    fed = spans_for(program, [9, *samples[:-1, Slot.TOKEN].astype(int).tolist()])
    expected = [program.run([span])["sample"][0].copy() for span in fed]
    np.testing.assert_array_equal(samples, expected)

    totals = np.cumsum(samples[:2, Slot.LOGPROB])
    for steps in (2, 3, 1):
        floors = totals + np.where(np.arange(1, 3) == steps, 0.01, -0.01)
        np.testing.assert_array_equal(chains.run(spans, None, WHOLE, floors)[0], samples[:steps])


def test_only_the_shortlist_is_scored(program, chains):
    groups = np.isin(range(9), (2, 8))  # The last group is not whole.
    (span,) = spans_for(program, [9])
    logits = program.run([span])["logits"][0].copy()
    logits[~np.repeat(groups, 32)[: len(logits)]] = -np.inf
    (sample,), _ = chains.run([span], None, groups, [])
    best = np.argsort(-logits)[:3]
    assert sample[Slot.BEST_TOKENS :][:3].tolist() == best.tolist()
    expected = logits[best] - np.logaddexp.reduce(logits)
    np.testing.assert_allclose(sample[Slot.BEST_LOGPROBS :][:3], expected, atol=1e-5)


@pytest.mark.parametrize("tokens", [[], [9] * 4, [269]])
def test_a_chain_is_checked_before_it_runs(tokens, program, chains):
    with pytest.raises(ValueError, match=r"steps|token"):
        chains.run(spans_for(program, tokens), None, WHOLE, [0.0] * (len(tokens) - 1))


def test_a_requests_own_tokens_join_the_frequent_ones():
    listed = shortlist.Shortlist(100_000)
    listed.groups_for([5, 64_000])
    groups = listed.groups_for([5, 64_000, 99_999, 100_500])
    assert np.flatnonzero(groups).tolist() == [*range(512), 2000, 3124]


DRAFTERS = {
    "llama": "llama/peer.gguf",
    "gemma3": "gemma3/peer.gguf",  # with sliding windows
    "qwen35": "drafters/qwen35/peer.gguf",  # an MTP head
    "glm4moe": "drafters/glm4moe/peer.gguf",  # an MTP head with experts
    "gemma4": "drafters/gemma4/peer.gguf",  # an assistant
}


@pytest.mark.parametrize("name", slow_except(DRAFTERS, "llama", "qwen35"))
def test_drafts_are_the_same_in_chains(name, monkeypatch):
    def drafted():
        found = []
        monkeypatch.setattr(
            ChainDrafter,
            "_add_level",
            lambda self, draft, new: found.append(new) or add_level(self, draft, new),
        )
        settings = {"model_draft": FIXTURES / DRAFTERS[name], "verify_width": 8, "ctx_size": 128}
        with LLM(FIXTURES / name / "peer.gguf", **settings) as llm:
            return llm.generate(PROMPT, max_tokens=50, seed=1, ignore_eos=True).tokens, found

    add_level = ChainDrafter._add_level
    expected = drafted()
    calls = []
    run = CpuChains.run
    monkeypatch.setattr(CpuChains, "run", lambda *given: calls.append(1) or run(*given))
    monkeypatch.setattr(base, "FREQUENT_TOKENS", 0)  # Only the drafter's test for a large one.
    assert drafted() == expected
    assert calls
