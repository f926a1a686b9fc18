"""Weights that stay in the file: the expert cache, profiles, lazy tables and the memory plan."""

import errno
import gc
import json
import logging
import os
import shutil
import weakref
from contextlib import closing

import httpx
import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends.cpu.expert_cache import ExpertCache
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.residency import Residency
from stretto.base import machine
from stretto.base.settings import Settings
from stretto.formats.model_file import open_model
from stretto.jit import memory
from stretto.jit.pool import ThreadPool
from stretto.loading import load_model
from stretto.memory import experts
from stretto.memory.experts import ExpertSlots
from stretto.models import build_graph
from stretto.planning.fitting import make_plan
from stretto.store.resolve import resolve
from tests.support.commands import refusal, stretto
from tests.support.numerics import NATIVE
from tests.support.programs import limits_for, span
from tests.support.serving import server
from tests.support.tiny import FIXTURES

MOE, TABLES = FIXTURES / "qwen3moe/peer.gguf", FIXTURES / "gemma4/peer.gguf"
TOKENS = np.random.default_rng(2).integers(3, 269, 90).tolist()


def logits(path, **settings):
    with LLM(path, threads=2, **settings) as llm:
        return llm.logits(TOKENS).tobytes()


@pytest.fixture(params=["workers", "threads"])
def readers(request, monkeypatch):
    monkeypatch.setattr(ExpertCache, "waits_for_reads", request.param == "threads")
    return request.param


@pytest.mark.parametrize("name", ["gpt-oss:Q4_0", "gemma4-moe/peer.gguf", "nemotron-h-moe:Q8_0"])
def test_a_cache_of_any_size_gives_the_same_bits(name, readers, guard_pages):
    expected = logits(FIXTURES / name)
    for slots, rows in [(3, 1), (3, 64), (4, 2)]:
        assert logits(FIXTURES / name, moe_expert_cache_size=slots, ubatch_size=rows) == expected


@pytest.mark.parametrize("mode", ["none", "mmap", "mlock", "dio"])
def test_every_load_mode_gives_the_same_bits(mode):
    assert logits(MOE, load_mode=mode, moe_expert_cache_size=4, ubatch_size=3) == logits(MOE)
    assert logits(TABLES, load_mode=mode, lazy_mode="on", ple_prefetch=True) == logits(TABLES)


def test_a_chunk_reads_each_expert_once_and_a_forecast_reads_ahead(readers):
    with closing(load_model(MOE, {"moe_expert_cache_size": 3})) as model:
        traffic = model.program.traffic
        model.logits(TOKENS[:32])
        needed = sum(np.count_nonzero(uses) for uses in model.program.uses)
        assert (traffic.hits, traffic.misses) == (0, needed)
        assert traffic.bytes_read == needed * 3 * 12 * 32 * 2
        assert traffic.prefetched == (3 if readers == "threads" else 0)


def misses(trace, slots, **kind):
    policy, count = ExpertSlots(slots, kind.pop("prior", [0.0] * 99), **kind), 0
    for expert in trace:
        policy.note({expert: 1}, 1)
        count += len(policy.admit([expert] if expert not in policy.slot_of else []))
    return count


def test_the_policy_outlasts_a_scan_and_follows_a_change(monkeypatch):
    scans = [e for n in range(40) for e in (0, 1, 0, 1, 10 + 2 * n, 11 + 2 * n)]
    assert misses(scans, 3) == 2 + 80
    change = [0, 1] * 10_000 + [2, 3] * 500
    assert misses(change, 3) < 4 * experts.HALF_LIFE
    assert misses(change, 3, prior=[1, 1, 0, 0], adapts=False) == 2 + 1000
    monkeypatch.setattr(experts, "HALF_LIFE", 0.5)
    assert misses(scans, 3) == 4 * 40  # as plain LRU


