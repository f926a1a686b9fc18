"""The engine on a GPU. Without a real one, counts stand in for speed."""

import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.backends.gpu import diagnostics
from stretto.backends.webgpu import adapters
from stretto.backends.webgpu.device import GpuContext
from stretto.backends.webgpu.kernels.functions import repeated
from stretto.base.options import Options
from stretto.base.settings import Settings
from stretto.engine.request import Request
from stretto.formats.model_file import open_model
from stretto.graph.cache_kinds import FULL
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Span
from stretto.loading import load_model
from stretto.planning import devices, gpu_check
from stretto.planning.fitting import make_plan
from stretto.speculation.speculator import Speculator
from stretto.store.resolve import resolve
from tests.support import gpus, tiny
from tests.support.commands import gpu_command, refusal, stretto

pytestmark = pytest.mark.gpu

TOKENS = np.random.default_rng(2).integers(3, 269, 200).tolist()
MOE = tiny.FIXTURES / "granitemoe:F32"
SAMPLING = {"temperature": 1.2, "seed": 3, "ignore_eos": True}


@pytest.fixture(autouse=True)
def one_driver(monkeypatch):
    """Each `GpuContext` is new, but all have the same handle and so the same compiled shaders."""
    shared, begin = gpus.device(), GpuContext.__init__

    def sharing(self, adapter):
        with monkeypatch.context() as patch:
            patch.setattr(
                type(adapter.handle), "request_device_sync", lambda *_, **__: shared.handle
            )
            begin(self, adapter)
        self._pipelines, self._layouts = shared._pipelines, shared._layouts

    monkeypatch.setattr(GpuContext, "__init__", sharing)


@pytest.fixture(scope="module")
def path(tmp_path_factory, private_folders):
    return tiny.write_model(tmp_path_factory.mktemp("model"), "F32")


def on_gpu(path, **keywords):
    return closing(
        load_model(
            path, {"device": "gpu", "threads": 2, "ctx_size": 256, "spec_type": "none", **keywords}
        )
    )


def generate(model, prompt, count=12, **options):
    options = Options().changed({"max_tokens": count, **SAMPLING, **options})
    return model.engine.complete(Request(prompt, options))


def check_like_the_cpu(model, path, prompt=TOKENS[:40]):
    with on_gpu(path, device="cpu") as cpu:
        expected = cpu.logits(prompt)
        # Products in tiles round their operands to f16.
        np.testing.assert_allclose(model.logits(prompt), expected, atol=2**-7 * abs(expected).max())
        assert generate(model, prompt[:9]).tokens == generate(cpu, prompt[:9]).tokens


@pytest.mark.parametrize(
    ("keywords", "sides"),
    [
        ({}, [True]),
        ({"n_gpu_layers": 2}, [False, True]),
        ({"backend_sampling": False, "lazy_mode": "on"}, [False, True, False]),
    ],
    ids=str,
)
def test_whole_and_split(keywords, sides, path):
    with on_gpu(path, **keywords) as model:
        assert [stage.device.is_gpu for stage in model.plan.stages] == sides
        assert model.plan.gpu_layers == keywords.get("n_gpu_layers", 3)
        check_like_the_cpu(model, path)


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_as_one_of_two_shards(mode, path):
    with on_gpu(path, device="auto", target_devices="gpu:0,cpu", target_split_mode=mode) as model:
        assert [stage.device.name for stage in model.plan.stages] == ["gpu:0", "cpu"]
        check_like_the_cpu(model, path)


def test_layers_that_share_a_cache_stay_together():
    file = open_model(resolve(tiny.FIXTURES / "gemma4:F32"))
    plans = [make_plan(file, Settings(device="gpu", n_gpu_layers=n)) for n in range(1, 9)]
    assert any(plan.gpu_layers < n < plan.layers for n, plan in enumerate(plans, 1))
    for plan in plans:
        assert sum(len(stage.graph.caches) for stage in plan.stages) == len(plan.graph.caches)


