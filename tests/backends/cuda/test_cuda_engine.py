"""Whole models on the CUDA back end, whose PTX runs in the interpreter."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends import registry
from stretto.backends.cuda.backend import CudaBackend
from stretto.base.options import Options
from stretto.base.settings import Settings
from stretto.bench.gate.floors import backend_of
from stretto.cli import stretto as group
from stretto.compat.flags import devices as device_flags
from stretto.engine.prefix_cache import fingerprint
from stretto.engine.request import Request
from stretto.formats.model_file import open_model
from stretto.graph.attention import Rope
from stretto.graph.sampling import SamplingParams
from stretto.loading import load_model
from stretto.models import build_graph
from stretto.planning import gpu_check
from stretto.planning.devices import list_devices
from stretto.planning.fitting import make_plan
from stretto.store.resolve import resolve
from tests.backends.test_interface import StandIn
from tests.support import tiny
from tests.support.cuda.driver import Card, Constant
from tests.support.cuda.installing import installed
from tests.support.cuda.programs import CUDA, program
from tests.support.families import OURS, check, on_back_end
from tests.support.numerics import HALF_ULP, NATIVE
from tests.support.programs import limits_for, run, run_both, span
from tests.support.tiers import exhaustive_except

TOKENS = np.random.default_rng(2).integers(3, 269, 200).tolist()
MOE = tiny.FIXTURES / "granitemoe:F32"
HYBRID = tiny.FIXTURES / "qwen35:F32"


@pytest.fixture
def fake():
    with installed(Card(), Card(name="Second GPU"), check_races=False) as driver:
        yield driver
        assert driver.bytes_held(0) == driver.bytes_held(1) == 0


def loaded(path, **keywords):
    defaults = {"device": "cuda", "threads": 1, "ctx_size": 256, "spec_type": "none"}
    return closing(load_model(path, defaults | keywords))


def generate(model, prompt, count=8, **options):
    sampling = {"max_tokens": count, "temperature": 1.2, "seed": 3, "ignore_eos": True}
    return model.engine.complete(Request(prompt, Options().changed(sampling | options)))


def check_like_the_cpu(model, path):
    """With float weights, the two differ only in how attention rounds to 16 bits."""
    with loaded(path, device="cpu") as cpu:
        expected = cpu.logits(TOKENS[:40])
        actual = model.logits(TOKENS[:40])
        np.testing.assert_allclose(actual, expected, atol=8 * HALF_ULP * abs(expected).max())
        assert generate(model, TOKENS[:9]).tokens == generate(cpu, TOKENS[:9]).tokens


def test_int8_activations_cost_no_more_than_on_the_cpu(fake, model_path):
    graph = build_graph(open_model(model_path), 128)
    limits = limits_for(graph, 128)
    steps = [([span(limits, TOKENS[:72])],)]
    ((on_cpu, exact),) = run_both(graph, limits, NATIVE, steps)
    (ours,) = run(program(graph, limits), steps)
    cost, cpu_cost = (np.std(each["logits"] - exact["logits"]) for each in (ours, on_cpu))
    assert cost < 1.2 * cpu_cost


def test_it_supports_the_ops_of_every_family():
    for path in sorted(tiny.FIXTURES.glob("*/peer.gguf")):
        CUDA.require_support(build_graph(open_model(path), 64))


@pytest.mark.parametrize("name", exhaustive_except(OURS))
def test_every_family(name, fake):
    check(name, on_back_end(name, program))


@pytest.mark.parametrize(
    ("keywords", "names"),
    [
        ({}, ["cuda:0"]),
        ({"device": "cuda:1", "n_gpu_layers": 2}, ["cpu", "cuda:1"]),
        ({"device": "auto", "target_devices": "cuda:1,cuda"}, ["cuda:1", "cuda:0"]),
        (
            {"device": "auto", "target_devices": "cuda:0,cuda:1", "target_split_mode": "tensor"},
            ["cuda:0", "cuda:1"],
        ),
    ],
    ids=str,
)
def test_a_dense_model_whole_and_split(keywords, names, fake, tmp_path):
    path = tiny.write_model(tmp_path, "F32")
    with loaded(path, **keywords) as model:
        assert [stage.device.name for stage in model.plan.stages] == names
        check_like_the_cpu(model, path)


def test_hybrid_experts_come_from_pinned_memory_on_a_second_stream():
    with (
        installed() as fake,
        loaded(MOE, moe_expert_cache_size=3, moe_gpu_miss_fraction=0.5) as model,
    ):
        check_like_the_cpu(model, MOE)
        with loaded(MOE) as resident:
            ours, expected = (generate(each, TOKENS[:40], logprobs=1) for each in (model, resident))
        assert ours.logprobs == expected.logprobs
        assert model.program.traffic.misses > 0
        assert fake.calls["cuMemHostRegister_v2"] == len(model.plan.graph.mixtures)
        assert fake.calls["cuStreamWaitEvent"] > 0
    assert fake.calls["cuMemHostUnregister"] == fake.calls["cuMemHostRegister_v2"]


def test_experts_that_cannot_be_pinned_are_still_uploaded(fake):
    fake.fail("cuMemHostRegister_v2", Constant.CUDA_ERROR_OUT_OF_MEMORY)
    with loaded(MOE, moe_expert_cache_size=3, moe_gpu_miss_fraction=0.5) as model:
        check_like_the_cpu(model, MOE)


@pytest.mark.parametrize(
    "name", exhaustive_except(["dense", "qwen35:F32", "granitemoe:Q8_0"], "dense")
)
def test_the_same_bits_in_any_batch_chunk_or_tree(name, fake, model_path):
    path = model_path if name == "dense" else resolve(tiny.FIXTURES / name)
    graph = build_graph(open_model(path), 128)
    limits = limits_for(graph, 128, sequences=2, tree_rows=6)

    def logits(*spans):
        return running.run(spans)["logits"].copy()

    with closing(program(graph, limits)) as running:
        whole = logits(span(limits, TOKENS[:72]))
        mate = span(limits, [7] * 70, sequence=1)
        assert logits(mate, span(limits, TOKENS[:21]))[70:].tobytes() == whole[:21].tobytes()
        for start, end in ((21, 22), (22, 25), (25, 61)):
            assert (
                logits(span(limits, TOKENS[start:end], start)).tobytes()
                == whole[start:end].tobytes()
            )
        # The path 0, 2, 3, 5 is the text's own, and crosses into a new page.
        tokens = [TOKENS[61], 5, TOKENS[62], TOKENS[63], 6, TOKENS[64]]
        tree = span(limits, tokens, 61, parents=[-1, 0, 0, 2, 1, 3])
        assert logits(tree)[[0, 2, 3, 5]].tobytes() == whole[61:65].tobytes()
        assert logits(mate, tree)[[70, 72, 73, 75]].tobytes() == whole[61:65].tobytes()
        running.commit({1: 5})
        last = span(limits, TOKENS[65:72], 65, wanted={6: SamplingParams()})
        assert logits(last).tobytes() == whole[71].tobytes()


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_batches_bursts_saved_pages_and_drafts_change_no_bit(name, fake, model_path, tmp_path):
    path = model_path if name == "dense" else HYBRID

    def answer(number):
        prompt = TOKENS[:40] + TOKENS[50 + number :][:number]
        return generate(model, prompt, 11 + number, logprobs=1)

    def bits(answers):
        return [[(each.token, each.logprob) for each in done.logprobs] for done in answers]

    with loaded(path, decode_burst=1, decode_overlap=False) as model:
        expected = bits(map(answer, range(2)))
    with loaded(path, kv_cache_dir=tmp_path) as model, ThreadPoolExecutor(2) as clients:
        assert bits(clients.map(answer, range(2))) == expected
    with loaded(
        path, kv_cache_dir=tmp_path, spec_type="auto", model_draft=path, verify_width=4
    ) as model:
        answers = list(map(answer, range(2)))
    assert bits(answers) == expected
    assert answers[0].timings.cache_n == 32
    assert answers[0].timings.draft_n_accepted > 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma4", "qwen3"])
def test_drafters_that_read_the_target(name, fake):
    target, drafter = (tiny.FIXTURES / folder / name / "peer.gguf" for folder in ("", "drafters"))
    with loaded(target, spec_type="auto", model_draft=drafter, verify_width=4) as model:
        assert len(model.programs.on_gpu) == 2
        drafted = generate(model, TOKENS[:9], 30, temperature=0)
    with loaded(target) as model:
        assert drafted.tokens == generate(model, TOKENS[:9], 30, temperature=0).tokens
    assert drafted.timings.draft_n_accepted > 0


def test_what_gives_way_on_a_small_card():
    file = open_model(resolve(MOE))

    def planned(memory):
        with installed(Card(memory=memory)):
            return make_plan(file, Settings(device="cuda", ubatch_size=1))

    whole = planned(1 << 30)
    sizes = range(int(1.4 * whole.on_gpu.total), 0, -whole.on_gpu.total // 25)
    kinds = [(plan.fits, plan.gpu_layers, plan.slots) for plan in map(planned, sizes)]
    assert kinds == sorted(kinds, reverse=True)
    assert kinds[0] == (True, whole.gpu_layers, whole.experts)
    assert any(fits and slots < whole.experts for fits, _, slots in kinds)
    assert any(fits and 0 < layers < whole.gpu_layers for fits, layers, _ in kinds)


def test_the_gate_and_saved_pages_know_the_back_end(fake, model_path):
    settings = Settings(device="cuda")
    assert backend_of(settings.placement) == "cuda"
    file = open_model(model_path)
    plan = make_plan(file, settings)
    stages = [replace(each, device=replace(each.device, page_format="")) for each in plan.stages]
    assert fingerprint(file, plan, settings) != fingerprint(
        file, replace(plan, stages=stages), settings
    )


UNUSABLE = {
    "only CUDA 11.2": {"version": 11020},
    "compute capability 6.1": {"cards": [Card(capability=(6, 1))]},
}


def dry_run(capsys, *arguments):
    group(["serve", "m.gguf", "--dry-run", *arguments], standalone_mode=False)
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("reason", ["driver was not found", *UNUSABLE])
def test_a_card_that_cannot_be_used(reason, model_path, monkeypatch, capsys, caplog):
    def no_library():
        raise OSError("cannot open shared object file")

    caplog.set_level("INFO", "stretto")
    options = dict(UNUSABLE.get(reason, {}))
    with installed(*options.pop("cards", ()), **options), monkeypatch.context() as patch:
        if reason not in UNUSABLE:
            patch.setattr("stretto.backends.cuda.binding.load_library", no_library)
        with pytest.raises(StrettoError, match=reason):
            LLM(model_path, device="cuda")
        patch.setattr(device_flags, "hardware_gpus", lambda: 1)
        assert dry_run(capsys, "-dev", "CUDA0")["device"] == "gpu:0"
    assert reason in caplog.text


def test_the_names_of_cards(fake, model_path, monkeypatch, capsys):
    monkeypatch.setattr(device_flags, "hardware_gpus", lambda: 2)
    assert dry_run(capsys, "-dev", "CUDA1,cuda:0")["target_devices"] == "cuda:1,cuda:0"
    assert dry_run(capsys, "-ts", "1,1")["target_devices"] == "gpu:0,gpu:1"  # CUDA is not named.
    assert "cuda:1 (Second GPU)" in " ".join(list_devices())
    with pytest.raises(StrettoError, match="there is no cuda:2; there is cuda:0"):
        LLM(model_path, device="cuda:2")


def test_too_little_memory(fake, model_path):
    fake.fail("cuMemAlloc_v2", Constant.CUDA_ERROR_OUT_OF_MEMORY, after=5)
    with pytest.raises(StrettoError, match=r"cuda:0 .* is out of memory; lower -ngl"):
        LLM(model_path, device="cuda")


@pytest.fixture
def successor(monkeypatch):
    """A second back end with a hardware GPU, in WebGPU's place."""
    second = StandIn("Second")
    monkeypatch.setattr(registry, "GPU_BACKENDS", (CudaBackend(), second))
    monkeypatch.setattr("stretto.base.machine.may_have_gpu", lambda: True)
    monkeypatch.setattr(gpu_check, "first_sound_gpu", lambda backend: 0)
    return second


