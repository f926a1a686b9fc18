"""Making plans for one model and its settings, at any context size and residency."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stretto.backends.footprint import Footprint
from stretto.backends.interface import Device, Stage
from stretto.backends.residency import Residency
from stretto.base.errors import InputError
from stretto.base.settings import Settings
from stretto.formats.caches import CACHE_FORMATS
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.cache_kinds import FULL, STATE, CacheKind, Workload
from stretto.graph.experts import MAX_USED, ExpertPruning
from stretto.graph.ops import Embed, Linear
from stretto.graph.program import Graph
from stretto.graph.step import MAX_TREE_ROWS, Limits
from stretto.jit.targets import choose_target
from stretto.models import build_graph, short_rope_context, trained_context
from stretto.models.drafters.network import Network
from stretto.models.lossy import Lossy
from stretto.planning.devices import Devices
from stretto.planning.expert_profile import read_profile
from stretto.planning.placement import Placer, measure, requested_gpu_layers
from stretto.planning.plan import DraftPlan, Plan
from stretto.planning.towers import TowerPlan

# Where weights would fill a device, they leave a margin for what the plan does not count.
USABLE_SHARE = 0.9
# The share of a device's memory for recurrent states, and for the KV cache when experts need the
# rest.
CACHE_SHARE = 1 / 8
# On a CPU, recurrent states take at most this share of what the weights leave.
_STATE_SHARE_OF_REST = 1 / 3

_MAX_DEFAULT_CONTEXT = 1 << 20
_MIN_LOGITS_ROWS = 32  # in a step, so that scoring a whole prompt does not go row by row
_MIN_DRAFTER_ROWS = 256  # in a drafter's step
# Under each --lazy-mode, embedding tables of more bytes than this stay in the file from the start.
_LAZY_TABLE_BYTES = {"on": 0, "auto": 4 << 30, "off": math.inf}


def lookup_only_tables(graph: Graph) -> frozenset[Tensor]:
    """The embedding tables that can stay in the file, as they are not tied to the output layer."""
    multiplied = {op.weight.name for op in graph.ops if isinstance(op, Linear)}
    tables = (op.table for op in graph.ops if isinstance(op, Embed))
    return frozenset(table for table in tables if table.name not in multiplied)


def _affordable_state_records(plan: Plan, device: Device) -> int:
    """How many records of recurrent states the device's memory domain has room for."""
    size = plan.in_domain_of(device)
    if STATE not in size.page_bytes:
        return plan.limits.pages[STATE]
    budget = device.memory * CACHE_SHARE
    rest = device.memory * USABLE_SHARE - size.weights
    # On a GPU, or where the weights do not fit, fitting moves weights out of the way instead.
    if rest > 0 and not device.is_gpu:
        budget = min(budget, rest * _STATE_SHARE_OF_REST)
    return int(budget) // size.page_bytes[STATE]


