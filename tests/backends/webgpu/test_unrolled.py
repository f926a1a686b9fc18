"""The unrolled matmuls that only hardware gets, on whichever driver there is."""

from dataclasses import replace

import pytest

from stretto.backends.gpu import checks
from stretto.backends.gpu.checks import Part
from stretto.backends.webgpu.device import GpuContext
from stretto.formats.weights import FORMATS
from tests.support import gpus

pytestmark = pytest.mark.gpu


@pytest.fixture
def run_unrolled(monkeypatch):
    sources = []
    pipeline = GpuContext.pipeline

    def noting_source(context, source, *rest):
        sources.append(source)
        return pipeline(context, source, *rest)

    def run(case, rows):
        device = gpus.WEBGPU.device_for(replace(gpus.adapter(), kind="other"))
        steps = [[Part(0, 0, rows)]]
        assert checks.error_of(replace(case, steps=steps), device, gpus.NATIVE) <= case.tolerance
        assert any("let quad = 7;" in source for source in sources)

    monkeypatch.setattr(GpuContext, "pipeline", noting_source)
    return run


@pytest.mark.parametrize(("name", "rows"), [("Q4_0", 3), ("Q6_K", 1), ("IQ4_XS", 3), ("F16", 1)])
def test_a_weight_format(name, rows, run_unrolled, tmp_path):
    run_unrolled(checks.format_case(tmp_path, FORMATS[name]), rows)


@pytest.mark.parametrize(("name", "rows"), [("fused MLP", 1), ("head matmuls", 3), ("experts", 3)])
def test_a_fused_matmul(name, rows, run_unrolled, tmp_path):
    (case,) = (case for case in checks.op_cases(tmp_path) if case.name == name)
    run_unrolled(case, rows)
