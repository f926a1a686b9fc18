"""Choosing the plan: what gives way, and in which order, until the model fits in memory."""

import logging
import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace

from stretto.backends.footprint import Footprint
from stretto.backends.interface import Backend, Device, UnsupportedOpError
from stretto.base.errors import DeviceError, InputError
from stretto.base.settings import PlacementSettings, Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.cache_kinds import STATE
from stretto.jit.targets import choose_target
from stretto.models import architecture, build_graph, divisible_architectures
from stretto.models.drafters.network import Network
from stretto.planning.devices import Devices, choose_devices
from stretto.planning.drafting import choose_network
from stretto.planning.ledger import MemoryLedger
from stretto.planning.placement import layer_cuts
from stretto.planning.plan import Plan
from stretto.planning.planner import CACHE_SHARE, USABLE_SHARE, Planner, lookup_only_tables
from stretto.planning.towers import TowerPlan, choose_tower, plan_tower
from stretto.store.adapters import with_adapters

log = logging.getLogger(__name__)

# A default context shrinks to the first size before any weights give way, and to the second after.
_USEFUL_CONTEXT = 4096
_MIN_CONTEXT = 512


def make_plan(
    file: ModelFile,
    settings: Settings,
    ledger: MemoryLedger | None = None,
    failed: Collection[Backend] = (),
) -> Plan:
    """The plan for a model, within the memory that the ledger's other models leave free.

    If nothing fits, it is the smallest plan that was tried, which `validate_plan` refuses. A back
    end that lacks one of the model's ops hands its part to the next back end, with a notice. The
    back ends that have `failed` are passed over.
    """
    ledger = ledger or MemoryLedger()
    file = with_adapters(file, settings.adapters.choices)
    _check_split(file, settings.placement)
    network = choose_network(file, settings.speculation, offline=settings.source.offline)
    tower, notice = choose_tower(file, settings.pictures)
    if tower:
        tower_plan = plan_tower(tower, file, choose_target(settings.placement.cpu_target))
        plan = _plan_on_some_backend(file, settings, ledger, network, tower_plan, failed)
        if plan.fits or settings.pictures.mmproj:
            return plan
        notice = "the model takes no pictures, because there is no memory for its vision tower"
    plan = _plan_on_some_backend(file, settings, ledger, network, None, failed)
    return replace(plan, tower_notice=notice)


def _plan_on_some_backend(
    file: ModelFile,
    settings: Settings,
    ledger: MemoryLedger,
    network: Network | None,
    tower: TowerPlan | None,
    failed: Collection[Backend],
) -> Plan:
    skip = set(failed)
    while True:
        devices = choose_devices(
            settings.placement, ledger, has_drafter=network is not None, skip=skip
        )
        try:
            return _fit_with_or_without_gpu(file, settings, network, devices, tower)
        except UnsupportedOpError as error:
            from stretto.backends.registry import next_backend

            successor = next_backend(error.backend)
            if not successor:
                raise
            log.warning("%s, so the %s back end takes its place", error, successor.name)
            skip.add(error.backend)


def _check_split(file: ModelFile, settings: PlacementSettings) -> None:
    """Refuse a split that the model does not allow, before any cluster is contacted."""
    if len(settings.shards) < 2:
        return
    graph = build_graph(file, 1)
    if not settings.divides_tensors:
        layer_cuts(graph, [1] * len(settings.shards))
    elif architecture(file) not in divisible_architectures() or graph.mixtures:
        names = ", ".join(divisible_architectures())
        raise InputError(
            f"only dense {names} models can run tensor parallel, and this one is "
            f"{architecture(file)}; use --target-split-mode layer",
            "target_split_mode",
        )


def _fit_with_or_without_gpu(
    file: ModelFile,
    settings: Settings,
    network: Network | None,
    devices: Devices,
    tower: TowerPlan | None,
) -> Plan:
    """Under `--device auto`, a model that does not fit with the GPU is planned without it."""
    if devices.gpu and settings.placement.device == "auto":
        try:
            plan = _fit(Planner(file, settings, network, devices, tower))
            if plan.fits:
                return plan
            log.warning("the model does not fit on %s, so the CPU runs it", devices.gpu)
        except DeviceError as error:
            cause = str(error).partition(";")[0]
            log.warning("%s; the CPU runs the model", cause)
        devices = replace(devices, gpu=None)
    return _fit(Planner(file, settings, network, devices, tower))


def _fit(planner: Planner) -> Plan:
    requested = planner.requested_plan()
    if planner.settings.memory.fit == "off":
        return requested
    if planner.devices.gpu:
        return _fit_to_gpu(planner, requested, planner.devices.gpu)
    if planner.devices.shards:
        return _fit_to_shards(planner, requested)
    return _fit_to_ram(planner, requested)