@pytest.mark.parametrize("fraction", [0, 0.17, 1])
def test_hybrid_experts(fraction):
    with on_gpu(MOE, moe_expert_cache_size=3, moe_gpu_miss_fraction=fraction) as model:
        check_like_the_cpu(model, MOE, TOKENS[:70])
        traffic, size = model.program.traffic, model.plan.on_gpu.slot_bytes / 2
        before = replace(traffic)
        generate(model, TOKENS[:1], 40)
        misses, uploads = (
            traffic.misses - before.misses,
            (traffic.bytes_read - before.bytes_read) / size,
        )
        assert misses > 20
        assert uploads == pytest.approx(fraction * misses, abs=2 + 0.2 * fraction * misses)


def test_hybrid_experts_whose_input_is_weighted():
    path = tiny.FIXTURES / "llama4-chunked:F32"
    with on_gpu(path, moe_expert_cache_size=1, moe_gpu_miss_fraction=0.5) as model:
        check_like_the_cpu(model, path)


def test_a_profile_fills_the_slots(tmp_path):
    (text := tmp_path / "text").write_text("Hello there. " * 9)
    stretto("calibrate", MOE, "--text", text, "-o", tmp_path / "profile")
    with on_gpu(MOE, moe_expert_cache_size=3, moe_expert_profile=tmp_path / "profile") as model:
        assert model.program.traffic.bytes_read == 3 * model.plan.on_gpu.slot_bytes


@pytest.mark.parametrize("name", ["dense", "qwen35", "llama4-chunked"])
def test_batches_prefixes_bursts_and_drafts(name, path, tmp_path):
    path = path if name == "dense" else tiny.FIXTURES / f"{name}:F32"

    def answer(number):
        return generate(
            model, TOKENS[:40] + TOKENS[50 + number :][: 2 * number], 30 + number, logprobs=1
        )

    def check(answers):
        for done, plain in zip(answers, expected, strict=True):
            assert done.tokens == plain.tokens
            scores = ([each.logprob for each in x.logprobs] for x in (done, plain))
            np.testing.assert_allclose(*scores, atol=0.03)

    with on_gpu(path, decode_burst=1, decode_overlap=False, decode_boundary_overlap=False) as model:
        expected = list(map(answer, range(3)))
    with (
        on_gpu(path, kv_cache_dir=tmp_path, phase_aware_workspace=True) as model,
        ThreadPoolExecutor(3) as clients,
    ):
        check(list(clients.map(answer, range(3))))
    with on_gpu(
        path, kv_cache_dir=tmp_path, spec_type="auto", model_draft=path, verify_width=5
    ) as model:
        check(answers := list(map(answer, range(3))))
        assert answers[0].timings.cache_n == 32
        assert answers[0].timings.draft_n_accepted > 15


@pytest.mark.parametrize(("name", "layers"), [("gemma4", "all"), ("qwen3", 0)])
def test_drafters_that_read_the_target(name, layers, monkeypatch):
    """Their weights are random and their guesses mostly wrong, but the same as on the CPU."""
    target, drafter = (tiny.FIXTURES / folder / name / "peer.gguf" for folder in ("", "drafters"))
    keywords = {
        "spec_type": "auto",
        "model_draft": drafter,
        "verify_width": 4,
        "spec_draft_ngl": layers,
    }
    drafts = []
    draft = Speculator.draft

    def recording(self, *arguments):
        spans = draft(self, *arguments)
        drafts[-1] += [span.tokens for span in spans.values()]
        return spans

    def tokens(model):
        drafts.append([])
        return generate(model, TOKENS[:9], 30, temperature=0).tokens

    monkeypatch.setattr(Speculator, "draft", recording)
    with on_gpu(target, **keywords) as model, on_gpu(target, device="cpu", **keywords) as cpu:
        assert len(model.programs.on_gpu) == 1 + bool(layers)
        assert tokens(model) == tokens(cpu)
    assert drafts[0] == drafts[1] != []


def counted(model, prompt=TOKENS[:3], count=33):
    """What a request takes, once the same has been run before."""
    generate(model, prompt, count, cache_prompt=False)
    before = replace(model.programs.gpu_counts)
    generate(model, prompt, count, cache_prompt=False)
    return {name: now - vars(before)[name] for name, now in vars(model.programs.gpu_counts).items()}