@pytest.mark.parametrize("change", ["truncated", "overwritten", "overwritten with its old time"])
def test_a_changed_file_fails_requests_and_saves_no_page(change, readers, tmp_path):
    path, pages = shutil.copy(MOE, tmp_path / "model.gguf"), tmp_path / "kv"
    before, experts = path.stat(), open_model(path).tensors["blk.0.ffn_down_exps.weight"]
    with LLM(path, moe_expert_cache_size=3, kv_cache_dir=pages) as llm:
        if change == "truncated":
            os.truncate(path, experts.offset)
        else:
            with path.open("r+b") as file:
                file.seek(experts.offset)
                file.write(bytes(experts.size))
        if "old time" in change:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        for _ in range(2):
            with pytest.raises(StrettoError, match="was changed while the model was in use"):
                llm.generate(list(range(100, 180)), max_tokens=5)
    assert not list(pages.rglob("*.kv"))


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4"])
def test_a_read_error_leaves_the_batch_mates_whole(name, readers, tmp_path, monkeypatch):
    def read_before_row_6(descriptor, buffers, offset):
        if offset >= lazy.slice(6, 1).offset:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset)

    preadv = os.preadv
    path = shutil.copy(FIXTURES / name / "peer.gguf", tmp_path / "model.gguf")
    file = open_model(path)
    graph = build_graph(file, 64)
    limits, lazy = (
        limits_for(graph, 8, 64, sequences=2),
        file.tensors.get("per_layer_token_embd.weight"),
    )
    residency = Residency(slots=4, lazy=frozenset({lazy}))
    with closing(CpuProgram(graph, limits, NATIVE, ThreadPool(2), residency)) as program:
        spared = span(limits, [5])
        expected = program.run([spared])["logits"].tobytes()
        if lazy:
            monkeypatch.setattr(os, "preadv", read_before_row_6)
        else:  # Kernels read the experts, so the file itself must fail.
            os.truncate(path, 0)
        outputs = program.run([spared, span(limits, range(100, 107), sequence=1)])
        assert list(program.failed) == [1]
        assert outputs["logits"][:1].tobytes() == expected


def test_a_deleted_file_is_still_read(readers, tmp_path):
    with LLM(path := shutil.copy(MOE, tmp_path / "model.gguf"), moe_expert_cache_size=3) as llm:
        path.unlink()
        assert llm.logits(TOKENS).tobytes() == logits(MOE)


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    (folder / "text.txt").write_text("\ufeff" + "aaaa" * 80, encoding="utf-8")
    stretto("calibrate", MOE, "--text", folder / "text.txt", "-c", 100, "-o", folder / "p.json")
    return folder / "p.json"


def test_a_profile_fills_the_slots_for_any_file_of_its_model(profile):
    stored = json.loads(profile.read_text())
    assert (stored["expert_profile_version"], stored["tokens"]) == (1, 320)
    np.testing.assert_allclose(np.sum(stored["use"], axis=1), 3, atol=1e-5)
    settings = {"moe_expert_cache_size": 4, "moe_expert_profile": profile}
    with closing(load_model(FIXTURES / "qwen3moe:Q8_0", settings)) as model:
        for layer, use in zip(model.program.cache.layers, stored["use"], strict=True):
            assert set(layer.policy.slot_of) == set(np.argsort(-np.array(use), kind="stable")[:4])
    assert logits(MOE, **settings, moe_profile_adapt=True, ubatch_size=2) == logits(MOE)


def test_a_profile_of_version_1_opens():
    settings = Settings(moe_expert_cache_size=4, moe_expert_profile=FIXTURES / "profile-v1.json")
    assert np.shape(make_plan(open_model(MOE), settings).residency.profile) == (2, 7)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"routers": "0"}, "another model"),
        ({"expert_profile_version": 2}, "newer"),
        ({"use": [[1] * 7, [1] * 6]}, "lacks a number"),
        ({"use": [[1] * 7, [float("nan")] * 7]}, "lacks a number"),
    ],
)
def test_a_wrong_profile_is_refused(change, said, profile, tmp_path):
    (tmp_path / "p").write_text(json.dumps(json.loads(profile.read_text()) | change))
    with pytest.raises(StrettoError, match=said):
        LLM(MOE, moe_expert_profile=tmp_path / "p")


@pytest.mark.slow
def test_mistakes_on_the_command_line(profile, model_path):
    other = FIXTURES / "granitemoe/peer.gguf"
    assert "another model" in refusal("run", other, "Hi", "--moe-expert-profile", profile)
    assert "not one of" in refusal("run", other, "Hi", "--moe-expert-profile", other)
    assert "one token needs 3" in refusal("run", MOE, "Hi", "--moe-expert-cache-size", 2)
    both = ("--moe-expert-cache-size", 4, "--moe-expert-cache-mib", 1)
    assert "not both" in refusal("run", MOE, "Hi", *both)


