"""Choosing among back ends, through their interface alone. No test here needs a GPU."""

from dataclasses import replace

import pytest

from stretto import LLM
from stretto.backends import registry
from stretto.backends.cpu.backend import CPU
from stretto.backends.interface import Backend, Capabilities, Device
from stretto.backends.webgpu.backend import WebGpuBackend
from stretto.formats.model_file import open_model
from stretto.graph.attention import Rope
from stretto.graph.ops import Embed, Op
from stretto.models import build_graph
from tests.support import tiny

TOKENS = list(range(3, 40))


class StandIn(Backend):
    """A GPU back end that runs the CPU's kernels, except for some ops."""

    capabilities = Capabilities(is_gpu=True)
    is_automatic = True

    def __init__(self, name, lacks=()):
        self.name = name
        self.prefix = "gpu"
        self.lacks = lacks
        self.loaded = 0

    def is_installed(self):
        return True

    def devices(self):
        return [Device(name="gpu:0", backend=self, memory=1 << 30, memory_domain="gpu:0")]

    def device_at(self, number):
        return self.devices()[number]

    def supports(self, op):
        return not isinstance(op, self.lacks)

    def footprint(self, stages, target):
        return CPU.footprint(stages, target)

    def load(self, stages, options):
        self.loaded += len(stages)
        return CPU.load(stages, options)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr("stretto.base.machine.may_have_gpu", lambda: True)
    monkeypatch.setattr("stretto.planning.gpu_check.first_sound_gpu", lambda backend: 0)
    return lambda *backends: monkeypatch.setattr(registry, "GPU_BACKENDS", backends)


@pytest.mark.parametrize(
    "placement", [{"device": "auto"}, {"device": "gpu"}, {"target_devices": "gpu:0,cpu"}], ids=str
)
@pytest.mark.parametrize("successor", ["Second", "CPU"])
def test_a_missing_op_sends_the_model_to_the_next_back_end(
    placement, successor, install, llm, model_path, caplog
):
    first = StandIn("First", lacks=Rope)
    second = StandIn("Second", lacks=() if successor == "Second" else Rope)
    install(first, second)
    with LLM(model_path, threads=1, **placement) as moved:
        assert moved._model.plan.stages[0].device.backend.name == successor
        assert moved.logits(TOKENS).tobytes() == llm.logits(TOKENS).tobytes()
    assert (first.loaded, second.loaded) == (0, 1 if successor == "Second" else 0)
    notice = "the First back end has no kernel for Rope, so the Second back end takes its place"
    assert caplog.text.count(notice) == 1
    assert ("so the CPU back end takes its place" in caplog.text) == (successor == "CPU")


def test_an_op_that_stays_on_the_cpu_need_not_be_supported(install, model_path, caplog):
    install(backend := StandIn("First", lacks=Embed))
    with LLM(model_path, device="gpu", n_gpu_layers=2, threads=1) as llm:
        assert [stage.device.backend for stage in llm._model.plan.stages] == [CPU, backend]
    assert "no kernel" not in caplog.text


def test_bursts_are_used_only_where_they_are_declared(install, model_path):
    install(backend := StandIn("First"))
    with LLM(model_path, device="gpu", threads=1) as llm:
        assert llm._model.programs.bursts is None
        assert len(llm.generate(TOKENS, max_tokens=9, ignore_eos=True).tokens) == 9
        backend.capabilities = replace(backend.capabilities, bursts=True)
        assert llm._model.programs.bursts is llm._model.program


def test_webgpu_supports_the_ops_of_every_family_and_no_unknown_one():
    webgpu = WebGpuBackend()
    paths = sorted(tiny.FIXTURES.glob("*/peer.gguf"))
    assert paths
    for path in paths:
        webgpu.require_support(build_graph(open_model(path), 64))

    class Unknown(Op):
        width = 1

    assert not webgpu.supports(Unknown())
