"""The memory plan: what is held and how large the context is, decided before anything loads."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stretto.backends.cpu.pages import page_layout
from stretto.backends.footprint import Footprint
from stretto.backends.residency import Residency
from stretto.backends.webgpu.adapters import Adapter
from stretto.base import machine
from stretto.base.errors import DeviceError, InputError
from stretto.base.files import human_size
from stretto.base.rules import Rules
from stretto.base.settings import Settings
from stretto.engine.drafting import choose_network
from stretto.engine.placement import (
    Stage,
    adapter_for,
    asked_layers,
    first_on_gpu,
    measure,
    stages_of,
)
from stretto.engine.profile import read_profile
from stretto.engine.scheduler import RECORDS_EACH
from stretto.formats.caches import CACHE_FORMATS
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.experts import MAX_USED, Thinning
from stretto.graph.ops import Embed, Linear
from stretto.graph.program import Graph
from stretto.graph.split import layer_inputs
from stretto.graph.step import (
    MAX_TREE_ROWS,
    PAGE,
    STATE,
    TAIL,
    TAIL_PAGES,
    Limits,
    Window,
    pages_for,
)
from stretto.jit.targets import Target, choose_target
from stretto.memory.sequence import MOST_RECORDS
from stretto.models import build_graph, short_rope_context, trained_context
from stretto.models.drafters.network import Network
from stretto.models.lossy import Lossy

log = logging.getLogger(__name__)

_LEAST_DEFAULT_CONTEXT = 512
_USEFUL_CONTEXT = 4096  # Rather than go below it, weights are left in the file.
_MOST_DEFAULT_CONTEXT = 1 << 20
_LOGIT_ROWS = 32  # at a time, where a request wants them for a whole prompt
_DRAFT_ROWS = 256  # at least, in a drafter's step
_LARGE_TABLE = 4 << 30
_USABLE = 0.9  # of the available memory, where weights fill it
_SIDE_SHARE = 1 / 8  # of it, for recurrent states, and for the context where experts need the rest


@dataclass(frozen=True)
class DraftPlan:
    network: Network
    graph: Graph
    limits: Limits
    stages: list[Stage]


@dataclass(frozen=True)
class Plan:
    graph: Graph
    limits: Limits
    residency: Residency
    stages: list[Stage]
    target: Target
    threads: int
    adapter: Adapter | None
    on_host: Footprint
    on_device: Footprint
    available: int  # of RAM
    draft: DraftPlan | None

    @property
    def footprint(self) -> Footprint:
        return self.on_host + self.on_device

    @property
    def in_ram(self) -> Footprint:
        return self.footprint if self.adapter and self.adapter.shares_ram else self.on_host

    @property
    def fits(self) -> bool:
        return self.in_ram.total <= self.available and self.fits_device

    @property
    def fits_device(self) -> bool:
        size, adapter = self.on_device, self.adapter
        return not adapter or (
            size.total <= adapter.memory and size.largest <= adapter.binding_limit
        )

    @property
    def layers(self) -> int:
        """With the output layer."""
        return len(layer_inputs(self.graph))

    @property
    def gpu_layers(self) -> int:
        return self.layers - first_on_gpu(self.graph, self.residency.gpu_layers)

    @property
    def device(self) -> str:
        return f"gpu:{self.adapter.number}" if self.adapter else "cpu"

    @property
    def experts(self) -> int:
        return max((op.route.routing.experts for op in self.graph.mixtures), default=0)

    @property
    def experts_used(self) -> int:
        return max((op.route.routing.ranks for op in self.graph.mixtures), default=0)

    @property
    def slots(self) -> int:
        return min(self.residency.slots or self.experts, self.experts)

    @property
    def cache_bits(self) -> float:
        """For each key and value outside the f16 tail, with scales, means and padding."""
        caches = self.graph.caches
        size = sum(page_layout(cache, is_packed=True).layer_bytes for cache in caches)
        values = sum(op.width for cache in caches for op in cache.inputs)
        return 8 * size / (PAGE * values) if any(cache.is_packed for cache in caches) else 16.0

    def __str__(self) -> str:
        size, parts = self.footprint, []
        if self.slots < self.experts:
            parts.append(f"{self.slots} of {self.experts} experts a layer")
        parts += sorted(f"{table.name} stays in the file" for table in self.residency.lazy)
        if self.adapter:
            held = f"{human_size(self.on_device.total)} of {human_size(self.adapter.memory)}"
            parts.append(f"{self.gpu_layers} of {self.layers} layers on {self.adapter}, in {held}")
        detail = f" ({', '.join(parts)})" if parts else ""
        return (
            f"memory plan: weights {human_size(size.weights)}{detail}, "
            f"a context of {self.limits.context} tokens {human_size(size.cache)}, "
            f"workspace {human_size(size.workspace)}; {human_size(self.available)} available"
        )


def pool_pages(window: Window, context: int, rows: int, parallel: int, checkpoints: int = 0) -> int:
    """Sequences share one context's worth of pages. Of a window, each needs only that much."""
    if window is None:
        return pages_for(context)
    if window == STATE:
        return max(RECORDS_EACH * (parallel + checkpoints), MOST_RECORDS)
    each = TAIL_PAGES + 2 if window == TAIL else pages_for(window) + 2
    return min(pages_for(context), (parallel + checkpoints) * each + pages_for(rows))