def test_steady_decoding(path, tmp_path):
    with on_gpu(path) as model:
        counts = counted(model)
    assert (counts["submissions"], counts["allocations"]) == (1 + 32 // 4, 0)
    assert counts["bytes_read"] == 4 * 33
    assert counts["bytes_written"] <= 1024 * 33
    deeper = tiny.write_model(tmp_path, "F32", num_hidden_layers=3)
    with on_gpu(deeper) as model:
        assert counted(model)["dispatches"] - counts["dispatches"] == 7 * 33


@pytest.mark.parametrize("overlaps", [True, False])
def test_a_burst_is_queued_before_the_last_is_read(overlaps, path, monkeypatch):
    with on_gpu(path, decode_overlap=overlaps) as model:
        events, launch = [], model.program.launch

        def noted(steps, **more):
            events.append("launch")
            result = launch(steps, **more)
            return lambda: (events.append("read"), result())[1]

        monkeypatch.setattr(model.program, "launch", noted)
        generate(model, TOKENS[:3], 9)
    assert events == (["launch", "launch", "read", "read"] if overlaps else ["launch", "read"] * 2)


def rules_file(folder, **values):
    (folder / "rules.json").write_text(json.dumps({n: [{"value": v}] for n, v in values.items()}))
    return folder / "rules.json"


def test_each_rule_steers_the_engine(path, tmp_path):
    def submissions(prompt, count, **values):
        with on_gpu(path, rules=rules_file(tmp_path, **values)) as model:
            counts = counted(model, prompt, count)
            return counts["submissions"], counts["dispatches"]

    assert submissions([5], 9, batchDecodeEnabled=False)[0] == 9
    assert submissions([5], 12, maxBatchDecodeTokens=3)[0] == 1 + 4
    assert len(set(submissions([5], 3, decodeRecorderEnabled=False))) == 1
    assert [submissions(TOKENS[:40], 1, prefillRecorderChunkLayers=n)[0] for n in (1, 2)] == [2, 1]
    for together in (True, False):
        with on_gpu(
            path, rules=rules_file(tmp_path, profileDecodeRecorderEnabled=together)
        ) as model:
            timed = model.program.profile([Span([5], 0, {FULL: [0]}, {0: SamplingParams()})])
            assert {"Linear", "Attention", "Sample"} < {each.kind for each in timed}
            assert (model.programs.gpu_counts.submissions == 2) == (
                together and "timestamp-query" in gpus.adapter().features
            )


def test_a_step_that_overflows_f16_is_run_again(path, tmp_path):
    if "shader-f16" not in gpus.adapter().features:
        pytest.skip("this GPU has no f16")
    up, down = (f"blk.0.ffn_{name}.weight" for name in ("up", "down"))
    tensors = open_model(path).tensors
    changes = {up: (tensors[up].values() * 3e4, None), down: (tensors[down].values() / 3e4, None)}
    large = tiny.rewrite(path, tmp_path / "large.gguf", tensors=changes)
    with on_gpu(large) as model:
        check_like_the_cpu(model, large)
        assert model.programs.gpu_counts.f32_retries == 1
    with on_gpu(
        large, rules=rules_file(tmp_path, finitenessFallbackActivationDtype="f16")
    ) as model:
        with pytest.raises(StrettoError, match="overflowed f16"):
            generate(model, TOKENS[:40])
        assert generate(model, TOKENS[:3]).tokens


def test_a_prompts_scratch_is_freed_while_decoding(path):
    with on_gpu(path, phase_aware_workspace=True, decode_burst=1) as model:
        small = model.programs.gpu_counts.bytes_held
        generate(model, TOKENS[:100], 1)
        large = model.programs.gpu_counts.bytes_held
        generate(model, TOKENS[:3], 12)
        assert model.programs.gpu_counts.bytes_held - small < (large - small) / 4


def test_what_gives_way_on_a_small_gpu(monkeypatch):
    file, kinds = open_model(resolve(MOE)), []

    def planned(memory):
        gpus.list_as(monkeypatch, replace(gpus.adapter(), memory=memory))
        return make_plan(file, Settings(device="gpu", ubatch_size=1))

    whole = planned(1 << 30).on_gpu.total
    for memory in range(int(1.15 * whole), 0, -whole // 25):
        plan = planned(memory)
        kinds.append((plan.fits, plan.gpu_layers, plan.slots))
    assert kinds == sorted(kinds, reverse=True)
    assert {(True, 3, plan.experts), (True, 3, 4), (True, 2, plan.experts_used)} <= set(kinds)
    with pytest.raises(StrettoError, match=r"needs .* on gpu:0.*--device cpu"):
        LLM(MOE, device="gpu")


@pytest.fixture
def as_hardware(monkeypatch):
    listed = [replace(gpus.adapter(), kind="other")]
    monkeypatch.setattr("stretto.base.machine.may_have_gpu", lambda: True)
    monkeypatch.setattr("stretto.backends.webgpu.backend.adapters", lambda: listed)
    monkeypatch.setattr("stretto.backends.webgpu.kernels.matmul.repeated", _rolled)
    gpu_check.first_sound_gpu.cache_clear()
    yield listed
    gpu_check.first_sound_gpu.cache_clear()


def _rolled(adapter, *more):
    return repeated(replace(adapter, kind="software"), *more)


def test_auto_takes_hardware_that_passes_the_check(as_hardware, path, monkeypatch, caplog):
    def device():
        gpu_check.first_sound_gpu.cache_clear()
        return make_plan(open_model(path), Settings()).device

    assert device() == "gpu:0"
    as_hardware[0] = replace(as_hardware[0], memory=1000)
    assert (device(), "does not fit" in caplog.text) == ("cpu", True)
    monkeypatch.setattr(diagnostics, "TOLERANCE", 0)
    assert (device(), "wrong results" in caplog.text) == ("cpu", True)
    as_hardware[0] = replace(as_hardware[0], kind="software")
    monkeypatch.setattr(diagnostics, "deviation", None)
    assert device() == "cpu"


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_a_lost_device(device, path, monkeypatch, caplog):
    monkeypatch.undo()  # This one is destroyed, so it must be its own.
    gpu = gpus.WEBGPU.device_for(gpus.adapter())
    monkeypatch.setattr(devices, "choose_gpu", lambda s, skip: None if s.device == "cpu" else gpu)
    with (
        on_gpu(path, device="cpu") as cpu,
        on_gpu(path, device=device, decode_overlap=False) as model,
    ):
        handle, events = model.programs.on_gpu[0].driver.handle, queue.SimpleQueue()

        def sink(event):
            events.put(event)
            if events.qsize() == 8:
                handle.destroy()

        options = Options().changed({"max_tokens": 30, **SAMPLING})
        model.engine.submit([Request(TOKENS[:1], options)], lambda _, event: sink(event))
        expected = generate(cpu, TOKENS[:1], 30).tokens
        assert generate(model, TOKENS[:1], 40).tokens[:30] == expected
        assert [token for _ in expected for token in events.get().tokens] == expected
        assert model.plan.device == {"auto": "cpu", "gpu": "gpu:0"}[device]
    assert "was lost" in caplog.text


def test_no_gpu_and_no_extra(path, monkeypatch):
    with pytest.raises(StrettoError, match="there is no gpu:99; there is gpu:0"):
        LLM(path, device="gpu:99")
    with pytest.raises(StrettoError, match="lower -ngl"):
        LLM(path, device="gpu", kv_offload=False)
    monkeypatch.setattr(adapters, "_handles", adapters._handles.__wrapped__)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(StrettoError, match=r"stretto\[gpu\]"):
        LLM(path, device="gpu")
    monkeypatch.setattr(adapters, "_handles", list)
    with pytest.raises(StrettoError, match="no GPU was found"):
        LLM(path, device="gpu")


def test_the_commands(path):
    assert str(gpus.adapter()) in stretto("run", "--list-devices").stdout
    assert "contradicts" in refusal("run", path, "Hi", "--device", "gpu", "-ngl", 0)
    said = stretto("run", path, "Hi", "-n", 1, "--device", "cpu", "-ngl", "all", "-kvo").stderr
    assert "--n-gpu-layers has no effect" in said


def test_the_gpu_command(path, monkeypatch):
    report = json.loads(gpu_command(monkeypatch, path, "--json", cases=["norms"]).stdout)
    assert report["model"]["kl_mean"] < 0.01
    assert report["formats"]["Q8_0"]["is_right"]
    assert report["ops"]["norms"]["is_right"]
    assert min(report["read_gbs"], report["copy_gbs"], report["formats"]["Q8_0"]["gbs"]) > 0
