"""The drafter that learns across requests, and the file that primes it."""

import gc
import logging
import random
import tracemalloc

import pytest

from stretto import LLM
from stretto.base.files import cache_folder, read_checked, write_checked
from stretto.bench.priming_prompts import PROMPTS
from stretto.cli.calibrate import calibrate
from stretto.formats.model_file import open_model
from stretto.memory.sequence import Sequence
from stretto.speculation import ngram, priming
from stretto.speculation.counts import MAX_FOLLOWERS, NgramCounts, as_text
from stretto.speculation.ngram import NgramDrafter
from stretto.speculation.speculator import Decoding, Speculator
from tests.support import tiny
from tests.support.commands import refusal
from tests.support.replay import Anywhere, Replay
from tests.support.tiers import slow_except

GREEDY = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}


def novel(seed, length=60):
    """Tokens that never repeat, so that a request's own text predicts none of them."""
    return random.Random(seed).sample(range(10, 200_000), length)


def test_an_answer_is_learned_only_for_its_own_salt(monkeypatch):
    replay = Replay(monkeypatch, verify_width=9)
    secret = novel(0)
    assert len(replay.answer([1], secret, b"a")) == 60
    assert len(replay.answer([1], secret, b"b")) == 60
    assert len(replay.answer([1], secret)) == 60
    assert len(replay.answer([2], secret, b"a")) < 15


def test_counts_predict_phrases_in_a_new_order(monkeypatch):
    phrases = [novel(seed, 4) for seed in range(40)]
    draws = random.Random(0)
    answers = [[t for each in draws.sample(phrases, 20) for t in each] for _ in range(8)]
    steps = {}
    for drafter in ("lookup", "ngram"):
        replay = Replay(monkeypatch, spec_type=drafter, verify_width=4)
        steps[drafter] = [len(replay.answer([1], answer)) for answer in answers][-1]
    assert steps["lookup"] == 80
    assert steps["ngram"] < 50  # Two steps for each phrase are the best that can be had.


def test_a_long_match_tells_apart_what_four_tokens_cannot(monkeypatch):
    shared = novel(0, 6)
    calls = [[*novel(seed, 10), *shared, *novel(100 + seed, 3)] for seed in range(1, 7)]
    replay = Replay(monkeypatch, spec_type="ngram", verify_width=20, ddtree=False)
    for call in calls:
        replay.answer([1], call)
    assert len(replay.answer(calls[0][:10], calls[0][10:])) == 1


def test_a_frequent_follower_outlives_many_rare_ones():
    counts = NgramCounts([1])
    for rare in range(100, 1100):
        counts.add(as_text([1, rare, 1, 2]), 1)
    followers = counts.followers(as_text([1]))
    assert len(followers.listed) <= MAX_FOLLOWERS
    token, count = followers.listed[0]
    assert (token, count / followers.total) == (2, pytest.approx(0.5, abs=0.05))


def test_memory_is_bounded_over_tokens_and_over_salts(monkeypatch):
    monkeypatch.setattr(ngram, "_MAX_CONTEXTS", 600)
    drafter = NgramDrafter()

    def peak(requests):
        tracemalloc.reset_peak()
        for number in requests:
            for salt in (b"", b"%d" % number):
                sequence = Sequence(novel(number, 21), {}, shares=False, cache_salt=salt)
                drafter.observe(sequence, 20)
                drafter.retain([])
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert 1.3 * peak(range(15)) > peak(range(15, 100))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("answer", [[], [2]])
def test_long_salts_with_short_answers_stay_within_the_bound(answer, monkeypatch):
    monkeypatch.setattr(ngram, "_MAX_CONTEXTS", 200)
    replay = Replay(monkeypatch, spec_type="ngram", verify_width=4)
    tracemalloc.start()
    try:
        for number in range(400):
            sequence = Sequence([1], {}, shares=False, cache_salt=b"%5000d" % number)
            replay.speculator.retain([sequence])
            replay.speculator.draft([Decoding(sequence, Anywhere(), 3, is_first_step=True)], [])
            for token in answer:
                sequence.tokens.append(token)
                replay.speculator.observe(sequence, 1)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * 200 * 200  # two generations of contexts, of under 200 bytes each


