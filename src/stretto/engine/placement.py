"""Which device runs which part of a model, and what that takes on each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

from stretto.backends.cpu import program as cpu
from stretto.backends.footprint import Footprint
from stretto.backends.residency import Residency
from stretto.backends.webgpu import check, hybrid, lowering
from stretto.backends.webgpu.adapters import Adapter, adapters, choose_adapter
from stretto.base import machine
from stretto.base.errors import DeviceError, InputError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.formats.weights import FORMATS
from stretto.graph.ops import Embed, Op, Sample
from stretto.graph.program import Graph
from stretto.graph.split import can_cut, layer_inputs, split
from stretto.graph.step import Limits
from stretto.jit.targets import Target, choose_target

log = logging.getLogger(__name__)

ALL_LAYERS = 1 << 20


def list_devices() -> list[str]:
    lines = [f"cpu ({machine.cpu_name()}): {human_size(machine.available_memory())} free"]
    try:
        return lines + [f"{each}: {human_size(each.memory)} free" for each in adapters()]
    except DeviceError as error:
        return [*lines, f"({error})"]


@cache
def _passes(adapter: Adapter) -> bool:
    try:
        if check.deviation(adapter, choose_target("native"), FORMATS["Q4_0"]) < check.TOLERANCE:
            return True
        log.warning("%s computes wrong results, and is not used; see `stretto gpu`", adapter)
    except DeviceError as error:
        log.warning("%s", error)
    return False


def adapter_for(settings: Settings) -> Adapter | None:
    """`auto` takes the first that is hardware and passes a quick check."""
    chosen = None
    if settings.device.startswith("gpu"):
        chosen = choose_adapter(int(settings.device.partition(":")[2] or 0))
    elif settings.device == "auto" and settings.n_gpu_layers != 0 and find_spec("wgpu"):
        try:
            hardware = (each for each in adapters() if each.kind != "software")
            chosen = next((each for each in hardware if _passes(replace(each, memory=0))), None)
        except DeviceError as error:
            log.warning("%s", error)
    if chosen and settings.kv_offload is False:
        raise InputError(
            "a cache stays with its layer: in place of --no-kv-offload, lower -ngl", "kv_offload"
        )
    return (
        replace(chosen, memory=settings.gpu_memory << 20)
        if chosen and settings.gpu_memory
        else chosen
    )


def asked_layers(given: int | str) -> int:
    return ALL_LAYERS if isinstance(given, str) else given


@dataclass(frozen=True, eq=False)
class Stage:
    graph: Graph
    limits: Limits
    residency: Residency
    is_on_gpu: bool


def first_on_gpu(graph: Graph, gpu_layers: int) -> int:
    """Layers that share a cache stay together, on the CPU."""
    inputs = layer_inputs(graph)
    first = max(len(inputs) - gpu_layers, 0)
    return first and next(
        (n for n in range(first, len(inputs)) if can_cut(graph, inputs[n])), len(inputs)
    )


def stages_of(
    graph: Graph, limits: Limits, residency: Residency, settings: Settings
) -> list[Stage]:
    """The CPU has the first layers and any lazy table, and draws if the GPU must not."""
    inputs, first = layer_inputs(graph), first_on_gpu(graph, residency.gpu_layers)
    if not residency.gpu_layers or (first and first == len(inputs)):
        return [Stage(graph, limits, residency, False)]
    front: list[Op] = [
        op for op in graph.ops if isinstance(op, Embed) and op.table in residency.lazy
    ]
    front += inputs[first : first + 1] * bool(first)
    on_gpu = [
        op
        for op in graph.outputs.values()
        if settings.backend_sampling is not False or not isinstance(op, Sample)
    ]
    return [
        Stage(part, limits, residency if n == 1 else residency.holding_all, n == 1)
        for n, part in enumerate(split(graph, [front, on_gpu]))
        if part.outputs
    ]


def measure(
    stages: Sequence[Stage], drafting: Sequence[Stage], target: Target, adapter: Adapter | None
) -> tuple[Footprint, Footprint]:
    """In RAM and on the GPU. The sizes of pages and slots are those of the model itself."""
    on_cpu, on_gpu = (
        [s for s in (*stages, *drafting) if s.is_on_gpu == side] for side in (False, True)
    )
    lowered: list[lowering.Lowering] = []
    for stage in on_gpu:
        assert adapter
        beside = next(iter(lowered), None)
        lowered.append(
            lowering.Lowering(
                stage.graph, stage.limits, adapter, target, stage.residency.slots, beside
            )
        )
    cached = [mixture.op for each in lowered for mixture in each.mixtures if mixture.from_host]
    graphs = [(s.graph, s.limits, s.residency) for s in on_cpu]
    graphs += [(hybrid.host_graph(op), hybrid.HOST_LIMITS, Residency()) for op in cached]

    def total(sizes: Sequence[Footprint], placed: Sequence[Stage]) -> Footprint:
        own = sum(stage in stages for stage in placed)
        others = (replace(size, page_bytes={}, slot_bytes=0) for size in sizes[own:])
        return sum([*sizes[:own], *others], Footprint())

    host = total(cpu.footprint(graphs, target), on_cpu)
    return replace(host, slot_bytes=host.slot_bytes * (not on_gpu)), total(
        lowering.footprint(lowered), on_gpu
    )
