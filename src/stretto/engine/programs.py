"""A plan's programs, loaded: the model's, and its drafter's."""

from collections.abc import Sequence

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.pipeline import Pipeline
from stretto.backends.webgpu.device import Device
from stretto.backends.webgpu.program import GpuProgram
from stretto.backends.webgpu.steering import Steering, steering_for
from stretto.base.errors import ModelError
from stretto.base.settings import Settings
from stretto.engine.placement import Stage
from stretto.engine.plan import Plan
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Program
from stretto.models import read_config


def steering_of(file: ModelFile, plan: Plan, settings: Settings) -> Steering:
    config = read_config(file, plan.limits.context)
    return steering_for(
        settings,
        plan.graph,
        file.path.stem.lower(),
        config.layers,
        config.width,
        adapter=plan.adapter,
        has_lazy_tables=bool(plan.residency.lazy),
        drafts=plan.draft is not None,
    )


class Programs:
    """On each device, the first lends its weights, caches and workers to the others."""

    def __init__(self, file: ModelFile, plan: Plan, settings: Settings) -> None:
        self._plan, self._steering = plan, steering_of(file, plan, settings)
        self.on_cpu, self.on_gpu = list[CpuProgram](), list[GpuProgram]()
        self.device = Device(plan.adapter) if plan.adapter else None
        try:
            self.model = self._joined(plan.stages)
            self.drafter = self._joined(plan.draft.stages) if plan.draft else None
        except BaseException as error:
            self.close()
            if isinstance(error, MemoryError):
                raise ModelError(f"{file.path.name} does not fit in memory: {error}") from error
            raise

    def _joined(self, stages: Sequence[Stage]) -> Program:
        programs = list(map(self._load, stages))
        return programs[0] if len(programs) == 1 else Pipeline(programs)

    def _load(self, stage: Stage) -> Program:
        how = self._plan.target, self._plan.threads, stage.residency
        if stage.is_on_gpu and self.device:
            lender = next(iter(self.on_gpu), None)
            self.on_gpu.append(
                GpuProgram(stage.graph, stage.limits, self.device, self._steering, *how, lender)
            )
            return self.on_gpu[-1]
        self.on_cpu.append(
            CpuProgram(stage.graph, stage.limits, *how, next(iter(self.on_cpu), None))
        )
        return self.on_cpu[-1]

    def close(self) -> None:
        for programs in (self.on_cpu, self.on_gpu):
            while programs:
                programs.pop().close()
        if self.device:
            self.device.close()