@pytest.mark.parametrize("name", slow_except(["llama", "qwen35", "gemma4", "deepseek4"], "llama"))
def test_every_token_is_observed_once_and_drafts_go_on_beside_a_prefill(name, monkeypatch):
    model_path = tiny.FIXTURES / name / "peer.gguf"
    observed = {}
    trees_beside_prefill = []
    observe = NgramDrafter.observe
    draft = Speculator.draft

    def recording_observe(self, sequence, count):
        observed.setdefault(sequence, []).extend(sequence.tokens[-count:])
        observe(self, sequence, count)

    def recording_draft(self, batch, prefill):
        trees = draft(self, batch, prefill)
        trees_beside_prefill.extend(trees if prefill else ())
        return trees

    monkeypatch.setattr(NgramDrafter, "observe", recording_observe)
    monkeypatch.setattr(Speculator, "draft", recording_draft)
    prompts = [list(range(269)), list(range(260, 3, -1)) * 3]  # The first has every token.
    with LLM(model_path, ctx_size=1280, spec_type="none") as plain:
        expected = plain.batch(prompts, logprobs=2, **GREEDY)
    with LLM(model_path, ctx_size=1280, verify_width=4) as llm:
        answers = llm.batch(prompts, logprobs=2, **GREEDY)
    assert [each.logprobs for each in answers] == [each.logprobs for each in expected]
    assert sorted(observed.values()) == sorted(each.tokens for each in expected)
    assert trees_beside_prefill


def test_the_accepted_count_tells_nothing_of_another_salts_answer(model_path):
    with LLM(model_path, verify_width=9) as llm:
        options = GREEDY | {"temperature": 5, "top_k": 0, "min_p": 0, "seed": 1}
        accepted = [
            llm.generate("Hi", cache_salt=salt, **options).timings.draft_n_accepted
            for salt in "aba"
        ]
    assert max(accepted[:2]) < 15 < 30 < accepted[2]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cache folder for one test, with the compiled kernels of all."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to((cache_folder() / "kernels").resolve())
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(path, tokens):
    counts = priming.new_counts()
    counts.add(as_text(tokens), 0)
    return counts, priming.write_priming(open_model(path), counts)


def test_stored_counts_are_read_as_they_were(model_path, own_cache):
    draws = random.Random(0)
    # Two of these make a surrogate pair, which must stay two tokens.
    counts, _ = store(model_path, draws.choices([0, 10, 0xD800, 0xDC00, 250_000], k=900))
    primed = priming.read_priming(open_model(model_path))
    assert {context: primed.followers(context) for context in counts.young} == counts.young
    assert (primed.common, primed.followers("x")) == (counts.common, None)


def test_calibration_speeds_up_the_first_answer_and_serving_stores_nothing(
    model_path, own_cache, monkeypatch
):
    monkeypatch.setattr("stretto.bench.priming.MAX_TOKENS", 1)
    monkeypatch.setattr("stretto.bench.priming._ANSWER_TOKENS", 16)

    def first_answer():
        with LLM(model_path, verify_width=9) as llm:
            return llm.chat(PROMPTS[0], max_tokens=16, temperature=0)

    before = first_answer()
    assert [path.name for path in own_cache.iterdir()] == ["kernels"]
    calibrate.main([str(model_path), "--drafts"], standalone_mode=False)
    (path,) = (own_cache / "drafts").iterdir()
    stored = path.read_bytes()
    after = first_answer()
    assert after.tokens == before.tokens
    assert after.timings.draft_n_accepted > before.timings.draft_n_accepted
    assert path.read_bytes() == stored


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("empty", "is damaged"),
        ("cut", "is damaged"),
        ("cut behind a valid checksum", "is damaged"),
        ("another model's", "another model"),
        ("newer", "another release"),
        ("vocabulary", "another vocabulary"),
    ],
)
def test_a_bad_file_is_ignored_with_one_line(fault, said, model_path, own_cache, tmp_path, caplog):
    _, path = store(model_path, range(3, 200))
    data = read_checked(path)
    if fault in ("empty", "cut"):
        path.write_bytes(path.read_bytes()[: 500 if fault == "cut" else 0])
    elif fault == "newer":
        write_checked(path, data.replace(b'"version": 1', b'"version": 2'))
    elif fault == "another model's":
        other = tiny.rewrite(model_path, tmp_path / "other.gguf", {"general.name": "other"})
        store(other, range(3, 200))[1].replace(path)
    elif fault == "vocabulary":
        tokens = {"tokenizer.ggml.tokens": [*tiny.TOKENS[:-1], "zz"]}
        store(tiny.rewrite(model_path, tmp_path / "other.gguf", tokens), range(3, 200))
    else:
        write_checked(path, data[:-400])
    with caplog.at_level(logging.WARNING), LLM(model_path) as llm:
        assert len(llm.generate("Hi", **GREEDY).tokens) == 40
    (line,) = [record.getMessage() for record in caplog.records]
    assert said in line
    assert "calibrate --drafts" in line


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--drafts -o x", "leave out --text and -o"),
        ("--drafts --lora law", "leave out --lora"),
        ("--seconds 5", "only to --drafts"),
        ("", "or else --drafts"),
    ],
)
def test_calibrate_names_a_wrong_mix_of_flags(flags, said, model_path):
    assert said in refusal("calibrate", model_path, *flags.split(), status=2)
