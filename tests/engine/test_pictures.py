"""Pictures in the engine: cached pages, steps that cannot cut them, and every kind of device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stretto import StrettoError
from stretto.engine import pictures as engine_pictures
from stretto.graph.step import PAGE
from stretto.images.decoding import Picture
from stretto.runtime.vision import Vision
from tests.support import gpus
from tests.support.cuda.installing import installed
from tests.support.pictures import (
    ask,
    check_answer,
    conversation,
    drawn,
    load,
    text_part,
    url_part,
)

# One has pictures that are never cut, and sliding windows. The other has M-RoPE and DeepStack.
BOTH = pytest.mark.parametrize("name", ["gemma3", "qwen3vl"])


@pytest.fixture
def encoded(monkeypatch):
    """The tiles that the tower has been asked for."""
    tiles = []
    encode = Vision._encode

    def counted(self, picture, layout, tile):
        tiles.append(tile)
        return encode(self, picture, layout, tile)

    monkeypatch.setattr(Vision, "_encode", counted)
    return tiles


def bits(answer):
    return answer.tokens, answer.logprobs


def about(picture, text="What is it?"):
    return [{"role": "user", "content": [url_part(picture), text_part(text)]}]


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "smolvlm", "qwen35"])
def test_a_second_question_reuses_the_pages_and_keeps_its_bits(name, encoded):
    with load(name) as llm:
        first = ask(llm)
        tiles = len(encoded)
        longer = [*conversation(), first.message, {"role": "user", "content": "Why?"}]
        second = ask(llm, longer)
        assert len(encoded) == tiles
        assert second.timings.cache_n >= first.usage.prompt_tokens - 2 * PAGE
        assert bits(second) == bits(ask(llm, longer, cache_prompt=False))
        assert len(encoded) == 2 * tiles


@BOTH
def test_another_picture_or_salt_reuses_nothing(name, encoded):
    picture = drawn(30, 30)
    other = picture.copy()
    other.paste("red", (0, 24, 30, 30))  # In Gemma, even its first rows depend on these.
    with load(name) as llm:
        first = ask(llm, about(picture))
        second = ask(llm, about(other))
        salted = ask(llm, about(picture), cache_salt="theirs")
        assert ask(llm, about(picture)).timings.cache_n == first.usage.prompt_tokens - 1
    assert (second.timings.cache_n, salted.timings.cache_n, len(encoded)) == (0, 0, 3)
    assert bits(salted) == bits(first) != bits(second)


def test_saved_pages_spare_the_tower_after_a_restart(tmp_path):
    asked = about(drawn(30, 30), "What is it? " * 6)
    with load("qwen3vl", kv_cache_dir=tmp_path) as llm:
        first = ask(llm, asked)
    with load("qwen3vl", kv_cache_dir=tmp_path) as llm:
        assert bits(ask(llm, asked)) == bits(first)
        assert not llm._chat.model.vision.is_loaded
    with load("qwen3vl", kv_cache_dir=tmp_path, image_min_tokens=4, image_max_tokens=25) as llm:
        assert ask(llm, asked).timings.cache_n == 0


@BOTH
def test_chunks_neighbours_drafts_and_stages_change_no_bit(name, monkeypatch):
    monkeypatch.setattr(engine_pictures, "SLICE_SECONDS", 1e-4)
    long = {"max_tokens": 40}
    with load(name, spec_type="none") as llm:
        alone = ask(llm, **long)
        text = ask(llm, "Hello", **long)
    drafting = {"spec_type": "lookup", "verify_width": 4}
    for keywords in (drafting, {"target_devices": "cpu,cpu", "batch_size": 100}):
        with load(name, ubatch_size=8, **keywords) as llm, ThreadPoolExecutor(4) as threads:
            prompts = ("Hello", None, None, "Hello")
            asked = [threads.submit(ask, llm, each, cache_prompt=False, **long) for each in prompts]
            answers = [each.result() for each in asked]
        assert list(map(bits, answers)) == list(map(bits, (text, alone, alone, text)))
        assert keywords is not drafting or answers[1].timings.draft_n


@BOTH
def test_a_tower_changes_no_bit_of_text(name):
    with load(name) as seeing, load(name, no_mmproj=True) as blind:
        assert bits(ask(seeing, "Hello")) == bits(ask(blind, "Hello"))
        with pytest.raises(StrettoError, match="reads only text"):
            ask(blind)


def test_text_is_answered_while_a_picture_is_being_resized(monkeypatch):
    has_begun = threading.Event()
    may_end = threading.Event()
    resized = Picture.resized

    def slowly(*arguments):
        has_begun.set()
        assert may_end.wait(60)
        return resized(*arguments)

    monkeypatch.setattr(Picture, "resized", slowly)
    with load("gemma3") as llm, ThreadPoolExecutor(1) as thread:
        seeing = thread.submit(ask, llm, about(drawn(30, 30)))
        assert has_begun.wait(60)
        assert ask(llm, "Hello").tokens
        may_end.set()
        assert seeing.result().tokens


def test_a_failure_of_the_tower_fails_only_its_request(monkeypatch):
    with load("gemma3") as llm:
        with monkeypatch.context() as patch:
            patch.setattr("stretto.images.decoding.Picture.resized", lambda *arguments: 1 / 0)
            with pytest.raises(StrettoError, match="a picture could not be encoded"):
                ask(llm)
        check_answer("gemma3", ask(llm))


@BOTH
@pytest.mark.slow
def test_tensor_parallel_shards_take_pictures(name):
    with load(name, target_devices="cpu,cpu", target_split_mode="tensor") as llm:
        check_answer(name, ask(llm))


@BOTH
@pytest.mark.gpu
def test_webgpu_takes_pictures(name):
    gpus.adapter()
    with load(name, device="gpu", spec_type="none") as llm:
        assert llm._chat.model.plan.gpu_layers
        check_answer(name, ask(llm))


@BOTH
@pytest.mark.slow
def test_cuda_takes_pictures(name):
    with installed(), load(name, device="cuda", spec_type="none") as llm:
        assert llm._chat.model.plan.gpu.backend.name == "CUDA"
        check_answer(name, ask(llm))
