"""The memory plan: what is held and how large the context is, decided before anything loads."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stretto.backends.cpu.pages import page_layout
from stretto.backends.footprint import Footprint
from stretto.backends.residency import Residency
from stretto.backends.sites import HOST, Site, Stage
from stretto.backends.webgpu.adapters import Adapter
from stretto.base.errors import DeviceError, InputError
from stretto.base.files import human_size
from stretto.base.rules import Rules
from stretto.base.settings import Settings
from stretto.engine.devices import Devices, choose_devices
from stretto.engine.drafting import choose_network
from stretto.engine.placement import (
    DIVISIBLE,
    asked_layers,
    in_stages,
    layer_cuts,
    measure,
    offloaded,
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
from stretto.models import architecture, build_graph, short_rope_context, trained_context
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
    devices: Devices
    sizes: Mapping[Site, Footprint]
    draft: DraftPlan | None

    def _at(self, counts: Callable[[Site], object]) -> Footprint:
        return sum((size for site, size in self.sizes.items() if counts(site)), Footprint())

    @property
    def footprint(self) -> Footprint:
        return self._at(lambda site: True)

    @property
    def in_ram(self) -> Footprint:
        return self._at(
            lambda site: site.home == HOST or (site.adapter and site.adapter.shares_ram)
        )

    @property
    def on_device(self) -> Footprint:
        gpu = self.devices.gpu
        return self.beside(gpu) if gpu else self._at(lambda site: site.adapter)

    def beside(self, site: Site) -> Footprint:
        """Of all that share its memory."""
        return self._at(lambda other: other.home == site.home)

    @property
    def overfull(self) -> Site | None:
        """A GPU or another machine that cannot hold its part."""
        for site in (site for site in self.sizes if site.home != HOST):
            size = self.beside(site)
            if size.total > site.memory or (
                site.adapter and size.largest > site.adapter.binding_limit
            ):
                return site
        return None

    @property
    def fits(self) -> bool:
        return self.in_ram.total <= self.available and not self.overfull

    @property
    def available(self) -> int:
        return self.devices.host.memory

    @property
    def threads(self) -> int:
        return self.stages[-1].site.threads

    @property
    def adapter(self) -> Adapter | None:
        sites = (self.devices.gpu, *self.devices.shards)
        return next((site.adapter for site in sites if site and site.adapter), None)

    @property
    def can_burst(self) -> bool:
        """On a GPU alone, or through shards of layers."""
        first, *later = self.stages
        flows = len(self.devices.shards) > 1 and all(stage.graph.inputs for stage in later)
        is_suited = flows or (first.site.adapter is not None and not later)
        needs_host = self.residency.lazy or self.graph.hashed or self.slots < self.experts
        return is_suited and not (self.draft or needs_host)

    @property
    def layers(self) -> int:
        """With the output layer."""
        return len(layer_inputs(self.graph))

    @property
    def gpu_layers(self) -> int:
        return sum(len(layer_inputs(stage.graph)) for stage in self.stages if stage.site.adapter)

    @property
    def device(self) -> str:
        sites = self.devices.shards or [self.devices.gpu or self.devices.host]
        return ",".join(site.name for site in sites)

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
        parts += (
            f"{human_size(self.sizes[site].weights)} on {site.name}" for site in self.devices.shards
        )
        if self.adapter and not self.devices.shards:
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
    needed, spare = parallel * each + pages_for(rows), checkpoints * each
    if window == TAIL:  # They must not outweigh what packing saves.
        spare = min(spare, pages_for(context) // 16)
    return min(pages_for(context), needed + spare)


def _records_at(plan: Plan, site: Site) -> int:
    """How many records of recurrent states its memory can afford."""
    size = plan.beside(site)
    spare = site.memory * _SIDE_SHARE
    if (left := site.memory * _USABLE - size.weights) > 0 and not site.adapter:
        spare = min(spare, left / 3)  # Where weights give way, as on a GPU, they do so first.
    return int(spare) // size.page_bytes[STATE] if STATE in size.page_bytes else 2**31


def _look_up_tables(graph: Graph) -> frozenset[Tensor]:
    """Those that are not also the output layer."""
    multiplied = {op.weight.name for op in graph.ops if isinstance(op, Linear)}
    tables = (op.table for op in graph.ops if isinstance(op, Embed))
    return frozenset(table for table in tables if table.name not in multiplied)


class _Planner:
    def __init__(
        self, file: ModelFile, settings: Settings, network: Network | None, devices: Devices
    ) -> None:
        self._file, self._settings, self._network, self._devices = file, settings, network, devices
        self._target, self.available = choose_target(settings.cpu_target), devices.host.memory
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
        graph = self._network.build(target, limits.context)
        rows = max(stages[0].limits.rows, _DRAFT_ROWS)
        pages = self._pages(graph, limits.context, rows)
        pages |= {w: limits.pages[w] for c in graph.borrowed for w in (c.window, c.exact_window)}
        wanted = MAX_TREE_ROWS if self._network.block else min(limits.wanted, MAX_TREE_ROWS)
        if STATE in pages:
            pages[STATE] = min(
                pages[STATE], max(RECORDS_EACH * self._settings.parallel, MOST_RECORDS)
            )
        trees = limits.tree_rows * (STATE in pages)
        limits = Limits(rows, wanted, limits.context, pages, trees)
        return DraftPlan(self._network, graph, limits, self._draft_stages(graph, limits, stages))

    def _draft_stages(self, graph: Graph, limits: Limits, stages: list[Stage]) -> list[Stage]:
        settings, devices, site = self._settings, self._devices, self._devices.draft
        residency = replace(
            stages[0].residency.holding_all, gpu_layers=asked_layers(settings.spec_draft_ngl)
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
        settings, taps = self._settings, self._network.taps if self._network else ()
        graph = build_graph(self._file, context, self._lossy, taps)
        rows, trees = min(settings.rows_per_step, context), 0
        if "none" not in settings.spec_types:
            trees = min(rows, max(settings.draft_nodes + 1, _LOGIT_ROWS))
        wanted = min(rows, max(settings.parallel, _LOGIT_ROWS, trees))
        # Shards of layers take a large step in parts, one behind the other.
        flows = len(self._devices.shards) > 1 and not settings.divides_tensors
        whole = min(settings.batch_size, context) if flows else rows
        pages = self._pages(graph, context, whole)
        limits = Limits(whole, wanted, context, pages, trees)

        def plan_of(limits: Limits) -> Plan:
            devices, target = self._devices, self._target
            stages = stages_of(graph, replace(limits, rows=rows), residency, settings, devices)
            draft = self._draft(graph, limits, stages)
            sizes = measure(stages, draft.stages if draft else (), target, devices.host)
            return Plan(graph, limits, residency, stages, target, devices, sizes, draft)

        plan, changed = plan_of(limits), dict(pages)
        if settings.cache_ram > 0 and None in pages and not plan.adapter:
            changed[None] += (settings.cache_ram << 20) // plan.footprint.page_bytes[None]
        if STATE in pages and settings.fit == "on":
            affordable = min(_records_at(plan, site) for site in plan.sizes)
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
            gpu_layers=asked_layers(settings.n_gpu_layers) if self._devices.gpu else 0,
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
        has_gpu = self._devices.gpu or any(site.adapter for site in self._devices.shards)
        if settings.n_cpu_moe and has_gpu and not slots:
            layers = len(plan.graph.mixtures)
            slots = max(plan.experts * (layers - settings.n_cpu_moe) // layers, used)
        if not settings.moe_expert_profile:
            return {"slots": slots}
        path = Path(settings.moe_expert_profile).expanduser()
        return {"slots": slots, "profile": read_profile(path, self._file, plan.graph)}

    def fitted(self, asked: Plan) -> Plan:
        """First the context gives way, then the look-up tables, and then the experts."""
        usable = self.available * _USABLE

        def is_roomy(plan: Plan) -> bool:
            size = plan.in_ram
            return size.total + size.cache - size.states <= self.available and not plan.overfull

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

    def fitted_to_shards(self, asked: Plan) -> Plan:
        def is_roomy(plan: Plan) -> bool:
            sizes = ((site, plan.beside(site)) for site in plan.sizes)
            return plan.fits and all(n.total + n.cache - n.states <= s.memory for s, n in sizes)

        plan = self.shortened(asked, _USEFUL_CONTEXT, is_roomy)
        if not plan.fits and self._settings.lazy_mode == "auto":
            plan = self.holding(plan, lazy=_look_up_tables(plan.graph))
        if not plan.fits and plan.experts and not plan.residency.slots:
            sizes = ((site, plan.beside(site)) for site in plan.sizes)
            excess = max(
                (n.total - s.memory * _USABLE) / n.slot_bytes for s, n in sizes if n.slot_bytes
            )
            plan = self.holding(
                plan, slots=max(plan.experts - math.ceil(excess), plan.experts_used)
            )
        return self.shortened(plan, _LEAST_DEFAULT_CONTEXT, lambda plan: plan.fits)

    def fitted_to_device(self, asked: Plan, memory: float) -> Plan:
        """First the context gives way, then the experts' slots, and then the first layers."""

        def fits(plan: Plan) -> bool:
            return not plan.overfull and plan.on_device.total <= memory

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
            hybrid = self.holding(plan, slots=max(plan.experts - max(excess, 0), plan.experts_used))
            # Slots need a copy of every expert in RAM.
            plan = hybrid if hybrid.in_ram.total <= self.available else plan
        if not fits(plan) and self._settings.n_gpu_layers == "auto":
            whole, counts = plan, range(1, plan.layers)
            most = bisect_left(
                counts, True, key=lambda n: not fits(self.holding(whole, gpu_layers=n))
            )
            plan = self.holding(plan, gpu_layers=max(most, 1))
        return self.shortened(plan, _LEAST_DEFAULT_CONTEXT, fits)

    def planned(self) -> Plan:
        asked, devices = self.as_asked(), self._devices
        if self._settings.fit == "off":
            return asked
        if devices.gpu:
            return self.fitted_to_device(asked, devices.gpu.memory * _USABLE)
        return self.fitted_to_shards(asked) if devices.shards else self.fitted(asked)