def _look_up_tables(graph: Graph) -> frozenset[Tensor]:
    """Those that are not also the output layer."""
    multiplied = {op.weight.name for op in graph.ops if isinstance(op, Linear)}
    tables = (op.table for op in graph.ops if isinstance(op, Embed))
    return frozenset(table for table in tables if table.name not in multiplied)


class _Planner:
    def __init__(self, file: ModelFile, settings: Settings, adapter: Adapter | None) -> None:
        self._file, self._settings, self._adapter = file, settings, adapter
        self._target, self.available = (
            choose_target(settings.cpu_target),
            machine.available_memory(),
        )
        self._network = choose_network(file, settings)
        self._lossy = Lossy(
            Thinning(settings.expert_top_k or MAX_USED, settings.adaptive_experts or 1),
            CACHE_FORMATS[settings.cache_type_k],
            CACHE_FORMATS[settings.cache_type_v],
            settings.fa_window or None,
        )

    def _pages(self, graph: Graph, context: int, rows: int) -> dict[Window, int]:
        parallel, checkpoints = self._settings.parallel, self._settings.ctx_checkpoints
        return {w: pool_pages(w, context, rows, parallel, checkpoints) for w in graph.windows}

    def _draft(self, target: Graph, limits: Limits, stages: list[Stage]) -> DraftPlan | None:
        if not self._network:
            return None
        graph, rows = self._network.build(target, limits.context), max(limits.rows, _DRAFT_ROWS)
        pages = self._pages(graph, limits.context, rows)
        pages |= {w: limits.pages[w] for c in graph.borrowed for w in (c.window, c.exact_window)}
        wanted = MAX_TREE_ROWS if self._network.block else min(limits.wanted, MAX_TREE_ROWS)
        if STATE in pages:
            pages[STATE] = min(
                pages[STATE], max(RECORDS_EACH * self._settings.parallel, MOST_RECORDS)
            )
        trees = limits.tree_rows * (STATE in pages)
        limits, layers = (
            Limits(rows, wanted, limits.context, pages, trees),
            self._settings.spec_draft_ngl,
        )
        if graph.borrowed:
            sides = {
                s.is_on_gpu for s in stages for cache in graph.borrowed if cache in s.graph.caches
            }
            if len(sides) > 1:
                raise InputError(
                    "-ngl parts the caches that the drafter reads; raise it", "n_gpu_layers"
                )
            layers = "all" if True in sides else 0
        residency = replace(
            stages[0].residency.holding_all, gpu_layers=asked_layers(layers) * bool(self._adapter)
        )
        return DraftPlan(
            self._network, graph, limits, stages_of(graph, limits, residency, self._settings)
        )

    def sized(self, context: int, residency: Residency) -> Plan:
        settings, taps = self._settings, self._network.taps if self._network else ()
        graph = build_graph(self._file, context, self._lossy, taps)
        rows, trees = min(settings.rows_per_step, context), 0
        if "none" not in settings.spec_types:
            trees = min(rows, max(settings.draft_nodes + 1, _LOGIT_ROWS))
        pages = self._pages(graph, context, rows)
        limits = Limits(
            rows, min(rows, max(settings.parallel, _LOGIT_ROWS, trees)), context, pages, trees
        )

        def plan_of(limits: Limits) -> Plan:
            stages, target = stages_of(graph, limits, residency, settings), self._target
            draft = self._draft(graph, limits, stages)
            sizes = measure(stages, draft.stages if draft else (), target, self._adapter)
            return Plan(
                graph,
                limits,
                residency,
                stages,
                target,
                settings.workers,
                self._adapter,
                *sizes,
                self.available,
                draft,
            )

        plan, changed = plan_of(limits), dict(pages)
        if settings.cache_ram > 0 and None in pages:
            changed[None] += (settings.cache_ram << 20) // plan.footprint.page_bytes[None]
        if STATE in pages and settings.fit == "on":
            size = plan.footprint
            memory = self._adapter.memory if self._adapter else self.available
            spare = min(memory * _SIDE_SHARE, (memory * _USABLE - size.weights) / 3)
            affordable = int(spare) // size.page_bytes[STATE]
            changed[STATE] = min(pages[STATE], max(affordable, MOST_RECORDS))
        return plan if changed == pages else plan_of(replace(limits, pages=changed))

    def shortened(self, plan: Plan, least: int, is_enough: Callable[[Plan], bool]) -> Plan:
        """A context that the user did not choose is halved until that is enough."""
        while not (self._settings.ctx_size or plan.limits.context <= least or is_enough(plan)):
            plan = self.sized(max(plan.limits.context // 2, least), plan.residency)
        return plan

    def holding(self, plan: Plan, **changes: Any) -> Plan:
        residency = replace(plan.residency, **changes)
        return plan if residency == plan.residency else self.sized(plan.limits.context, residency)

    def as_asked(self) -> Plan:
        file, settings = self._file, self._settings
        # Free memory must never pick LongRoPE's factors.
        own = short_rope_context(file) or min(trained_context(file), _MOST_DEFAULT_CONTEXT)
        residency = Residency(
            adapts=not settings.moe_expert_profile or settings.moe_profile_adapt != "off",
            announces_rows=settings.ple_prefetch,
            is_direct=settings.load_mode == "dio",
            is_locked="mlock" in settings.load_mode,
            gpu_layers=asked_layers(settings.n_gpu_layers) if self._adapter else 0,
            upload_share=settings.moe_gpu_miss_fraction,
        )
        plan = self.sized(settings.ctx_size or own, residency)
        least = {"on": 0, "auto": _LARGE_TABLE, "off": math.inf}[settings.lazy_mode]
        lazy = frozenset(table for table in _look_up_tables(plan.graph) if table.size > least)
        return self.holding(plan, lazy=lazy, **self._experts(plan))

    def _experts(self, plan: Plan) -> dict[str, Any]:
        settings, used, each = self._settings, plan.experts_used, plan.footprint.slot_bytes
        if not plan.experts:
            return {}
        if settings.expert_top_k > used:
            message = (
                f"--expert-top-k is {settings.expert_top_k}, but the model uses {used} experts"
            )
            raise InputError(f"{message}; it can only lower that", "expert_top_k")
        slots = settings.moe_expert_cache_size or (settings.moe_expert_cache_mib << 20) // each
        if slots < used and (settings.moe_expert_cache_size or settings.moe_expert_cache_mib):
            raise InputError(
                f"the expert cache would hold {slots} experts a layer, and one token needs {used}; "
                f"use at least --moe-expert-cache-size {used} or --moe-expert-cache-mib "
                f"{-(-used * each >> 20)}",
                "moe_expert_cache_size",
            )
        if not settings.moe_expert_profile:
            return {"slots": slots}
        path = Path(settings.moe_expert_profile).expanduser()
        return {"slots": slots, "profile": read_profile(path, self._file, plan.graph)}

    def fitted(self, asked: Plan) -> Plan:
        """First the context gives way, then the look-up tables, and then the experts."""
        usable = self.available * _USABLE

        def is_roomy(plan: Plan) -> bool:
            size = plan.footprint
            return size.total + size.cache - size.states <= self.available

        plan = self.shortened(asked, _USEFUL_CONTEXT, is_roomy)
        if plan.footprint.total > usable and self._settings.lazy_mode == "auto":
            asked = self.holding(asked, lazy=_look_up_tables(plan.graph))
            plan = self.shortened(asked, _USEFUL_CONTEXT, is_roomy)
        if plan.footprint.total > usable and plan.experts and not plan.residency.slots:
            share = self.available * _SIDE_SHARE * (1 + (STATE in plan.limits.pages))
            plan = self.shortened(asked, _USEFUL_CONTEXT, lambda p: p.footprint.cache <= share)
            excess = math.ceil((plan.footprint.total - usable) / plan.footprint.slot_bytes)
            plan = self.holding(plan, slots=max(plan.experts - excess, plan.experts_used))
            return self.shortened(
                plan, _LEAST_DEFAULT_CONTEXT, lambda p: p.footprint.total <= usable
            )
        return self.shortened(plan, _LEAST_DEFAULT_CONTEXT, is_roomy)

    def fitted_to_device(self, asked: Plan, memory: float) -> Plan:
        """First the context gives way, then the experts' slots, and then the first layers."""

        def fits(plan: Plan) -> bool:
            return plan.fits_device and plan.on_device.total <= memory

        plan = self.shortened(
            asked, _USEFUL_CONTEXT, lambda p: fits(p) and p.fits and p.on_device.cache <= memory / 2
        )
        if (
            not fits(plan)
            and plan.experts
            and not plan.residency.slots
            and plan.on_device.slot_bytes
        ):
            excess = math.ceil((plan.on_device.total - memory) / plan.on_device.slot_bytes)
            plan = self.holding(plan, slots=max(plan.experts - max(excess, 0), plan.experts_used))
        if not fits(plan) and self._settings.n_gpu_layers == "auto":
            whole, counts = plan, range(1, plan.layers)
            most = bisect_left(
                counts, True, key=lambda n: not fits(self.holding(whole, gpu_layers=n))
            )
            plan = self.holding(plan, gpu_layers=max(most, 1))
        return self.shortened(plan, _LEAST_DEFAULT_CONTEXT, fits)


def make_plan(file: ModelFile, settings: Settings) -> Plan:
    """Under `--device auto`, a model that does not fit with the GPU is planned without it."""
    Rules.load(settings.rules)
    if adapter := adapter_for(settings):
        try:
            plan = (planner := _Planner(file, settings, adapter)).as_asked()
            if settings.fit == "on":
                plan = planner.fitted_to_device(plan, adapter.memory * _USABLE)
            if plan.fits or settings.device != "auto":
                return plan
            log.warning("the model does not fit on %s, so the CPU runs it", adapter)
        except DeviceError as error:
            if settings.device != "auto":
                raise
            log.warning("%s; the CPU runs the model", str(error).partition(";")[0])
    planner = _Planner(file, settings, None)
    return planner.fitted(planner.as_asked()) if settings.fit == "on" else planner.as_asked()
