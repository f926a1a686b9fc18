"""Tokenizing takes linear work, stops at a limit or on request, and is exact for long words."""

import random
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import StrettoError, load_tokenizer
from stretto.base import pacing
from stretto.text import literals, merging, unicode
from stretto.text.sandbox import Template


def in_windows(symbols, rank):
    parts = []
    for taken_back, more in merging.merge_in_windows(symbols, rank):
        parts[len(parts) - taken_back :] = more
    return parts


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.text("ab", max_size=300), st.integers(1, 40))
def test_merging_in_windows_equals_merging_the_whole_word(seed, word, window):
    """Ranks are random, so a late symbol can change merges far to its left."""

    def rank(left, right):
        draw = random.Random(f"{seed} {left} {right}")
        return draw.randrange(6) if draw.random() < 0.7 and len(left + right) < 12 else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merging, "WINDOW", window)
        patch.setattr(merging, "_OVERLAP", 1)
        assert in_windows(word, rank) == merging.merge(word, rank)


def test_a_run_of_one_letter_is_merged_once_and_then_reused():
    ranked = []

    def rank(left, right):
        ranked.append(left)
        return len(left) if left == right and len(left) < 8 else None

    assert in_windows("a" * 400_001, rank) == ["a" * 8] * 50_000 + ["a"]
    assert len(ranked) < 20 * merging.WINDOW


@pytest.fixture(scope="module")
def tokenizer(model_path):
    return load_tokenizer(model_path)


@pytest.mark.parametrize("unit", ["l", "the ", "<|im_end|>", "<", "é", "1", " ", "\n"])
def test_encoding_stops_soon_after_its_limit_with_the_texts_first_ids(tokenizer, unit):
    ids = tokenizer.encode(unit * 200_000, limit=1000)
    assert 1000 < len(ids) < 1000 + 3 * merging.WINDOW
    assert ids[:1000] == tokenizer.encode(unit * 3000)[:1000]


@pytest.mark.parametrize("unit", ["l", "the ", "<|im_end|>", "<"])
def test_a_pause_can_end_encoding(tokenizer, unit):
    pacer = pacing.Pacer(pacing.Throttle(lambda: False))
    calls = []

    def pause():
        calls.append(None)
        if len(calls) == 10:
            pacer.cancel()
        pacer.pause()

    with pytest.raises(StrettoError, match="the client has left"):
        tokenizer.encode(unit * 200_000, pause=pause)
    assert len(calls) == 10


def test_slow_work_waits_only_while_the_engine_runs_and_its_savings_are_spent(monkeypatch):
    monkeypatch.setattr(pacing.time, "monotonic", lambda: 0.0)
    assert pacing.Throttle(lambda: False).charge(100) == 0
    throttle = pacing.Throttle(lambda: True)
    assert throttle.charge(pacing.SAVED_SECONDS) == 0
    assert throttle.charge(1) == 1 / pacing.SHARE_OF_A_CORE


def test_half_a_surrogate_pair_is_the_replacement_character(tokenizer):
    assert tokenizer.decode(tokenizer.encode("a\ud83cb\ud83c\udf89")) == "a\ufffdb🎉"


def test_a_job_that_could_not_pause_pays_for_that_alone(monkeypatch):
    monkeypatch.setattr(pacing.time, "monotonic", lambda: 0.0)
    throttle = pacing.Throttle(lambda: True)
    assert throttle.charge(3) == (3 - pacing.SAVED_SECONDS) / pacing.SHARE_OF_A_CORE
    assert throttle.charge(pacing.SLICE_SECONDS) < 0.2


def test_a_pause_can_end_a_template():
    pacer = pacing.Pacer(pacing.Throttle(lambda: False))
    pacer.cancel()
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(StrettoError, match="the client has left"):
        Template(endless, "a template").render({}, pacer.pause)


# Marks of several classes, of class 0, and some that decompose or compose, with a few letters.
MARKS = "\u0301\u0316\u0323\u0308\u0344\u0345\u0f73\u0f71\u0f72\u09c7\u09be\u034f\u05b0"


@given(st.lists(st.tuples(st.sampled_from("ae\u1e69\u03b1 "), st.text(MARKS, max_size=9))))
def test_nfc_equals_the_standard_librarys(words):
    text = "".join(letter + marks * 30 for letter, marks in words)
    assert unicode.nfc(text) == unicodedata.normalize("NFC", text)


def test_a_million_unsorted_marks_are_normalised():
    """Sorting them by insertion would take a quarter of an hour."""
    half = 500_000
    expected = "x" + "\u0316" * half + "\u0301" * half
    assert unicode.nfc("x" + "\u0301\u0316" * half) == expected


@given(st.sets(st.text("<|a]^-", min_size=1, max_size=11), max_size=6), st.data())
def test_every_spelling_is_found_wherever_a_window_ends(spellings, data):
    text = "".join(data.draw(st.lists(st.sampled_from([*sorted(spellings), *"<|a"]), max_size=9)))
    expected = []
    for start in range(len(text)):
        found = [each for each in spellings if text.startswith(each, start)]
        if found:
            expected.append((start, max(found, key=len)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(literals, "_SEARCH_WINDOW", data.draw(st.integers(1, 12)))
        assert list(literals.Spellings(spellings).find_all(text)) == expected


@pytest.mark.parametrize("unit", ["<", "<|", "<|im"])
def test_a_run_of_beginnings_has_no_place_to_look_at(unit):
    assert not literals._candidates(["<|im_end|>", "<|im_start|>", "<s>"]).search(unit * 100)