def _with_margin(size: Footprint) -> int:
    """The bytes with the KV cache counted twice. A default context should leave that much room."""
    return size.total + size.kv_cache


def _can_cache_experts(plan: Plan) -> bool:
    """Whether the model has experts, and the user has left the size of their cache open."""
    return bool(plan.experts) and not plan.residency.slots


def _with_fewer_slots(planner: Planner, plan: Plan, excess_slots: float) -> Plan:
    """Hold so many fewer experts in each layer, but at least those that one token needs."""
    slots = max(plan.experts - math.ceil(excess_slots), plan.experts_used)
    return planner.with_residency(plan, slots=slots)


def _fit_to_ram(planner: Planner, requested: Plan) -> Plan:
    """First the context gives way, then the embedding tables, and then the experts."""
    usable = requested.available * USABLE_SHARE

    def fits(plan: Plan) -> bool:
        return plan.footprint.total <= usable

    def is_roomy(plan: Plan) -> bool:
        return _with_margin(plan.in_ram) <= plan.available and not plan.overfull_device

    plan = planner.shrink_context(requested, _USEFUL_CONTEXT, is_roomy)
    if not fits(plan) and planner.settings.memory.lazy_mode == "auto":
        requested = planner.with_residency(requested, lazy=lookup_only_tables(plan.graph))
        plan = planner.shrink_context(requested, _USEFUL_CONTEXT, is_roomy)
    if fits(plan) or not _can_cache_experts(plan):
        return planner.shrink_context(plan, _MIN_CONTEXT, is_roomy)

    cache_budget = requested.available * CACHE_SHARE
    if STATE in plan.limits.pages:
        cache_budget *= 2  # The recurrent states have a share of their own.
    plan = planner.shrink_context(
        requested, _USEFUL_CONTEXT, lambda plan: plan.footprint.cache <= cache_budget
    )
    excess_slots = (plan.footprint.total - usable) / plan.footprint.slot_bytes
    plan = _with_fewer_slots(planner, plan, excess_slots)
    return planner.shrink_context(plan, _MIN_CONTEXT, fits)


def _fit_to_shards(planner: Planner, requested: Plan) -> Plan:
    """The order is that of `_fit_to_ram`, and the fullest memory domain decides."""

    def is_roomy(plan: Plan) -> bool:
        return plan.fits and all(
            _with_margin(plan.in_domain_of(device)) <= device.memory for device in plan.sizes
        )

    plan = planner.shrink_context(requested, _USEFUL_CONTEXT, is_roomy)
    if not plan.fits and planner.settings.memory.lazy_mode == "auto":
        plan = planner.with_residency(plan, lazy=lookup_only_tables(plan.graph))
    if not plan.fits and _can_cache_experts(plan):
        sizes = {device: plan.in_domain_of(device) for device in plan.sizes}
        excess_slots = max(
            (size.total - device.memory * USABLE_SHARE) / size.slot_bytes
            for device, size in sizes.items()
            if size.slot_bytes
        )
        plan = _with_fewer_slots(planner, plan, excess_slots)
    return planner.shrink_context(plan, _MIN_CONTEXT, lambda plan: plan.fits)


def _fit_to_gpu(planner: Planner, requested: Plan, gpu: Device) -> Plan:
    """First the context gives way, then the expert slots, and then the first layers."""
    usable = gpu.memory * USABLE_SHARE

    def fits(plan: Plan) -> bool:
        return not plan.overfull_device and plan.on_gpu.total <= usable

    def is_roomy(plan: Plan) -> bool:
        return fits(plan) and plan.fits and plan.on_gpu.cache <= usable / 2

    plan = planner.shrink_context(requested, _USEFUL_CONTEXT, is_roomy)
    if not fits(plan) and _can_cache_experts(plan) and plan.on_gpu.slot_bytes:
        excess_slots = (plan.on_gpu.total - usable) / plan.on_gpu.slot_bytes
        hybrid = _with_fewer_slots(planner, plan, max(excess_slots, 0))
        if hybrid.in_ram.total <= hybrid.available:  # It needs a copy of every expert in RAM.
            plan = hybrid
    if not fits(plan) and planner.settings.placement.n_gpu_layers == "auto":
        all_on_gpu = plan

        def is_too_many(layers: int) -> bool:
            return not fits(planner.with_residency(all_on_gpu, gpu_layers=layers))

        # The range starts at 1, so the index of the first count that fails is the last that fits.
        most_layers = bisect_left(range(1, plan.layers), True, key=is_too_many)
        plan = planner.with_residency(plan, gpu_layers=max(most_layers, 1))
    return planner.shrink_context(plan, _MIN_CONTEXT, fits)
