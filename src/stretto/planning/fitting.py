"""Choosing the plan: what gives way, and in which order, until the model fits."""

import logging
import math
from bisect import bisect_left
from dataclasses import replace

from stretto.backends.footprint import Footprint
from stretto.base.errors import DeviceError, InputError
from stretto.base.rules import Rules
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.cache_kinds import STATE
from stretto.models import DIVISIBLE, architecture, build_graph
from stretto.planning.devices import choose_devices
from stretto.planning.drafting import choose_network
from stretto.planning.placement import layer_cuts
from stretto.planning.plan import Plan
from stretto.planning.planner import SIDE_SHARE, USABLE, Planner, look_up_tables

log = logging.getLogger(__name__)

_LEAST_DEFAULT_CONTEXT = 512
_USEFUL_CONTEXT = 4096  # Rather than go below it, weights are left in the file.


def _with_margin(size: Footprint) -> int:
    """A context is roomy if its keys and values would fit twice."""
    return size.total + size.cache - size.states


def _without_slots(planner: Planner, plan: Plan, excess: float) -> Plan:
    """So many fewer in each layer, down to those that one token needs."""
    return planner.holding(plan, slots=max(plan.experts - math.ceil(excess), plan.experts_used))


def _fitted_to_host(planner: Planner, asked: Plan) -> Plan:
    """First the context gives way, then the look-up tables, and then the experts."""
    usable = asked.available * USABLE

    def is_roomy(plan: Plan) -> bool:
        return _with_margin(plan.in_ram) <= asked.available and not plan.overfull

    plan = planner.shortened(asked, _USEFUL_CONTEXT, is_roomy)
    if plan.footprint.total > usable and planner.settings.memory.lazy_mode == "auto":
        asked = planner.holding(asked, lazy=look_up_tables(plan.graph))
        plan = planner.shortened(asked, _USEFUL_CONTEXT, is_roomy)
    if plan.footprint.total > usable and plan.experts and not plan.residency.slots:
        share = asked.available * SIDE_SHARE * (1 + (STATE in plan.limits.pages))
        plan = planner.shortened(asked, _USEFUL_CONTEXT, lambda p: p.footprint.cache <= share)
        excess = (plan.footprint.total - usable) / plan.footprint.slot_bytes
        plan = _without_slots(planner, plan, excess)
        return planner.shortened(
            plan, _LEAST_DEFAULT_CONTEXT, lambda p: p.footprint.total <= usable
        )
    return planner.shortened(plan, _LEAST_DEFAULT_CONTEXT, is_roomy)


def _fitted_to_shards(planner: Planner, asked: Plan) -> Plan:
    def is_roomy(plan: Plan) -> bool:
        return plan.fits and all(_with_margin(plan.beside(s)) <= s.memory for s in plan.sizes)

    plan = planner.shortened(asked, _USEFUL_CONTEXT, is_roomy)
    if not plan.fits and planner.settings.memory.lazy_mode == "auto":
        plan = planner.holding(plan, lazy=look_up_tables(plan.graph))
    if not plan.fits and plan.experts and not plan.residency.slots:
        sizes = ((site, plan.beside(site)) for site in plan.sizes)
        excess = max((n.total - s.memory * USABLE) / n.slot_bytes for s, n in sizes if n.slot_bytes)
        plan = _without_slots(planner, plan, excess)
    return planner.shortened(plan, _LEAST_DEFAULT_CONTEXT, lambda plan: plan.fits)


def _fitted_to_device(planner: Planner, asked: Plan, memory: float) -> Plan:
    """First the context gives way, then the experts' slots, and then the first layers."""

    def fits(plan: Plan) -> bool:
        return not plan.overfull and plan.on_device.total <= memory

    plan = planner.shortened(
        asked, _USEFUL_CONTEXT, lambda p: fits(p) and p.fits and p.on_device.cache <= memory / 2
    )
    if not fits(plan) and plan.experts and not plan.residency.slots and plan.on_device.slot_bytes:
        excess = (plan.on_device.total - memory) / plan.on_device.slot_bytes
        hybrid = _without_slots(planner, plan, max(excess, 0))
        # Slots need a copy of every expert in RAM.
        plan = hybrid if hybrid.in_ram.total <= asked.available else plan
    if not fits(plan) and planner.settings.placement.n_gpu_layers == "auto":
        whole, counts = plan, range(1, plan.layers)
        most = bisect_left(
            counts, True, key=lambda n: not fits(planner.holding(whole, gpu_layers=n))
        )
        plan = planner.holding(plan, gpu_layers=max(most, 1))
    return planner.shortened(plan, _LEAST_DEFAULT_CONTEXT, fits)


def _fitted(planner: Planner) -> Plan:
    asked, devices = planner.as_asked(), planner.devices
    if planner.settings.memory.fit == "off":
        return asked
    if devices.gpu:
        return _fitted_to_device(planner, asked, devices.gpu.memory * USABLE)
    return _fitted_to_shards(planner, asked) if devices.shards else _fitted_to_host(planner, asked)


def _check_shards(file: ModelFile, settings: Settings) -> None:
    """Before any cluster is asked."""
    if len(settings.placement.shards) < 2:
        return
    graph = build_graph(file, 1)
    if not settings.placement.divides_tensors:
        layer_cuts(graph, [1] * len(settings.placement.shards))
    elif architecture(file) not in DIVISIBLE or graph.mixtures:
        raise InputError(
            f"a tensor split takes dense {', '.join(DIVISIBLE)} models, and this one is "
            f"{architecture(file)}; use --target-split-mode layer",
            "target_split_mode",
        )


def make_plan(file: ModelFile, settings: Settings) -> Plan:
    """Under `--device auto`, a model that does not fit with the GPU is planned without it."""
    Rules.load(settings.gpu.rules)
    _check_shards(file, settings)
    network = choose_network(file, settings)
    devices = choose_devices(settings.placement, drafts=network is not None)
    if devices.gpu and settings.placement.device == "auto":
        try:
            if (plan := _fitted(Planner(file, settings, network, devices))).fits:
                return plan
            log.warning("the model does not fit on %s, so the CPU runs it", devices.gpu)
        except DeviceError as error:
            log.warning("%s; the CPU runs the model", str(error).partition(";")[0])
        devices = replace(devices, gpu=None)
    return _fitted(Planner(file, settings, network, devices))
