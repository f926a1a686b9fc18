"""Which site runs which part of a model, and how much memory that takes at each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from stretto.backends.cpu import program as cpu
from stretto.backends.devices import Device, Stage
from stretto.backends.footprint import Footprint
from stretto.backends.residency import Residency
from stretto.backends.webgpu import hybrid, lowering
from stretto.base.errors import InputError
from stretto.base.settings import Settings
from stretto.graph.ops import Embed, Op, Sample
from stretto.graph.program import Graph
from stretto.graph.split import can_cut, layer_inputs, split
from stretto.graph.step import Limits
from stretto.graph.tensor_parallel import divide
from stretto.jit.targets import Target
from stretto.planning.devices import Devices

ALL_LAYERS = 1 << 20
_LARGEST_WEIGHT, _STEPS_A_DOUBLING = 1024, 4


def asked_layers(given: int | str) -> int:
    return ALL_LAYERS if isinstance(given, str) else given


def first_on_gpu(graph: Graph, gpu_layers: int) -> int:
    """Layers that share a cache stay together, on the CPU."""
    inputs = layer_inputs(graph)
    first = max(len(inputs) - gpu_layers, 0)
    cuts = (n for n in range(first, len(inputs)) if can_cut(graph, inputs[n]))
    return first and next(cuts, len(inputs))


def shard_weights(shards: Sequence[Device], settings: Settings) -> list[float]:
    """Free memory counts in coarse steps: its noise must not move a cut, and with it some bits."""
    if settings.placement.target_layer_split:
        return list(map(float, settings.placement.target_layer_split.split(",")))
    free = [
        max(each.memory, 1) / sum(s.memory_domain == each.memory_domain for s in shards)
        for each in shards
    ]
    steps = [round(_STEPS_A_DOUBLING * math.log2(each / max(free))) for each in free]
    return [math.ceil(_LARGEST_WEIGHT * 2 ** (n / _STEPS_A_DOUBLING)) for n in steps]


def layer_cuts(graph: Graph, weights: Sequence[float]) -> list[Op]:
    """What enters the first layer of each shard but the first."""
    inputs = layer_inputs(graph)[:-1]
    usable = [n for n in range(1, len(inputs)) if can_cut(graph, inputs[n])]
    if len(weights) > len(usable) + 1:
        shared = f", in {len(usable) + 1} runs that share no cache" * (
            len(usable) + 1 < len(inputs)
        )
        message = f"there are {len(weights)} shards and the model has {len(inputs)} layers{shared}"
        raise InputError(f"{message}; name fewer --target-devices", "target_devices")
    cuts = []
    for number, weight in enumerate(accumulate(weights[:-1])):
        later = len(weights) - 2 - number  # cuts that need a place behind this one
        wish = weight / sum(weights) * len(inputs)
        cuts.append(min(usable[: len(usable) - later], key=lambda n: abs(n - wish)))
        usable = usable[usable.index(cuts[-1]) + 1 :]
    return [inputs[n] for n in cuts]


def in_stages(
    graph: Graph,
    limits: Limits,
    residency: Residency,
    settings: Settings,
    host: Device,
    sites: Sequence[Device],
    cuts: Sequence[Op],
) -> list[Stage]:
    """The sites take turns at the cuts. For a GPU the host reads lazy tables, and may draw."""
    has_gpu, outputs = any(site.adapter for site in sites), graph.outputs.values()
    lazy = [
        op for op in graph.ops if has_gpu and isinstance(op, Embed) and op.table in residency.lazy
    ]
    draws = settings.gpu.backend_sampling is not False or not sites[-1].adapter
    ends: list[list[Op]] = [
        list(lazy),
        *([cut] for cut in cuts),
        [op for op in outputs if draws or not isinstance(op, Sample)],
    ]
    places = [host, *sites, host]
    if sites[0] is host and cuts:
        ends, places = [ends[0] + ends[1], *ends[2:]], places[1:]
    stages, uses = [], dict(zip(graph.mixtures, residency.profile, strict=False))
    for part, site in zip(split(graph, ends), places, strict=True):
        own = replace(residency, profile=[uses[op] for op in part.mixtures if uses])
        if part.outputs:
            stages.append(
                Stage(part, limits, own.holding_all if has_gpu and site is host else own, site)
            )
    return stages


def offloaded(
    graph: Graph, limits: Limits, residency: Residency, settings: Settings, devices: Devices
) -> list[Stage]:
    """With the last layers on the GPU, if there is one."""
    inputs, first, host = (
        layer_inputs(graph),
        first_on_gpu(graph, residency.gpu_layers),
        devices.host,
    )
    if not (devices.gpu and residency.gpu_layers) or (first and first == len(inputs)):
        return [Stage(graph, limits, residency, host)]
    sites, cuts = ([host, devices.gpu], [inputs[first]]) if first else ([devices.gpu], [])
    return in_stages(graph, limits, residency, settings, host, sites, cuts)


def stages_of(
    graph: Graph, limits: Limits, residency: Residency, settings: Settings, devices: Devices
) -> list[Stage]:
    if not (shards := devices.shards):
        return offloaded(graph, limits, residency, settings, devices)
    weights = shard_weights(shards, settings)
    if not settings.placement.divides_tensors:
        return in_stages(
            graph, limits, residency, settings, devices.host, shards, layer_cuts(graph, weights)
        )
    # Every share starts from the embeddings, but only the first needs their whole table.
    tables = frozenset(op.table for op in graph.ops if isinstance(op, Embed))
    return [
        Stage(share, limits, replace(residency, lazy=tables if n else residency.lazy), site)
        for n, (share, site) in enumerate(zip(divide(graph, weights), shards, strict=True))
    ]


def measure(
    stages: Sequence[Stage], drafting: Sequence[Stage], target: Target, host: Device
) -> dict[Device, Footprint]:
    """The sizes of pages are those of the model itself, and of slots those that can shrink."""
    sizes: dict[Device, Footprint] = defaultdict(Footprint)
    for site in dict.fromkeys(stage.site for stage in (*stages, *drafting)):
        own = [stage for stage in (*stages, *drafting) if stage.site is site]
        if site.adapter:
            lowered: list[lowering.Lowering] = []
            for s in own:
                lender = next(iter(lowered), None)
                lowered.append(
                    lowering.Lowering(
                        s.graph, s.limits, site.adapter, target, s.residency.slots, lender
                    )
                )
            found, cached = (
                lowering.footprint(lowered),
                [m.op for each in lowered for m in each.mixtures if m.from_host],
            )
            in_ram = cpu.footprint(
                [(hybrid.host_graph(op), hybrid.HOST_LIMITS, Residency()) for op in cached], target
            )
            sizes[host] += replace(sum(in_ram, Footprint()), slot_bytes=0)
        else:
            found = cpu.footprint([(s.graph, s.limits, s.residency) for s in own], target)
        holds_all = site is host and any(stage.site.adapter for stage in stages)
        for stage, size in zip(own, found, strict=True):
            size = size if stage in stages else replace(size, page_bytes={}, slot_bytes=0)
            sizes[site] += replace(size, slot_bytes=0) if holds_all else size
    return dict(sizes)