def test_auto_does_not_take_a_back_end_that_is_unproven(fake, successor, model_path):
    assert make_plan(open_model(model_path), Settings()).gpu.backend is successor
    assert not fake.calls


def test_a_missing_op_sends_the_model_on(fake, successor, model_path, monkeypatch, caplog):
    monkeypatch.setattr(CudaBackend, "supports", lambda self, op: not isinstance(op, Rope))
    file = open_model(model_path)
    assert make_plan(file, Settings(device="cuda")).gpu.backend is successor
    assert "the CUDA back end has no kernel for Rope" in caplog.text
    assert make_plan(file, Settings(device="cuda:1")).device == "cpu"
    assert "has no GPU for cuda:1" in caplog.text


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ("cuGraphLaunch", Constant.CUDA_ERROR_ILLEGAL_ADDRESS),
        ("cuMemAlloc_v2", Constant.CUDA_ERROR_OUT_OF_MEMORY),
    ],
)
def test_under_auto_the_next_back_end_takes_over(
    call, status, successor, model_path, monkeypatch, caplog
):
    monkeypatch.setattr(CudaBackend, "is_automatic", True)
    with loaded(model_path, device="cpu") as cpu:
        expected = generate(cpu, TOKENS[:9], 30, temperature=0).tokens
    with installed(check_races=False) as fake:
        fake.fail(call, status, after=1)
        with loaded(model_path, device="auto") as model:
            assert generate(model, TOKENS[:9], 30, temperature=0).tokens == expected
            assert model.plan.gpu.backend is successor
    assert "gpu:0 takes over" in caplog.text


