"""The GPUs of this machine, and what each offers to a kernel."""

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

LEAST_BINDINGS, LEAST_SHARED_BYTES = 16, 32 << 10
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_UNKNOWN_MEMORY = 4 << 30  # of a discrete GPU that Vulkan does not list
_SHARED_SHARE = 0.75  # of the free RAM, for a GPU that has no memory of its own


@dataclass(frozen=True)
class Adapter:
    number: int
    name: str
    kind: str  # discrete, integrated, other or software
    api: str
    memory: int  # free bytes, when it was listed
    binding_limit: int  # bytes of one array
    features: frozenset[str]  # those that kernels use where they can
    handle: Any = field(compare=False, repr=False)

    @property
    def shares_ram(self) -> bool:
        return self.kind != "discrete"

    def __str__(self) -> str:
        return f"gpu:{self.number} ({self.name}, {self.kind}, {self.api})"


def _is_able(handle: Any) -> bool:
    limits = handle.limits
    return bool(
        limits["max-storage-buffers-per-shader-stage"] >= LEAST_BINDINGS
        and limits["max-compute-workgroup-storage-size"] >= LEAST_SHARED_BYTES
        and limits["max-compute-invocations-per-workgroup"] >= 256
    )


@cache
def _handles() -> list[Any]:
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        os.environ.setdefault("NODEVICE_SELECT", "1")  # Mesa's layer would complain about that.
    try:
        import wgpu
        from wgpu.backends.wgpu_native.extras import set_instance_extras
    except (ImportError, OSError) as error:
        raise DeviceError('a GPU needs the extra: pip install "stretto[gpu]"') from error
    logging.getLogger("wgpu").setLevel(logging.ERROR)
    with suppress(RuntimeError):  # The program has used wgpu already.
        set_instance_extras(backends=["Vulkan", "Metal", "DX12"])
    found = [each for each in wgpu.gpu.enumerate_adapters_sync() if _is_able(each)]
    found = [each for each in found if "GL" not in each.info["backend_type"]]
    # On Windows most GPUs appear twice.
    native = {_identity(each) for each in found if each.info["backend_type"] != "D3D12"}
    return [h for h in found if h.info["backend_type"] != "D3D12" or _identity(h) not in native]


def _identity(handle: Any) -> tuple[int, int]:
    return handle.info["vendor_id"], handle.info["device_id"]


def adapters() -> list[Adapter]:
    """Discrete ones first, and software last."""
    order = ["discrete", "integrated", "other", "software"]
    kinds = [(_KINDS.get(each.info["adapter_type"], "other"), each) for each in _handles()]
    free, listed = heaps.free_memory() if any(kind == "discrete" for kind, _ in kinds) else {}, []
    for number, (kind, handle) in enumerate(sorted(kinds, key=lambda pair: order.index(pair[0]))):
        memory = int(machine.available_memory() * _SHARED_SHARE)
        if kind == "discrete":
            memory = (free.get(_identity(handle)) or [_UNKNOWN_MEMORY]).pop(0)
        sizes = ("max-storage-buffer-binding-size", "max-buffer-size")
        limit = min(2**31 - 256, *(handle.limits[size] for size in sizes))
        features = frozenset(handle.features) & {
            "subgroup",
            "subgroups",
            "shader-f16",
            "timestamp-query",
        }
        name, api = handle.info["device"], handle.info["backend_type"].lower()
        listed.append(Adapter(number, name, kind, api, memory, limit, features, handle))
    return listed


def choose_adapter(number: int) -> Adapter:
    found = adapters()
    if not found:
        raise DeviceError("no GPU was found; install its Vulkan driver, or use --device cpu")
    if number >= len(found):
        raise DeviceError(f"there is no gpu:{number}; there is {', '.join(map(str, found))}")
    return found[number]
