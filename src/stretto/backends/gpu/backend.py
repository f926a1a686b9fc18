"""The part of a back end that all GPUs share. A subclass supplies a driver and a lowering."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

from stretto.backends.gpu import hybrid
from stretto.backends.gpu.arrays import Array
from stretto.backends.gpu.driver import Driver
from stretto.backends.gpu.lowered import LoweredGraph
from stretto.backends.gpu.program import GpuProgram
from stretto.backends.gpu.submit_policy import ModelFacts, SubmitPolicy
from stretto.backends.interface import (
    Backend,
    Capabilities,
    Device,
    LoadOptions,
    Stage,
    StageFootprints,
)
from stretto.base.errors import DeviceError
from stretto.base.settings import GpuSettings
from stretto.jit.targets import Target


class GpuLimits(Protocol):
    """Measures what a GPU can do at best, with kernels that do nothing else."""

    def read_bandwidth(self) -> float:
        """Bytes per second."""
        ...

    def copy_bandwidth(self) -> float:
        """The bytes that the driver's own copy reads and writes, together, per second."""
        ...

    def peak(self) -> float:
        """Operations on the back end's `matmul_type` per second. A multiply-add counts as two."""
        ...

    def close(self) -> None: ...


class GpuBackend(Backend):
    """A back end whose programs are `GpuProgram`s."""

    capabilities = Capabilities(is_gpu=True, bursts=True)
    prefix: str  # of its devices' names, such as "gpu" in "gpu:0"
    matmul_type = "f32"  # what its matmuls with quantised weights multiply: "f32" or "int8"
    keeps_bits = False  # whether a row's results are the same in any batch, chunk or tree
    is_automatic = True  # whether `--device auto` may take it
    may_crash = False  # whether `auto` checks it in another process, lest its driver end this one

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether its library is present. If it is not, `devices` raises a `DeviceError`."""

    def device_at(self, number: int) -> Device:
        """The device of this number. It raises `DeviceError` if that cannot be used."""
        gpus = self.devices()
        if not gpus:
            raise DeviceError("no GPU was found; install its Vulkan driver, or use --device cpu")
        if number >= len(gpus):
            known = ", ".join(map(str, gpus))
            raise DeviceError(f"there is no {self.prefix}:{number}; there is {known}")
        return gpus[number]

    @abstractmethod
    def lower(self, stages: Sequence[Stage], target: Target) -> list[LoweredGraph]:
        """Lower the stages of one device. The later ones may borrow caches from the first."""

    @abstractmethod
    def open_driver(self, device: Device) -> Driver: ...

    @abstractmethod
    def open_limits(self, device: Device) -> GpuLimits: ...

    def footprint(self, stages: Sequence[Stage], target: Target) -> StageFootprints:
        lowered = self.lower(stages, target)
        sizes = []
        allocated: set[Array] = set()
        for each in lowered:
            sizes.append(each.footprint(shared=allocated))
            allocated.update(each.arrays)
        mixtures = [mixture for each in lowered for mixture in each.mixtures]
        return StageFootprints(sizes, on_cpu=hybrid.cpu_footprint(mixtures, target))

    @contextmanager
    def load(self, stages: Sequence[Stage], options: LoadOptions) -> Iterator[list[GpuProgram]]:
        device = stages[0].device
        policy = options.submit_policy or default_policy(stages[0])
        programs: list[GpuProgram] = []
        with closing(self.open_driver(device)) as driver, ExitStack() as stack:
            for stage, lowered in zip(stages, self.lower(stages, options.target), strict=True):
                shared_with = programs[0] if programs else None
                program = GpuProgram(lowered, driver, policy, options, stage.residency, shared_with)
                stack.callback(program.close)
                programs.append(program)
            yield programs


def default_policy(stage: Stage) -> SubmitPolicy:
    """The policy for a graph that belongs to no model, such as one that checks a kernel."""
    facts = ModelFacts(
        is_recurrent=bool(stage.graph.recurrent), device_has_f16=stage.device.has_f16
    )
    return SubmitPolicy(facts, GpuSettings())


def gpu_backend_of(device: Device) -> GpuBackend:
    """The back end of a device that is known to be a GPU."""
    assert isinstance(device.backend, GpuBackend)
    return device.backend
