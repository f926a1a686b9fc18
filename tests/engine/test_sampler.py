"""Samplers through the Python API: what they change, and what never changes them."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from stretto import LLM, StrettoError
from stretto.backends.layout.sampling import Param, sampling_table
from stretto.base.logit_bias import MAX_BIASED_TOKENS
from stretto.base.options import Options
from stretto.formats.metadata import Metadata
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.runtime.sampling_defaults import recommended_options
from tests.support.tiny import FIXTURES

MODEL = FIXTURES / "qwen3/peer.gguf"
PROMPT = [100, 101, 102, 103] * 5
# Few tokens can win, so sequences repeat.
BASE = {"logit_bias": dict.fromkeys(range(100, 105), 9), "max_tokens": 60, "seed": 1, "top_k": 0}
SAMPLERS = [
    {"dry_multiplier": 2, "dry_penalty_last_n": -1},
    {"xtc_probability": 0.5},
    {"typical_p": 0.4},
    {"top_n_sigma": 0.3},
    {"samplers": "tkp", "temperature": 0.3, "top_p": 0.6},
    {"dry_multiplier": 1, "repeat_penalty": 1.1, "xtc_probability": 0.5, "typical_p": 0.9},
]


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, spec_type="none", ctx_size=1024) as model:
        yield model


def tokens(model, **options):
    return model.generate(PROMPT, **BASE | options).tokens


def test_the_same_tokens_alone_in_a_batch_and_under_drafts(llm):
    alone = [tokens(llm, **options) for options in SAMPLERS]
    assert len({*map(tuple, alone), tuple(tokens(llm))}) == len(SAMPLERS) + 1
    with ThreadPoolExecutor(len(SAMPLERS)) as clients:
        assert list(clients.map(lambda options: tokens(llm, **options), SAMPLERS)) == alone
    with LLM(MODEL, model_draft=MODEL, verify_width=8, ctx_size=1024) as drafting:
        for options, expected in zip(SAMPLERS, alone, strict=True):
            done = drafting.generate(PROMPT, **BASE | options)
            assert done.tokens == expected
            assert done.timings["draft_n_accepted"] > 10


@pytest.mark.parametrize(
    "off",
    [
        {"typical_p": 1.5, "top_n_sigma": 0, "xtc_probability": -1, "min_keep": 1},
        {"xtc_probability": 1, "xtc_threshold": 0.51},
        {"dry_multiplier": 5, "dry_penalty_last_n": 0},
        {"dry_multiplier": 5, "typical_p": 0.1, "repeat_penalty": 3, "samplers": "kpmt"},
        {"samplers": ["xtc", "top_p", "dry", "tfs_z", "min_p", "penalties", "temp", "adaptive_p"]},
    ],
)
def test_samplers_that_are_off_change_nothing(llm, off):
    assert tokens(llm, **off) == tokens(llm)


def test_dry_ends_a_loop(llm):
    looping = {"logit_bias": {100: 30}, "temperature": 0, "max_tokens": 20}
    assert set(tokens(llm, **looping)) == {100}
    assert len(set(tokens(llm, **looping, dry_multiplier=1))) > 1
    assert set(tokens(llm, **looping, dry_multiplier=1, dry_sequence_breakers=["a"])) == {100}


def test_penalties_keep_biases_and_bans(llm):
    biases = {100: False, 101: 99}
    assert set(tokens(llm, logit_bias=biases, repeat_penalty=1.1, presence_penalty=1)) == {101}


def test_choices_share_one_copy_of_their_biases():
    first = Options(logit_bias=dict.fromkeys(range(1000), 1.0))
    choices = [first.changed({"seed": seed}) for seed in range(128)]
    step = [Span([0], 0, {}, {0: SamplingParams(logit_bias=each.biases)}) for each in choices]
    assert len(sampling_table(step, 1000)) == 128 * len(Param) + 3 * 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": [(0, 1)] * (MAX_BIASED_TOKENS + 1)}, "at most 262144"),
        ({"logit_bias": {1: math.nan}}, "takes biases from"),
        ({"logit_bias": {-1: 1}}, "takes token ids"),
        ({"logit_bias": {1.5: 1}}, "must map"),
        ({"logit_bias": {1: True}}, "must map"),
        ({"dry_sequence_breakers": ["a"] * 65}, "at most 64 strings"),
        ({"dry_sequence_breakers": ["\ud83c"]}, "Unicode"),
        ({"samplers": "kpk"}, "top_k twice"),
        ({"samplers": [1]}, "names of samplers"),
        ({"samplers": "kd", "dry_multiplier": 1}, "top_k before dry"),
        ({"samplers": "de", "dry_multiplier": 1, "repeat_penalty": 2}, "dry before penalties"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(StrettoError, match=message):
        Options(**options)


def test_a_file_recommends_samplers():
    keys = {"xtc_probability": 0.5, "penalty_last_n": 9, "sequence": "xtc;top_k;temperature"}
    values = {f"general.sampling.{key}": value for key, value in keys.items()}
    options = recommended_options(Metadata("a file", values))
    assert options.active_samplers == ["xtc", "top_k", "temperature"]
    assert options.repeat_last_n == 9
