"""The CUDA back end, behind the interface that all back ends share.

Its driver, lowering and kernels are imported when they are first needed, as most starts need none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stretto.backends.cuda import binding
from stretto.backends.cuda.cards import Card, card_at, cards
from stretto.backends.gpu.backend import GpuBackend, GpuLimits
from stretto.backends.gpu.lowered import LoweredGraph
from stretto.backends.interface import Device, Stage
from stretto.base.errors import DeviceError
from stretto.graph.ops import Op
from stretto.jit.nvptx import ptx_target
from stretto.jit.targets import Target

if TYPE_CHECKING:
    from stretto.backends.cuda.driver import CudaDriver

# Kernels, graphs and the rounding of allocations take memory that no plan counts.
_RESERVED_BYTES = 768 << 20
_MAX_RESERVED_SHARE = 1 / 8
_PAGE_FORMAT = "cuda-1"  # Raise it when the pages' layout or any kernel's arithmetic changes.


@dataclass(frozen=True, eq=False, kw_only=True)
class CudaDevice(Device):
    card: Card

    def __str__(self) -> str:
        return str(self.card)


class CudaBackend(GpuBackend):
    """NVIDIA's GPUs from Turing on, with only their driver installed."""

    name = "CUDA"
    prefix = "cuda"
    matmul_type = "int8"
    keeps_bits = True
    is_automatic = False  # until `stretto gpu --device cuda` has passed on real hardware
    may_crash = True

    def is_installed(self) -> bool:
        try:
            binding.load_library()
        except OSError:
            return False
        return True

    def devices(self) -> list[Device]:
        return [self.device_for(card) for card in cards()]

    def device_for(self, card: Card) -> Device:
        name = f"{self.prefix}:{card.number}"
        reserved = min(_RESERVED_BYTES, int(card.free_memory * _MAX_RESERVED_SHARE))
        return CudaDevice(
            name=name,
            backend=self,
            memory=card.free_memory - reserved,
            memory_domain=name,
            product=card.name,
            api="cuda",
            shares_ram=card.is_integrated,
            page_format=_PAGE_FORMAT,
            card=card,
        )

    def device_at(self, number: int) -> Device:
        device = self.device_for(card_at(number))
        _target_of(device)
        return device

    def supports(self, op: Op) -> bool:
        from stretto.backends.cuda.lowering.graph import has_kernel

        return has_kernel(op)

    def lower(self, stages: Sequence[Stage], target: Target) -> list[LoweredGraph]:
        from stretto.backends.cuda.lowering.graph import Lowering

        lowerings: list[Lowering] = []
        for stage in stages:
            first = lowerings[0] if lowerings else None
            lowerings.append(
                Lowering(stage.graph, stage.limits, target, stage.residency.slots, first)
            )
        return [lowering.result for lowering in lowerings]

    def open_driver(self, device: Device) -> CudaDriver:
        from stretto.backends.cuda.driver import CudaDriver

        assert isinstance(device, CudaDevice)
        return CudaDriver(device.card, _target_of(device))

    def open_limits(self, device: Device) -> GpuLimits:
        from stretto.backends.cuda.limits import CudaLimits
        from stretto.backends.gpu.diagnostics import timed_bytes

        return CudaLimits(self.open_driver(device), timed_bytes(device))


def _target_of(device: Device) -> Target:
    assert isinstance(device, CudaDevice)
    if target := ptx_target(device.card.capability):
        return target
    major, minor = device.card.capability
    raise DeviceError(
        f"{device} has compute capability {major}.{minor}, and CUDA needs 7.5 (Turing) or newer; "
        "use --device gpu"
    )