class Planner:
    """Makes the plan that the settings ask for, and the smaller ones that fitting tries."""

    def __init__(
        self,
        file: ModelFile,
        settings: Settings,
        network: Network | None,
        devices: Devices,
        tower: TowerPlan | None = None,
    ) -> None:
        self.settings = settings
        self.devices = devices
        self._file = file
        self._network = network
        self._tower = tower
        self._rows_per_step = settings.scheduler.rows_per_step
        if tower and tower.uncut_rows:  # A whole picture must fit beside the requests that decode.
            needed = tower.uncut_rows + settings.scheduler.parallel
            self._rows_per_step = max(self._rows_per_step, needed)
        self._target = choose_target(settings.placement.cpu_target)
        self._has_gpu = any(each.is_gpu for each in (devices.gpu, *devices.shards) if each)
        if file.adapters and self._has_gpu and settings.placement.divides_tensors:
            message = "adapters run tensor parallel only on CPUs; use --target-split-mode layer"
            raise InputError(message, "target_split_mode")
        lossy = settings.lossy
        self._lossy = Lossy(
            ExpertPruning(lossy.expert_top_k or MAX_USED, lossy.adaptive_experts or 1),
            CACHE_FORMATS[lossy.cache_type_k],
            CACHE_FORMATS[lossy.cache_type_v],
            lossy.fa_window or None,
        )

    def requested_plan(self) -> Plan:
        """The plan that the settings ask for, whether or not it fits."""
        memory = self.settings.memory
        placement = self.settings.placement
        # The default never exceeds LongRoPE's short context, or free memory would pick its factors.
        default_context = short_rope_context(self._file) or min(
            trained_context(self._file), _MAX_DEFAULT_CONTEXT
        )
        residency = Residency(
            adapts=not memory.moe_expert_profile or memory.moe_profile_adapt != "off",
            announces_rows=memory.ple_prefetch,
            is_direct=memory.load_mode == "dio",
            is_locked=memory.load_mode == "mlock",
            gpu_layers=requested_gpu_layers(placement.n_gpu_layers) if self.devices.gpu else 0,
            upload_share=placement.moe_gpu_miss_fraction,
        )
        plan = self._plan(self.settings.scheduler.ctx_size or default_context, residency)

        tables = lookup_only_tables(plan.graph)
        lazy = frozenset(each for each in tables if each.size > _LAZY_TABLE_BYTES[memory.lazy_mode])
        if not plan.experts:
            return self.with_residency(plan, lazy=lazy)
        self._check_expert_top_k(plan)
        slots = self._requested_slots(plan)
        return self.with_residency(plan, lazy=lazy, slots=slots, profile=self._expert_profile(plan))

    def with_drafter(self, plan: Plan) -> Plan:
        """Add this planner's network, which must read no features, to a plan that has none."""
        draft = self._draft_plan(plan.graph, plan.limits, plan.stages)
        assert draft
        sizes = dict(plan.sizes)
        for device, size in measure([], draft.stages, self._target, self.devices.cpu).items():
            sizes[device] = sizes.get(device, Footprint()) + size
        return replace(plan, sizes=sizes, draft=draft)

    def with_residency(self, plan: Plan, **changes: Any) -> Plan:
        """The plan with these fields of its `Residency` changed."""
        residency = replace(plan.residency, **changes)
        if residency == plan.residency:
            return plan
        return self._plan(plan.limits.context, residency)

    def shrink_context(self, plan: Plan, floor: int, is_enough: Callable[[Plan], bool]) -> Plan:
        """Halve the context until that is enough or it reaches `floor`, unless the user set it."""
        if self.settings.scheduler.ctx_size:
            return plan
        while plan.limits.context > floor and not is_enough(plan):
            plan = self._plan(max(plan.limits.context // 2, floor), plan.residency)
        return plan

    def _plan(self, context: int, residency: Residency) -> Plan:
        taps = self._network.taps if self._network else ()
        tower = self._tower.tower if self._tower else None
        graph = build_graph(self._file, context, self._lossy, taps, tower, for_gpu=self._has_gpu)
        limits = self._limits(graph, context)
        plan = self._place(graph, limits, residency)
        # Some pools are sized in bytes, and a page's size is known only from a first plan.
        pages = self._pool_sizes_by_memory(plan)
        if pages == limits.pages:
            return plan
        return self._place(graph, replace(limits, pages=pages), residency)

    def _limits(self, graph: Graph, context: int) -> Limits:
        scheduler = self.settings.scheduler
        speculation = self.settings.speculation
        rows = min(self._rows_per_step, context)
        tree_rows = 0
        if "none" not in speculation.spec_types:
            tree_rows = min(rows, max(speculation.draft_nodes + 1, _MIN_LOGITS_ROWS))
        logits_rows = min(rows, max(scheduler.parallel, _MIN_LOGITS_ROWS, tree_rows))
        if len(self.devices.shards) > 1 and not self.settings.placement.divides_tensors:
            # A pipeline cuts it into micro-batches.
            rows = max(min(scheduler.batch_size, context), rows)
        return Limits(rows, logits_rows, context, self._pool_sizes(graph, context, rows), tree_rows)

    def _pool_sizes(self, graph: Graph, context: int, rows: int) -> dict[CacheKind, int]:
        sequences = self.settings.scheduler.parallel
        workload = Workload(context, rows, sequences, self.settings.prefix_cache.ctx_checkpoints)
        return {kind: kind.pool_size(workload) for kind in graph.cache_kinds}

    def _pool_sizes_by_memory(self, plan: Plan) -> dict[CacheKind, int]:
        """The plan's pools, with pages added for `--cache-ram` and recurrent states cut to fit."""
        pages = dict(plan.limits.pages)
        cache_ram = self.settings.prefix_cache.cache_ram
        if cache_ram > 0 and FULL in pages and not plan.gpu:
            pages[FULL] += (cache_ram << 20) // plan.footprint.page_bytes[FULL]
        if STATE in pages and self.settings.memory.fit == "on":
            affordable = min(_affordable_state_records(plan, device) for device in plan.sizes)
            pages[STATE] = min(pages[STATE], max(affordable, STATE.MIN_RECORDS))
        return pages

    def _placer(self, graph: Graph, limits: Limits, residency: Residency) -> Placer:
        samples_on_gpu = self.settings.gpu.backend_sampling is not False
        return Placer(graph, limits, residency, self.devices.cpu, samples_on_gpu)

    def _place(self, graph: Graph, limits: Limits, residency: Residency) -> Plan:
        devices = self.devices
        stage_rows = min(self._rows_per_step, limits.context)
        placer = self._placer(graph, replace(limits, rows=stage_rows), residency)
        stages = placer.for_model(devices, self.settings.placement)
        draft = self._draft_plan(graph, limits, stages)
        sizes = measure(stages, draft.stages if draft else (), self._target, devices.cpu)
        if self._tower:
            sizes[devices.cpu] = sizes.get(devices.cpu, Footprint()) + self._tower.footprint
        return Plan(
            graph, limits, residency, stages, self._target, devices, sizes, draft, self._tower
        )

    def _draft_plan(
        self, target_graph: Graph, target_limits: Limits, target_stages: list[Stage]
    ) -> DraftPlan | None:
        if not self._network:
            return None
        context = target_limits.context
        graph = self._network.build(target_graph, context)
        rows = max(target_stages[0].limits.rows, _MIN_DRAFTER_ROWS)
        logits_rows = MAX_TREE_ROWS
        if not self._network.block:
            logits_rows = min(target_limits.logits_rows, MAX_TREE_ROWS)

        pages = self._pool_sizes(graph, context, rows)
        for cache in graph.borrowed:
            for kind in (cache.kind, cache.f16_kind):
                pages[kind] = target_limits.pages[kind]
        tree_rows = 0
        if STATE in pages:
            # A recurrent drafter keeps no checkpoints, and drafts in trees that can be taken back.
            workload = Workload(context, rows, self.settings.scheduler.parallel)
            pages[STATE] = STATE.pool_size(workload)
            tree_rows = target_limits.tree_rows

        limits = Limits(rows, logits_rows, context, pages, tree_rows)
        stages = self._draft_stages(graph, limits, target_stages)
        return DraftPlan(self._network, graph, limits, stages)

    def _draft_stages(
        self, graph: Graph, limits: Limits, target_stages: list[Stage]
    ) -> list[Stage]:
        devices = self.devices
        gpu_layers = requested_gpu_layers(self.settings.placement.spec_draft_ngl)
        residency = replace(target_stages[0].residency.holding_all, gpu_layers=gpu_layers)
        placer = self._placer(graph, limits, residency)
        if graph.borrowed:
            return placer.pipelined([self._device_of_borrowed_caches(graph, target_stages)], [])
        if devices.draft:
            return placer.pipelined([devices.draft], [])
        if devices.shards and devices.shards[-1].is_gpu:
            return placer.offloaded(devices.shards[-1])
        return placer.offloaded(devices.gpu)

    def _device_of_borrowed_caches(self, graph: Graph, target_stages: list[Stage]) -> Device:
        owners = {
            stage.device
            for stage in target_stages
            if any(cache in stage.graph.caches for cache in graph.borrowed)
        }
        if self.devices.draft:
            owners.add(self.devices.draft)
        if len(owners) > 1:
            raise InputError(
                "this drafter reads the KV cache of the model's last layers, so it and those "
                "layers must be on one device; change -ngl, the split or --draft-device",
                "draft_device",
            )
        return owners.pop()

    def _check_expert_top_k(self, plan: Plan) -> None:
        top_k = self.settings.lossy.expert_top_k
        if top_k > plan.experts_used:
            raise InputError(
                f"--expert-top-k is {top_k}, but the model uses {plan.experts_used} experts; "
                "it can only lower that number",
                "expert_top_k",
            )

    def _requested_slots(self, plan: Plan) -> int:
        """The expert slots in each layer that the settings ask for, or 0 to hold all experts."""
        memory = self.settings.memory
        needed = plan.experts_used
        if memory.moe_expert_cache_size or memory.moe_expert_cache_mib:
            slot_bytes = plan.footprint.slot_bytes
            slots = (
                memory.moe_expert_cache_size or (memory.moe_expert_cache_mib << 20) // slot_bytes
            )
            if slots < needed:
                raise InputError(
                    f"the expert cache would hold {slots} experts per layer, and one token needs "
                    f"{needed}; use at least --moe-expert-cache-size {needed} or "
                    f"--moe-expert-cache-mib {math.ceil(needed * slot_bytes / 2**20)}",
                    "moe_expert_cache_size",
                )
            return slots
        cpu_layers = self.settings.placement.n_cpu_moe
        if cpu_layers and plan.gpu:
            # The same share of the experts stays off the GPU, but it is spread over all layers.
            layers = len(plan.graph.mixtures)
            return max(plan.experts * (layers - cpu_layers) // layers, needed)
        return 0

    def _expert_profile(self, plan: Plan) -> Sequence[Sequence[float]]:
        source = self.settings.memory.moe_expert_profile
        return read_profile(source, self._file, plan.graph) if source else ()
