"""Plans for one model and its settings, at any context and residency."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stretto.backends.devices import Device, Stage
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
from stretto.planning.placement import asked_layers, in_stages, measure, offloaded, stages_of
from stretto.planning.plan import DraftPlan, Plan

_MOST_DEFAULT_CONTEXT = 1 << 20
_LOGIT_ROWS = 32  # at a time, where a request wants them for a whole prompt
_DRAFT_ROWS = 256  # at least, in a drafter's step
_LARGE_TABLE = 4 << 30
USABLE = 0.9  # of the available memory, where weights fill it
SIDE_SHARE = 1 / 8  # of it, for recurrent states, and for the context where experts need the rest


def _records_at(plan: Plan, site: Device) -> int:
    """How many records of recurrent states its memory can afford."""
    size = plan.beside(site)
    spare = site.memory * SIDE_SHARE
    if (left := site.memory * USABLE - size.weights) > 0 and not site.adapter:
        spare = min(spare, left / 3)  # Where weights give way, as on a GPU, they do so first.
    return int(spare) // size.page_bytes[STATE] if STATE in size.page_bytes else 2**31


def look_up_tables(graph: Graph) -> frozenset[Tensor]:
    """Those that are not also the output layer."""
    multiplied = {op.weight.name for op in graph.ops if isinstance(op, Linear)}
    tables = (op.table for op in graph.ops if isinstance(op, Embed))
    return frozenset(table for table in tables if table.name not in multiplied)


class Planner:
    def __init__(
        self, file: ModelFile, settings: Settings, network: Network | None, devices: Devices
    ) -> None:
        self._file, self.settings, self._network, self.devices = file, settings, network, devices
        self._target = choose_target(settings.placement.cpu_target)
        self._lossy = Lossy(
            ExpertPruning(
                settings.lossy.expert_top_k or MAX_USED, settings.lossy.adaptive_experts or 1
            ),
            CACHE_FORMATS[settings.lossy.cache_type_k],
            CACHE_FORMATS[settings.lossy.cache_type_v],
            settings.lossy.fa_window or None,
        )

    def _pages(self, graph: Graph, context: int, rows: int) -> dict[CacheKind, int]:
        workload = Workload(
            context,
            rows,
            self.settings.scheduler.parallel,
            self.settings.prefix_cache.ctx_checkpoints,
        )
        return {kind: kind.pool_size(workload) for kind in graph.cache_kinds}

    def _draft(self, target: Graph, limits: Limits, stages: list[Stage]) -> DraftPlan | None:
        if not self._network:
            return None
        graph = self._network.build(target, limits.context)
        rows = max(stages[0].limits.rows, _DRAFT_ROWS)
        pages = self._pages(graph, limits.context, rows)
        pages |= {kind: limits.pages[kind] for c in graph.borrowed for kind in (c.kind, c.f16_kind)}
        wanted = MAX_TREE_ROWS if self._network.block else min(limits.logits_rows, MAX_TREE_ROWS)
        if STATE in pages:
            pages[STATE] = STATE.pool_size(
                Workload(limits.context, rows, self.settings.scheduler.parallel)
            )
        trees = limits.tree_rows * (STATE in pages)
        limits = Limits(rows, wanted, limits.context, pages, trees)
        return DraftPlan(self._network, graph, limits, self._draft_stages(graph, limits, stages))

    def _draft_stages(self, graph: Graph, limits: Limits, stages: list[Stage]) -> list[Stage]:
        settings, devices, site = self.settings, self.devices, self.devices.draft
        residency = replace(
            stages[0].residency.holding_all,
            gpu_layers=asked_layers(settings.placement.spec_draft_ngl),
        )
        if graph.borrowed:
            owners = {s.site for s in stages for cache in graph.borrowed if cache in s.graph.caches}
            if len(owners | {site} - {None}) > 1:
                raise InputError(
                    "this drafter reads the caches of the model's last layers, so it must be on "
                    "their one device; change -ngl, the split or --draft-device",
                    "draft_device",
                )
            (site,) = owners
        elif not site and devices.shards and devices.shards[-1].adapter:
            devices = replace(devices, gpu=devices.shards[-1])
        if site:
            return in_stages(graph, limits, residency, settings, devices.host, [site], [])
        return offloaded(graph, limits, residency, settings, devices)

    def sized(self, context: int, residency: Residency) -> Plan:
        settings, taps = self.settings, self._network.taps if self._network else ()
        graph = build_graph(self._file, context, self._lossy, taps)
        rows, trees = min(settings.scheduler.rows_per_step, context), 0
        if "none" not in settings.speculation.spec_types:
            trees = min(rows, max(settings.speculation.draft_nodes + 1, _LOGIT_ROWS))
        wanted = min(rows, max(settings.scheduler.parallel, _LOGIT_ROWS, trees))
        # Shards of layers take a large step in parts, one behind the other.
        flows = len(self.devices.shards) > 1 and not settings.placement.divides_tensors
        whole = min(settings.scheduler.batch_size, context) if flows else rows
        pages = self._pages(graph, context, whole)
        limits = Limits(whole, wanted, context, pages, trees)

        def plan_of(limits: Limits) -> Plan:
            devices, target = self.devices, self._target
            stages = stages_of(graph, replace(limits, rows=rows), residency, settings, devices)
            draft = self._draft(graph, limits, stages)
            sizes = measure(stages, draft.stages if draft else (), target, devices.host)
            return Plan(graph, limits, residency, stages, target, devices, sizes, draft)

        plan, changed = plan_of(limits), dict(pages)
        if settings.prefix_cache.cache_ram > 0 and FULL in pages and not plan.adapter:
            changed[FULL] += (settings.prefix_cache.cache_ram << 20) // plan.footprint.page_bytes[
                FULL
            ]
        if STATE in pages and settings.memory.fit == "on":
            affordable = min(_records_at(plan, site) for site in plan.sizes)
            changed[STATE] = min(pages[STATE], max(affordable, STATE.MIN_RECORDS))
        return plan if changed == pages else plan_of(replace(limits, pages=changed))

    def shortened(self, plan: Plan, least: int, is_enough: Callable[[Plan], bool]) -> Plan:
        """A context that the user did not choose is halved until that is enough."""
        while not (
            self.settings.scheduler.ctx_size or plan.limits.context <= least or is_enough(plan)
        ):
            plan = self.sized(max(plan.limits.context // 2, least), plan.residency)
        return plan

    def holding(self, plan: Plan, **changes: Any) -> Plan:
        residency = replace(plan.residency, **changes)
        return plan if residency == plan.residency else self.sized(plan.limits.context, residency)

    def as_asked(self) -> Plan:
        file, settings = self._file, self.settings
        # Free memory must never pick LongRoPE's factors.
        own = short_rope_context(file) or min(trained_context(file), _MOST_DEFAULT_CONTEXT)
        residency = Residency(
            adapts=not settings.memory.moe_expert_profile
            or settings.memory.moe_profile_adapt != "off",
            announces_rows=settings.memory.ple_prefetch,
            is_direct=settings.memory.load_mode == "dio",
            is_locked=settings.memory.load_mode == "mlock",
            gpu_layers=asked_layers(settings.placement.n_gpu_layers) if self.devices.gpu else 0,
            upload_share=settings.placement.moe_gpu_miss_fraction,
        )
        plan = self.sized(settings.scheduler.ctx_size or own, residency)
        least = {"on": 0, "auto": _LARGE_TABLE, "off": math.inf}[settings.memory.lazy_mode]
        lazy = frozenset(table for table in look_up_tables(plan.graph) if table.size > least)
        return self.holding(plan, lazy=lazy, **self._experts(plan))

    def _experts(self, plan: Plan) -> dict[str, Any]:
        settings, used, each = self.settings, plan.experts_used, plan.footprint.slot_bytes
        if not plan.experts:
            return {}
        asked = settings.lossy.expert_top_k
        if asked > used:
            message = f"--expert-top-k is {asked}, but the model uses {used} experts"
            raise InputError(f"{message}; it can only lower that", "expert_top_k")
        slots = (
            settings.memory.moe_expert_cache_size
            or (settings.memory.moe_expert_cache_mib << 20) // each
        )
        if slots < used and (
            settings.memory.moe_expert_cache_size or settings.memory.moe_expert_cache_mib
        ):
            raise InputError(
                f"the expert cache would hold {slots} experts a layer, and one token needs {used}; "
                f"use at least --moe-expert-cache-size {used} or --moe-expert-cache-mib "
                f"{-(-used * each >> 20)}",
                "moe_expert_cache_size",
            )
        has_gpu = self.devices.gpu or any(site.adapter for site in self.devices.shards)
        if settings.placement.n_cpu_moe and has_gpu and not slots:
            layers = len(plan.graph.mixtures)
            slots = max(plan.experts * (layers - settings.placement.n_cpu_moe) // layers, used)
        if not settings.memory.moe_expert_profile:
            return {"slots": slots}
        profile = read_profile(settings.memory.moe_expert_profile, self._file, plan.graph)
        return {"slots": slots, "profile": profile}
