"""What every back end offers to the planner and the runtime.

A back end lists its devices, says which ops it supports, works out a graph's memory footprint
without loading it, and loads it as a program. Code outside `backends/` reaches a GPU only through
this interface. `registry.py` lists the back ends in order of preference.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from stretto.backends.footprint import Footprint
from stretto.backends.gpu.submit_policy import SubmitPolicy
from stretto.backends.residency import Residency
from stretto.base.errors import ModelError
from stretto.graph.ops import Op
from stretto.graph.program import Graph, JobTiming, ShardProgram
from stretto.graph.step import Limits, Step
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import Target

RAM = "this machine"  # the memory domain of the local CPU, as messages name it


@dataclass(frozen=True)
class Capabilities:
    """What the planner and the engine need to know about a back end."""

    # It allocates all of its memory at load time and cannot read the model file. Lazy tables are
    # therefore looked up on the CPU, and an expert cache needs a copy of every expert in RAM.
    is_gpu: bool = False
    # Its programs implement `Bursting`: they can take several decode steps without the host.
    bursts: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Device:
    """A place where programs run: the local CPU, a GPU, or the CPU of a Ray actor.

    Devices are compared by identity, since `--target-devices cpu,cpu` makes two of one name.
    Devices in one memory domain draw on the same memory.
    """

    name: str  # as the user writes it, such as "gpu:0"
    backend: "Backend"
    memory: int  # the free bytes of its memory domain
    memory_domain: str = RAM
    threads: int = 1  # CPU threads, which for a GPU repack weights and run missing experts

    product: str = ""  # the hardware's name, as its driver gives it
    api: str = ""  # such as "vulkan" or "metal"
    shares_ram: bool = False  # for a GPU whose memory is taken from the local RAM
    is_emulated: bool = False  # for a GPU that is a software driver
    has_f16: bool = False  # whether its matmuls can take f16 activations
    max_buffer_bytes: int | None = None
    page_format: str = ""  # sets its saved KV pages apart from another back end's on this product

    is_remote: bool = False
    node: str | None = None  # Ray's id of its node; None if Ray has yet to start

    @property
    def is_gpu(self) -> bool:
        return self.backend.capabilities.is_gpu

    @property
    def uses_ram(self) -> bool:
        """Whether what it holds takes up this machine's RAM."""
        return self.memory_domain == RAM or self.shares_ram

    def can_bind(self, size: int) -> bool:
        """Whether a kernel can address one buffer of `size` bytes."""
        return self.max_buffer_bytes is None or size <= self.max_buffer_bytes

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Stage:
    """The part of a model that one program runs: a run of layers, or a tensor-parallel shard."""

    graph: Graph
    limits: Limits
    residency: Residency
    device: Device


@dataclass(frozen=True)
class StageFootprints:
    """The memory that the stages on one device need."""

    on_device: list[Footprint]  # for each stage, without what it shares with the first
    on_cpu: Footprint = field(default_factory=Footprint)  # what a GPU keeps in RAM for them


@dataclass(frozen=True)
class LoadOptions:
    """What a back end needs, beside the stages, in order to load them."""

    target: Target  # the CPU target, which also decides the layout of the weights' panels
    pool: ThreadPool
    submit_policy: SubmitPolicy | None = None  # for a GPU; None is the default policy


class LocalProgram(ShardProgram, Protocol):
    """A program that runs in this process."""

    def profile(self, step: Step) -> list[JobTiming]:
        """Run the step, and then time each of its jobs."""
        ...


class Backend(ABC):
    """One way of running graphs.

    `footprint` and `load` take all the stages that lie on one device. The later ones, such as a
    drafter's, use the weights and the KV cache of the first wherever they can.
    """

    name: str  # for messages and reports
    capabilities: Capabilities

    @abstractmethod
    def devices(self) -> list[Device]:
        """Its devices on this machine, the best first, with the memory that is free now."""

    @abstractmethod
    def supports(self, op: Op) -> bool:
        """Whether it has a kernel for the op."""

    @abstractmethod
    def footprint(self, stages: Sequence[Stage], target: Target) -> StageFootprints:
        """The memory that `load` would take. No weight is read and no kernel is compiled."""

    @abstractmethod
    def load(
        self, stages: Sequence[Stage], options: LoadOptions
    ) -> AbstractContextManager[Sequence[LocalProgram]]:
        """Load a program for each stage. Leaving the context frees all that they hold."""

    def require_support(self, graph: Graph) -> None:
        """Raise `UnsupportedOpError` unless it supports every op of the graph."""
        missing = {type(op).__name__ for op in graph.ops if not self.supports(op)}
        if missing:
            raise UnsupportedOpError(self, sorted(missing))


class UnsupportedOpError(ModelError):
    """A graph has ops for which a back end has no kernel."""

    def __init__(self, backend: Backend, op_names: Sequence[str]) -> None:
        super().__init__(f"the {backend.name} back end has no kernel for {', '.join(op_names)}")
        self.backend = backend