def test_flags_without_effect_are_announced(model_path, caplog):
    with caplog.at_level(logging.INFO, "stretto"):
        LLM(model_path, expert_top_k=2, load_mode="mmap", ple_prefetch=True).close()
    assert caplog.text.count("has no effect") == 3
    assert "memory plan: weights" in caplog.text


def planned(monkeypatch, available, path=MOE, **settings):
    monkeypatch.setattr(machine, "available_memory", lambda: available)
    return make_plan(open_model(resolve(path)), Settings(ubatch_size=1, **settings))


def test_as_memory_shrinks_tables_and_then_experts_stay_in_the_file(monkeypatch):
    path = FIXTURES / "gpt-oss/peer.gguf"
    whole = planned(monkeypatch, 1 << 30, path)
    assert (whole.slots, whole.residency.lazy) == (5, frozenset())
    sizes = range(int(whole.footprint.total * 1.12), 0, -5000)
    plans = [plan for size in sizes[:40] if (plan := planned(monkeypatch, size, path)).fits]
    kinds = dict.fromkeys((len(plan.residency.lazy), plan.slots) for plan in plans)
    assert list(kinds) == [(0, 5), (1, 5), (1, 4), (1, 3), (1, 2)]


def test_a_plan_that_cannot_fit_says_what_would(monkeypatch):
    least = planned(monkeypatch, 1 << 30, moe_expert_cache_size=3).footprint
    planned(monkeypatch, least.total + 100)
    with pytest.raises(StrettoError, match="--moe-expert-cache-size 3"):
        LLM(MOE, ubatch_size=1, fit=False)
    LLM(MOE, ubatch_size=1).close()
    with pytest.raises(StrettoError, match="no --cache-ram"):
        LLM(MOE, ubatch_size=1, cache_ram=64)
    planned(monkeypatch, least.total // 4)
    with pytest.raises(StrettoError, match=r"smaller model.*at best"):
        LLM(MOE, ubatch_size=1)


def test_the_server_reports_the_traffic():
    with server(MOE, "--moe-expert-cache-size", 4, "--adaptive-experts", "-t", 1) as process:
        asked = {"prompt": "Hello", "n_predict": 30, "seed": 1}
        httpx.post(f"{process.url}/completion", json=asked, timeout=60)
        counts = httpx.get(f"{process.url}/status/json").json()["experts"]
        assert (
            0 < counts["hit_rate"] == 1 - counts["misses"] / (counts["hits"] + counts["misses"]) < 1
        )
        metrics = httpx.get(f"{process.url}/metrics").text
    assert f"stretto_experts_bytes_read_total {float(counts['bytes_read'])}" in metrics


@pytest.mark.parametrize("slots", [0, 4])
def test_closing_a_program_returns_its_memory_while_the_pool_lives_on(slots, monkeypatch):
    mapped, allocate = [], memory._map

    def watched(size):
        array = allocate(size)
        mapped.append((weakref.ref(array.base), size))
        return array

    graph = build_graph(open_model(FIXTURES / "qwen35moe" / "peer.gguf"), 64)
    limits = limits_for(graph, 8, 64)
    step = [span(limits, [5, 6, 7])]
    with closing(ThreadPool(3)) as pool:
        survivor = CpuProgram(graph, limits, NATIVE, pool, Residency(slots=slots))
        expected = survivor.run(step)["logits"].tobytes()
        monkeypatch.setattr(memory, "_map", watched)
        program = CpuProgram(graph, limits, NATIVE, pool, Residency(slots=slots))
        assert program.run(step)["logits"].tobytes() == expected
        weights_and_cache = [
            weakref.ref(a.base) for a in (*program._panels.values(), *program._pages.values())
        ]
        program.close()
        assert weights_and_cache
        assert all(region() is None for region in weights_and_cache)
        del program  # and with it the tables that describe a step
        gc.collect()
        assert [size for region, size in mapped if region() is not None] == []
        assert survivor.run(step)["logits"].tobytes() == expected
