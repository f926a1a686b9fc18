"""A plan's programs, loaded: the model's, and its drafter's."""

from collections.abc import Sequence
from contextlib import ExitStack

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.devices import Device, Stage
from stretto.backends.gpu.submit_policy import SubmitPolicy, submit_policy_for
from stretto.backends.parallel import Pipeline, TensorParallelGroup
from stretto.backends.webgpu.adapters import Adapter
from stretto.backends.webgpu.device import GpuContext
from stretto.backends.webgpu.program import GpuProgram
from stretto.base.errors import ModelError
from stretto.base.settings import Settings
from stretto.cluster.shard import RemoteDevice
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Program, Sharing
from stretto.jit.pool import ThreadPool
from stretto.models import read_config
from stretto.planning.plan import Plan


def submit_policy_of(
    file: ModelFile, plan: Plan, settings: Settings, adapter: Adapter | None
) -> SubmitPolicy:
    config = read_config(file, plan.limits.context)
    return submit_policy_for(
        settings.gpu,
        plan.graph,
        file.path.stem.lower(),
        config.layers,
        config.hidden_size,
        adapter=adapter,
        has_lazy_tables=bool(plan.residency.lazy),
        drafts=plan.draft is not None,
    )


class Programs:
    """At each site, the first lends its weights and caches to the others."""

    def __init__(self, file: ModelFile, plan: Plan, settings: Settings) -> None:
        self._file, self._plan, self._settings = file, plan, settings
        self.on_cpu, self.on_gpu = list[CpuProgram](), list[GpuProgram]()
        stages = [*plan.stages, *(plan.draft.stages if plan.draft else ())]
        at = {site: [each for each in stages if each.site is site] for site in plan.sizes}
        with ExitStack() as self._opened:
            remote = {site: self._start(site, at[site]) for site in at if site.is_remote}
            self._loaded: dict[Stage, Sharing] = {}
            for site in sorted(at, key=lambda site: site.is_remote):
                programs = remote[site].programs() if site in remote else self._load(site, at[site])
                self._loaded |= zip(at[site], programs, strict=True)
            bursts = settings.gpu.decode_burst if plan.can_burst else 0
            self.model = self._joined(plan.stages, settings.placement.divides_tensors, bursts)
            self.drafter = self._joined(plan.draft.stages, False, 0) if plan.draft else None
            self.remote, opened = list(remote.values()), self._opened.pop_all()
        self._opened = opened

    @property
    def device(self) -> GpuContext | None:
        return next((program.device for program in self.on_gpu), None)

    def _start(self, site: Device, stages: Sequence[Stage]) -> RemoteDevice:
        remote = RemoteDevice(
            site, stages, self._settings.placement.cpu_target, self._settings.placement.ray_address
        )
        self._opened.callback(remote.close)
        return remote

    def _joined(self, stages: Sequence[Stage], are_shares: bool, bursts: int) -> Program:
        programs = [self._loaded[stage] for stage in stages]
        if len(programs) == 1:
            return programs[0]
        inputs, rows = [list(stage.graph.inputs) for stage in stages], stages[0].limits.rows
        whole = (
            TensorParallelGroup(programs)
            if are_shares
            else Pipeline(programs, inputs, rows, bursts)
        )
        self._opened.callback(whole.close)
        return whole

    def _load(self, site: Device, stages: Sequence[Stage]) -> Sequence[Sharing]:
        on_cpu, on_gpu = list[CpuProgram](), list[GpuProgram]()
        policy = submit_policy_of(self._file, self._plan, self._settings, site.adapter)
        if device := site.adapter and GpuContext(site.adapter):
            self._opened.callback(device.close)
        pool = ThreadPool(site.threads)
        self._opened.callback(pool.close)
        try:
            for stage in stages:
                graph, limits, target = stage.graph, stage.limits, self._plan.target
                if device:
                    lender = next(iter(on_gpu), None)
                    on_gpu.append(
                        GpuProgram(
                            graph,
                            limits,
                            device,
                            policy,
                            target,
                            pool,
                            stage.residency,
                            lender,
                        )
                    )
                else:
                    first = next(iter(on_cpu), None)
                    on_cpu.append(CpuProgram(graph, limits, target, pool, stage.residency, first))
                self._opened.callback(on_gpu[-1].close if device else on_cpu[-1].close)
        except MemoryError as error:
            raise ModelError(f"{self._file.path.name} does not fit in memory: {error}") from error
        self.on_cpu += on_cpu
        self.on_gpu += on_gpu
        return on_gpu or on_cpu

    def close(self) -> None:
        self._opened.close()
