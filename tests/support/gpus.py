"""Any GPU, or Mesa's software driver."""

import os
from dataclasses import replace
from functools import cache

import pytest

from stretto.backends.webgpu.adapters import choose_adapter
from stretto.backends.webgpu.check import bare_program
from stretto.backends.webgpu.device import GpuContext
from stretto.base.errors import DeviceError
from stretto.jit.targets import choose_target

NATIVE = choose_target("native")


def adapter():
    try:
        return choose_adapter(0)
    except DeviceError as error:
        return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@cache
def device(**changes):
    """Tests share it, and so its compiled shaders."""
    return GpuContext(replace(adapter(), **changes))


def in_f32(**changes):
    return device(**{"features": adapter().features - {"shader-f16"}, **changes})


def program(graph, limits, on=None, target=NATIVE):
    return bare_program(graph, limits, on or in_f32(), target)
