"""The back ends, in order of preference. A model that one cannot run goes to the next."""

from stretto.backends.cpu.backend import CPU
from stretto.backends.cuda.backend import CudaBackend
from stretto.backends.gpu.backend import GpuBackend
from stretto.backends.interface import Backend
from stretto.backends.webgpu.backend import WebGpuBackend

GPU_BACKENDS: tuple[GpuBackend, ...] = (CudaBackend(), WebGpuBackend())


def next_backend(backend: Backend) -> Backend | None:
    """The back end that takes this one's place. The CPU is the last, so it has none."""
    order: list[Backend | None] = [*GPU_BACKENDS, CPU, None]
    return order[order.index(backend) + 1]
