"""What a request reuses from earlier ones, in memory and from disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from stretto import LLM
from stretto.engine.request import Request
from tests.support import tiny

PROMPT = list(range(50, 250))
ASKED = {"max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}


def cached(llm, prompt=PROMPT):
    return llm.generate(prompt, **ASKED).timings.cache_n


def restarted(path, folder, prompt=PROMPT, **settings):
    with LLM(path, kv_cache_dir=folder, **settings) as llm:
        done = llm.generate(prompt, **ASKED)
    return done.timings.cache_n, done.logprobs


@pytest.mark.parametrize("kind", ["model_path", "windowed_path"])
def test_prefixes_outlive_the_process_and_damage_costs_only_time(kind, request, tmp_path):
    path = request.getfixturevalue(kind)
    cold, expected = restarted(path, tmp_path)
    assert (cold, restarted(path, tmp_path)) == (0, (192, expected))
    assert restarted(path, tmp_path, [*PROMPT[:100], 7])[0] == 96
    for file in tmp_path.glob("*/*.kv"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert restarted(path, tmp_path) == (0, expected)
    assert restarted(path, tmp_path) == (192, expected)


QUANTISED = {"cache_type_k": "q8_0", "cache_type_v": "q8_0", "ctx_size": 256}


@pytest.mark.parametrize(
    ("name", "length", "settings"),
    [
        ("llama", 40, {}),
        ("llama", 135, QUANTISED),
        ("llama", 70, {"fa_window": 50}),
        ("gpt-oss", 40, {}),
        ("qwen35moe", 40, {}),
        ("deepseek4", 70, {}),
    ],
    ids=["full", "quantised", "pinned", "windowed", "recurrent", "compressed"],
)
def test_pages_of_the_first_release_are_read_and_give_the_same_bits(
    name, length, settings, tmp_path
):
    path = shutil.copy(tiny.FIXTURES / name / "peer.gguf", tmp_path)
    os.utime(path, (10**9, 10**9))  # as it was when the pages were saved
    shutil.copytree(tiny.FIXTURES / "pages-v1", tmp_path / "old")
    prompt = list(range(3, 3 + length))
    old, new = (
        restarted(path, tmp_path / folder, prompt, cpu_target="generic", **settings)
        for folder in ("old", "new")
    )
    assert (old[0], new[0], old[1]) == (length // 32 * 32, 0, new[1])


def test_saved_prefixes_belong_to_one_model_and_target(model_path, tmp_path):
    restarted(model_path, tmp_path / "kv")
    assert restarted(tiny.write_model(tmp_path, seed=1), tmp_path / "kv")[0] == 0
    assert restarted(model_path, tmp_path / "kv", cpu_target="generic")[0] == 0
    assert restarted(model_path, tmp_path / "kv", threads=1, ubatch_size=5)[0] == 192


def test_the_disk_budget_keeps_the_start_of_a_prompt(model_path, tmp_path):
    long = [*PROMPT * 15, 7]
    restarted(model_path, tmp_path, long, kv_cache_budget=1, ctx_size=4096)
    files = list(tmp_path.glob("*/*.kv"))
    assert 0.9 < sum(file.stat().st_size for file in files) / 2**20 <= 1
    assert restarted(model_path, tmp_path, long, kv_cache_budget=1, ctx_size=4096)[0] == 32 * len(
        files
    )


@pytest.mark.parametrize(
    ("settings", "repeated", "after_another"),
    [
        ({}, 199, 199),
        ({"prefill_cache_slots": 0}, 192, 192),
        ({"prefill_cache_slots": 1}, 199, 192),
        ({"prefix_cache_slots": 1}, 199, 0),
        ({"prefix_cache_slots": 0}, 0, 0),
        ({"cache_ram": 0}, 0, 0),
        ({"ctx_checkpoints": 0}, 0, 0),
        ({"ctx_size": 224}, 199, 0),
    ],
)
def test_what_each_cache_setting_keeps(windowed_path, settings, repeated, after_another):
    with LLM(windowed_path, **settings) as llm:
        first, second = (llm.generate(PROMPT, **ASKED) for _ in range(2))
        assert (second.timings.cache_n, second.logprobs) == (repeated, first.logprobs)
        cached(llm, PROMPT[::-1])
        assert cached(llm) == after_another


def test_cache_ram_adds_room_beyond_the_context(model_path):
    with LLM(model_path, ctx_size=224, cache_ram=1) as llm:
        assert [cached(llm, prompt) for prompt in (PROMPT, PROMPT[::-1], PROMPT)] == [0, 0, 199]


def test_a_long_answer_does_not_push_out_the_prompts_checkpoint(windowed_path):
    with LLM(windowed_path, parallel=1, ubatch_size=32, ctx_checkpoints=1) as llm:
        llm.generate(PROMPT, max_tokens=700, ignore_eos=True)
        assert cached(llm, [*PROMPT, 7, 8]) == 192


def salted(llm, salt, prompt=PROMPT[:100]):
    model = llm._model
    done = model.engine.complete(Request(prompt, model.defaults.changed(ASKED), cache_salt=salt))
    return done.timings.cache_n, done.logprobs


@pytest.mark.parametrize(
    ("name", "settings", "in_memory"),
    [("llama", {}, 99), ("gpt-oss", {}, 99), ("qwen35moe", {}, 96), ("llama", QUANTISED, 99)],
    ids=["full", "windowed", "recurrent", "quantised"],
)
def test_only_equal_salts_share_a_cache(name, settings, in_memory, tmp_path):
    path = tiny.FIXTURES / name / "peer.gguf"
    settings = settings | {"ctx_size": 2048, "kv_cache_dir": tmp_path}
    salts = [b"", b"a secret salt", b"a secret salt" + 100 * b"\0"]
    with LLM(path, **settings) as llm:
        cold = [salted(llm, salt) for salt in salts]
        expected = cold[0][1]
        assert cold == [(0, expected)] * 3
        assert [salted(llm, salt) for salt in salts] == [(in_memory, expected)] * 3
    with LLM(path, **settings) as llm:
        assert salted(llm, b"another") == (0, expected)
        assert [salted(llm, salt) for salt in salts] == [(96, expected)] * 3
    for file in tmp_path.glob("*/*"):
        assert b"secret".hex() not in str(file)
        assert b"secret" not in file.read_bytes()


def test_the_last_page_of_a_whole_prompt_is_kept_for_its_salt_alone(llm):
    assert [salted(llm, salt, PROMPT[:20])[0] for salt in (b"a", b"b", b"a")] == [0, 0, 19]


def test_requests_that_arrive_together_share_only_with_their_salt(model_path):
    with LLM(model_path) as llm, ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda salt: salted(llm, salt)[0], [b"a", b"b", b"a", b"c"]))
    assert (counts[1], counts[3], min(counts[0], counts[2])) == (0, 0, 0)
    assert max(counts[0], counts[2]) >= 96


def test_a_drafter_reuses_its_pages_only_for_their_salt(monkeypatch):
    path = tiny.FIXTURES / "llama/peer.gguf"
    with LLM(path, model_draft=path, spec_type="draft-simple", verify_width=4, ctx_size=512) as llm:
        drafter, starts, firsts = llm._model.programs.drafter, [], []
        run = drafter.run

        def recorded(step, inputs=None):
            starts.extend(span.start for span in step)
            return run(step, inputs)

        monkeypatch.setattr(drafter, "run", recorded)
        for ending, salt in enumerate((b"a", b"b", b"a")):
            starts.clear()
            salted(llm, salt, [*PROMPT[:100], ending, 7])
            firsts.append(min(starts))
    assert firsts == [0, 0, 96]
