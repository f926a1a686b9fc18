"""The GPUs that WebGPU finds on this machine, and what each offers to a kernel."""

import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stretto.backends.webgpu import heaps
from stretto.base import machine
from stretto.base.errors import DeviceError

# What the kernels need. A GPU that offers less is not listed.
_REQUIRED_LIMITS = {
    "max-storage-buffers-per-shader-stage": 16,
    "max-compute-workgroup-storage-size": 32 << 10,
    "max-compute-invocations-per-workgroup": 256,
}
_OPTIONAL_FEATURES = frozenset({"subgroup", "subgroups", "shader-f16", "timestamp-query"})
_MAX_BINDING_BYTES = 2**31 - 256  # Shaders compute offsets as i32.

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_KINDS_BY_PREFERENCE = ("discrete", "integrated", "other", "software")

_ASSUMED_MEMORY = 4 << 30  # for a discrete GPU whose free memory Vulkan does not report
_SHARE_OF_RAM = 0.75  # of the free RAM, for a GPU that has no memory of its own


@dataclass(frozen=True)
class Adapter:
    """WebGPU's word for a GPU together with the API that drives it."""

    number: int
    name: str
    kind: str  # one of `_KINDS_BY_PREFERENCE`
    api: str
    memory: int  # the bytes that were free when it was listed
    binding_limit: int  # the most bytes of one array
    features: frozenset[str]  # the optional features that it has
    handle: Any = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"gpu:{self.number} ({self.name}, {self.kind}, {self.api})"


def _kind(handle: Any) -> str:
    return _KINDS.get(handle.info["adapter_type"], "other")


def _pci_ids(handle: Any) -> tuple[int, int]:
    return handle.info["vendor_id"], handle.info["device_id"]


def _is_usable(handle: Any) -> bool:
    if "GL" in handle.info["backend_type"]:
        return False
    return all(handle.limits[name] >= least for name, least in _REQUIRED_LIMITS.items())


def _is_direct3d(handle: Any) -> bool:
    return bool(handle.info["backend_type"] == "D3D12")


@cache
def _handles() -> list[Any]:
    """wgpu's handle of each usable GPU."""
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        # Mesa's layer for selecting a device would print a complaint about the missing variable.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError) as error:
        message = 'GPU support is not installed; run pip install "stretto[gpu]"'
        raise DeviceError(message) from error
    logging.getLogger("wgpu").setLevel(logging.ERROR)
    with suppress(RuntimeError):  # It is raised if this process has used wgpu already.
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    handles = [handle for handle in wgpu.gpu.enumerate_adapters_sync() if _is_usable(handle)]
    # On Windows most GPUs appear twice, and then Vulkan is preferred.
    on_vulkan = {_pci_ids(handle) for handle in handles if not _is_direct3d(handle)}
    return [each for each in handles if not (_is_direct3d(each) and _pci_ids(each) in on_vulkan)]


def adapters() -> list[Adapter]:
    """The usable GPUs, with discrete ones first and software drivers last."""
    handles = sorted(_handles(), key=lambda handle: _KINDS_BY_PREFERENCE.index(_kind(handle)))
    has_discrete = any(_kind(handle) == "discrete" for handle in handles)
    free_by_model = heaps.free_memory() if has_discrete else {}
    found = []
    for number, handle in enumerate(handles):
        if _kind(handle) != "discrete":
            memory = int(machine.available_memory() * _SHARE_OF_RAM)
        elif free := free_by_model.get(_pci_ids(handle)):
            memory = free.pop(0)  # GPUs of one model are matched by their order.
        else:
            memory = _ASSUMED_MEMORY
        binding_limit = min(
            _MAX_BINDING_BYTES,
            handle.limits["max-storage-buffer-binding-size"],
            handle.limits["max-buffer-size"],
        )
        adapter = Adapter(
            number=number,
            name=handle.info["device"],
            kind=_kind(handle),
            api=handle.info["backend_type"].lower(),
            memory=memory,
            binding_limit=binding_limit,
            features=_OPTIONAL_FEATURES.intersection(handle.features),
            handle=handle,
        )
        found.append(adapter)
    return found
