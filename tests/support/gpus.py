"""Any GPU, or Mesa's software driver."""

import os
from dataclasses import replace
from functools import cache

import pytest

from stretto.backends.gpu.backend import default_policy
from stretto.backends.gpu.program import GpuProgram
from stretto.backends.interface import LoadOptions, Stage
from stretto.backends.registry import GPU_BACKENDS
from stretto.backends.residency import RESIDENT
from stretto.backends.webgpu.adapters import adapters
from stretto.backends.webgpu.device import GpuContext
from stretto.base.errors import DeviceError
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target

NATIVE = choose_target("native")
_, WEBGPU = GPU_BACKENDS


def adapter():
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    try:
        found = adapters()
    except DeviceError as error:
        give_up(str(error))
    if not found:
        give_up("no GPU was found")
    return found[0]


@cache
def device(**changes):
    """Tests share it, and so its compiled shaders."""
    return GpuContext(replace(adapter(), **changes))


def in_f32(**changes):
    return device(**{"features": adapter().features - {"shader-f16"}, **changes})


def program(graph, limits, on=None, target=NATIVE):
    driver = on or in_f32()
    WEBGPU.require_support(graph)
    stage = Stage(graph, limits, RESIDENT, WEBGPU.device_for(driver.adapter))
    (lowered,) = WEBGPU.lower([stage], target)
    return GpuProgram(lowered, driver, default_policy(stage), LoadOptions(target, ThreadPool(1)))


def list_as(monkeypatch, *listed):
    """Have the WebGPU back end find these adapters."""
    monkeypatch.setattr("stretto.backends.webgpu.backend.adapters", lambda: list(listed))
