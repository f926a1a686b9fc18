"""Loading a plan's stages on their devices, and joining them into one program for each model."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, cast

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.gpu.submit_policy import ModelFacts, choose_policy
from stretto.backends.interface import Device, LoadOptions, LocalProgram, Stage
from stretto.backends.parallel import Pipeline, TensorParallelGroup
from stretto.base.errors import ModelError
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Embed, PositionEmbed
from stretto.graph.program import Bursting, Chaining, Program, ShardProgram
from stretto.models import read_config
from stretto.planning.placement import stages_by_device
from stretto.planning.plan import Plan
from stretto.runtime.host import Host

if TYPE_CHECKING:
    from stretto.backends.gpu.driver import Counts
    from stretto.backends.gpu.program import GpuProgram
    from stretto.cluster.shard import RemoteDevice


def model_facts(file: ModelFile, plan: Plan, device: Device) -> ModelFacts:
    """What a submit policy is told about the model, for its part on this device."""
    config = read_config(file, plan.limits.context)
    tables = [op for op in plan.graph.ops if isinstance(op, Embed)]
    token_tables = [op for op in tables if not isinstance(op, PositionEmbed)]
    return ModelFacts(
        name=file.path.stem.lower(),
        layers=config.layers,
        hidden_size=config.hidden_size,
        is_recurrent=bool(plan.graph.recurrent),
        embedding_tables=len(token_tables),
        has_lazy_tables=bool(plan.residency.lazy),
        has_drafter=plan.draft is not None,
        on_gpu=device.is_gpu,
        device_has_f16=device.has_f16,
    )


class Programs:
    """The loaded programs of a model and its drafter.

    They hold their plan's bytes in the Host's ledger until they are closed.
    """

    def __init__(self, file: ModelFile, plan: Plan, settings: Settings, host: Host) -> None:
        self._file = file
        self._plan = plan
        self._settings = settings
        self._host = host
        self._program_of: dict[Stage, ShardProgram] = {}
        self._resources = ExitStack()
        self.on_cpu: list[CpuProgram] = []
        self.on_gpu: list[GpuProgram] = []
        self.remote: list[RemoteDevice] = []
        try:
            self._resources.enter_context(host.reserve(plan))
            self._load_stages([*plan.stages, *(plan.draft.stages if plan.draft else ())])
            self.model = self._join(plan.stages, tensor_parallel=settings.placement.divides_tensors)
            self.drafter = self._join(plan.draft.stages) if plan.draft else None
        except BaseException:
            self.close()
            raise

    @property
    def bursts(self) -> Bursting | None:
        """The model's program, if the engine may run it in bursts."""
        return cast(Bursting, self.model) if self._plan.can_burst else None

    def open_drafter_chains(self) -> Chaining | None:
        """The drafter's cheaper steps, if it is on the CPU and has them."""
        chains = self.drafter.open_chains() if isinstance(self.drafter, CpuProgram) else None
        return self._resources.enter_context(closing(chains)) if chains else None

    @property
    def gpu_counts(self) -> "Counts | None":
        """What the first GPU in use has done, if there is one."""
        return self.on_gpu[0].driver.counts if self.on_gpu else None

    def _load_stages(self, all_stages: Sequence[Stage]) -> None:
        """Ray's actors are started first, so that they load while this process does."""
        placement = self._settings.placement
        by_device = stages_by_device(all_stages)
        for device, stages in by_device.items():
            if device.is_remote:
                from stretto.cluster import shard

                address = placement.ray_address
                actor = shard.RemoteDevice(device, stages, placement.cpu_target, address)
                self.remote.append(self._resources.enter_context(closing(actor)))
        for device, stages in by_device.items():
            if not device.is_remote:
                self._program_of.update(zip(stages, self._load_local(device, stages), strict=True))
        for actor in self.remote:
            self._program_of.update(zip(actor.stages, actor.programs(), strict=True))

    def _load_local(self, device: Device, stages: Sequence[Stage]) -> Sequence[LocalProgram]:
        shards = self._plan.devices.shards
        shard = shards.index(device) if device in shards else 0
        pool = self._resources.enter_context(self._host.thread_pool(device.threads, shard))
        policy = choose_policy(model_facts(self._file, self._plan, device), self._settings.gpu)
        options = LoadOptions(self._plan.target, pool, policy)
        try:
            programs = self._resources.enter_context(device.backend.load(stages, options))
        except MemoryError as error:
            raise ModelError(f"{self._file.path.name} does not fit in memory: {error}") from error
        self.on_cpu += [each for each in programs if isinstance(each, CpuProgram)]
        if device.is_gpu:
            from stretto.backends.gpu import program as gpu

            self.on_gpu += [each for each in programs if isinstance(each, gpu.GpuProgram)]
        return programs

    def _join(self, stages: Sequence[Stage], *, tensor_parallel: bool = False) -> Program:
        programs = [self._program_of[stage] for stage in stages]
        if len(programs) == 1:
            return programs[0]
        group: TensorParallelGroup | Pipeline
        if tensor_parallel:
            group = TensorParallelGroup(programs)
        else:
            input_names = [list(stage.graph.inputs) for stage in stages]
            burst_steps = self._settings.gpu.decode_burst
            group = Pipeline(programs, input_names, stages[0].limits.rows, burst_steps)
        self._resources.callback(group.close)
        return group

    def close(self) -> None:
        self._resources.close()