@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_fault_on_a_card_that_was_named(is_lasting, model_path, caplog):
    status = Constant.CUDA_ERROR_ILLEGAL_ADDRESS if is_lasting else Constant.CUDA_ERROR_UNKNOWN
    with installed(check_races=False) as fake, loaded(model_path) as model:
        expected = generate(model, TOKENS[:9], 30).tokens
        fake.fail("cuGraphLaunch", status, after=1)
        if is_lasting:
            with pytest.raises(StrettoError, match=r"CUDA_ERROR_ILLEGAL_ADDRESS.*restart Stretto"):
                generate(model, TOKENS[:9], 30)
        else:
            assert generate(model, TOKENS[:9], 30).tokens == expected
            assert model.plan.device == "cuda:0"
    assert "loading it again" in caplog.text


CHILD = """
import os, sys
from stretto.backends.cuda import binding
from stretto.planning import gpu_check
from tests.support.cuda.driver import Card, FakeCuda
fake = FakeCuda([Card(capability=(6, 1)), Card()], check_races=False)
binding.load_library = lambda: {library}
gpu_check.main(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("library", "index", "said"),
    [
        pytest.param("fake", 1, "compute capability 6.1", marks=pytest.mark.exhaustive),
        ("os.abort()", None, "crashed with status"),
    ],
)
def test_the_quick_check_runs_in_another_process(
    library, index, said, monkeypatch, caplog, pytestconfig
):
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setattr(
        gpu_check, "_CHILD_COMMAND", (sys.executable, "-c", CHILD.format(library=library))
    )
    assert gpu_check.first_sound_gpu(CudaBackend()) == index
    assert said in caplog.text
