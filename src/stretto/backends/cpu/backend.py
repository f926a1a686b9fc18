"""The CPU back end, behind the interface that all back ends share."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stretto.backends.cpu.program import CpuProgram, footprint
from stretto.backends.interface import (
    Backend,
    Capabilities,
    Device,
    LoadOptions,
    Stage,
    StageFootprints,
)
from stretto.base import machine
from stretto.graph.ops import Op
from stretto.jit.targets import Target


class CpuBackend(Backend):
    """Kernels that are compiled for this processor and run on a thread pool."""

    name = "CPU"
    capabilities = Capabilities()

    def devices(self) -> list[Device]:
        return [Device(name="cpu", backend=self, memory=machine.available_memory())]

    def supports(self, op: Op) -> bool:
        """The CPU is the back end of last resort, so it has a kernel for every op."""
        return True

    def footprint(self, stages: Sequence[Stage], target: Target) -> StageFootprints:
        parts = [(stage.graph, stage.limits, stage.residency) for stage in stages]
        return StageFootprints(footprint(parts, target))

    @contextmanager
    def load(self, stages: Sequence[Stage], options: LoadOptions) -> Iterator[list[CpuProgram]]:
        programs: list[CpuProgram] = []
        with ExitStack() as stack:
            for stage in stages:
                program = CpuProgram(
                    stage.graph,
                    stage.limits,
                    options.target,
                    options.pool,
                    stage.residency,
                    shared_with=programs[0] if programs else None,
                )
                stack.callback(program.close)
                programs.append(program)
            yield programs


CPU = CpuBackend()