def _check_shards(file: ModelFile, settings: Settings) -> None:
    """Before any cluster is asked."""
    if len(settings.shards) < 2:
        return
    graph = build_graph(file, 1)
    if not settings.divides_tensors:
        layer_cuts(graph, [1] * len(settings.shards))
    elif architecture(file) not in DIVISIBLE or graph.mixtures:
        raise InputError(
            f"a tensor split takes dense {', '.join(DIVISIBLE)} models, and this one is "
            f"{architecture(file)}; use --target-split-mode layer",
            "target_split_mode",
        )


def make_plan(file: ModelFile, settings: Settings) -> Plan:
    """Under `--device auto`, a model that does not fit with the GPU is planned without it."""
    Rules.load(settings.rules)
    _check_shards(file, settings)
    network = choose_network(file, settings)
    devices = choose_devices(settings, drafts=network is not None)
    if devices.gpu and settings.device == "auto":
        try:
            if (plan := _Planner(file, settings, network, devices).planned()).fits:
                return plan
            log.warning("the model does not fit on %s, so the CPU runs it", devices.gpu)
        except DeviceError as error:
            log.warning("%s; the CPU runs the model", str(error).partition(";")[0])
        devices = replace(devices, gpu=None)
    return _Planner(file, settings, network, devices).planned()
