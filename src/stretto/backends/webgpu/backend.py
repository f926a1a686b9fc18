"""The WebGPU back end, behind the interface that all back ends share."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from stretto.backends.gpu.backend import GpuBackend
from stretto.backends.gpu.diagnostics import timed_bytes
from stretto.backends.gpu.lowered import LoweredGraph
from stretto.backends.interface import Device, Stage
from stretto.backends.webgpu.adapters import Adapter, adapters
from stretto.backends.webgpu.device import GpuContext
from stretto.backends.webgpu.limits import WebGpuLimits
from stretto.backends.webgpu.lowering import Lowering, has_kernel
from stretto.graph.ops import Op
from stretto.jit.targets import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class WebGpuDevice(Device):
    """A GPU that WebGPU reaches, with the adapter that opens it."""

    adapter: Adapter

    def __str__(self) -> str:
        return str(self.adapter)


def _adapter_of(device: Device) -> Adapter:
    assert isinstance(device, WebGpuDevice)
    return device.adapter


class WebGpuBackend(GpuBackend):
    """Any GPU that has a Vulkan, Metal or Direct3D 12 driver."""

    name = "WebGPU"
    prefix = "gpu"

    def is_installed(self) -> bool:
        return find_spec("wgpu") is not None

    def devices(self) -> list[Device]:
        return [self.device_for(adapter) for adapter in adapters()]

    def device_for(self, adapter: Adapter) -> Device:
        name = f"{self.prefix}:{adapter.number}"
        return WebGpuDevice(
            name=name,
            backend=self,
            memory=adapter.memory,
            memory_domain=name,
            product=adapter.name,
            api=adapter.api,
            shares_ram=adapter.kind != "discrete",
            is_emulated=adapter.kind == "software",
            has_f16="shader-f16" in adapter.features,
            max_buffer_bytes=adapter.binding_limit,
            adapter=adapter,
        )

    def supports(self, op: Op) -> bool:
        return has_kernel(op)

    def lower(self, stages: Sequence[Stage], target: Target) -> list[LoweredGraph]:
        lowerings: list[Lowering] = []
        for stage in stages:
            lowering = Lowering(
                stage.graph,
                stage.limits,
                _adapter_of(stage.device),
                target,
                slots=stage.residency.slots,
                shared_with=lowerings[0] if lowerings else None,
            )
            lowerings.append(lowering)
        return [lowering.result for lowering in lowerings]

    def open_driver(self, device: Device) -> GpuContext:
        return GpuContext(_adapter_of(device))

    def open_limits(self, device: Device) -> WebGpuLimits:
        return WebGpuLimits(_adapter_of(device), timed_bytes(device))
