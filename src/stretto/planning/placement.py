"""Which device runs which part of a model, and how much memory that takes on each."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from stretto.backends.footprint import Footprint
from stretto.backends.interface import Device, Stage
from stretto.backends.residency import Residency
from stretto.base.errors import InputError
from stretto.base.settings import PlacementSettings
from stretto.graph.ops import Embed, Op, Sample
from stretto.graph.program import Graph
from stretto.graph.split import can_cut, layer_inputs, split
from stretto.graph.step import Limits
from stretto.graph.tensor_parallel import divide
from stretto.jit.targets import Target
from stretto.planning.devices import Devices

_ALL_LAYERS = 1 << 20  # more than any model has

# Free memory counts in coarse steps. Its noise must not move a cut, and with it some of the bits.
_STEPS_PER_DOUBLING = 4
_LARGEST_SHARD_WEIGHT = 1024


def requested_gpu_layers(value: int | str) -> int:
    """The count that `-ngl` asks for. "auto" starts from all layers, and fitting may lower it."""
    return _ALL_LAYERS if isinstance(value, str) else value


def _first_gpu_layer(graph: Graph, gpu_layers: int) -> int:
    """The index of the first layer on the GPU. Layers that share a KV cache are not separated."""
    inputs = layer_inputs(graph)
    if gpu_layers >= len(inputs):
        return 0
    candidates = range(len(inputs) - gpu_layers, len(inputs))
    return next((layer for layer in candidates if can_cut(graph, inputs[layer])), len(inputs))


def shard_weights(shards: Sequence[Device], settings: PlacementSettings) -> list[float]:
    """The proportions in which the shards share the model: the user's, or their free memory's."""
    if settings.target_layer_split:
        return [float(weight) for weight in settings.target_layer_split.split(",")]
    shards_in = Counter(shard.memory_domain for shard in shards)
    free = [max(shard.memory, 1) / shards_in[shard.memory_domain] for shard in shards]
    steps = [round(_STEPS_PER_DOUBLING * math.log2(each / max(free))) for each in free]
    return [math.ceil(_LARGEST_SHARD_WEIGHT * 2 ** (step / _STEPS_PER_DOUBLING)) for step in steps]


def layer_cuts(graph: Graph, weights: Sequence[float]) -> list[Op]:
    """Where a layer split cuts the graph: the hidden state that enters each shard but the first."""
    inputs = layer_inputs(graph)[:-1]  # The output layer stays with the last layer.
    candidates = [layer for layer in range(1, len(inputs)) if can_cut(graph, inputs[layer])]
    max_shards = len(candidates) + 1
    if len(weights) > max_shards:
        message = f"there are {len(weights)} shards and the model has {len(inputs)} layers"
        if max_shards < len(inputs):
            message += f", which form only {max_shards} groups that share no KV cache"
        raise InputError(f"{message}; name fewer --target-devices", "target_devices")

    cuts = []
    for index, weight_so_far in enumerate(accumulate(weights[:-1])):
        ideal = weight_so_far / sum(weights) * len(inputs)
        later_cuts = len(weights) - 2 - index  # Each needs a candidate behind this one.
        allowed = candidates[: len(candidates) - later_cuts]
        cut = min(allowed, key=lambda layer: abs(layer - ideal))
        cuts.append(inputs[cut])
        candidates = [layer for layer in candidates if layer > cut]
    return cuts


@dataclass(frozen=True)
class Placer:
    """Cuts one graph into stages, and gives each stage its device."""

    graph: Graph
    limits: Limits
    residency: Residency
    cpu: Device
    samples_on_gpu: bool

    def for_model(self, devices: Devices, settings: PlacementSettings) -> list[Stage]:
        """The stages of the target model, as the settings place it."""
        if not devices.shards:
            return self.offloaded(devices.gpu)
        weights = shard_weights(devices.shards, settings)
        if settings.divides_tensors:
            return self.tensor_parallel(devices.shards, weights)
        return self.pipelined(devices.shards, layer_cuts(self.graph, weights))

    def offloaded(self, gpu: Device | None) -> list[Stage]:
        """The last `residency.gpu_layers` layers go to the GPU, if any, and the rest to the CPU."""
        if gpu and self.residency.gpu_layers:
            inputs = layer_inputs(self.graph)
            first = _first_gpu_layer(self.graph, self.residency.gpu_layers)
            if first == 0:
                return self.pipelined([gpu], [])
            if first < len(inputs):
                return self.pipelined([self.cpu, gpu], [inputs[first]])
        return [Stage(self.graph, self.limits, self.residency, self.cpu)]

    def pipelined(self, devices: Sequence[Device], cuts: Sequence[Op]) -> list[Stage]:
        """A stage for each device, with one cut between each two.

        The CPU gets a stage before them if it must read lazy tables for a GPU, and one after them
        if it must sample for a GPU.
        """
        graph = self.graph
        has_gpu = any(device.is_gpu for device in devices)
        lookups: list[Op] = []
        if has_gpu:
            lazy = self.residency.lazy
            lookups = [op for op in graph.ops if isinstance(op, Embed) and op.table in lazy]
        outputs = list(graph.outputs.values())
        if devices[-1].is_gpu and not self.samples_on_gpu:
            outputs = [op for op in outputs if not isinstance(op, Sample)]

        # A stage ends at these ops. `split` adds a last stage for whatever is left.
        stage_ends = [lookups, *([cut] for cut in cuts), outputs]
        stage_devices = [self.cpu, *devices, self.cpu]
        if devices[0] is self.cpu and cuts:  # The first two stages would both be the CPU's.
            stage_ends[:2] = [[*lookups, cuts[0]]]
            del stage_devices[0]

        profile_of = dict(zip(graph.mixtures, self.residency.profile, strict=False))
        stages = []
        for part, device in zip(split(graph, stage_ends), stage_devices, strict=True):
            if not part.outputs:
                continue
            profile = [profile_of[op] for op in part.mixtures] if profile_of else []
            residency = replace(self.residency, profile=profile)
            if has_gpu and device is self.cpu:  # The expert slots are meant for the GPU.
                residency = residency.holding_all
            stages.append(Stage(part, self.limits, residency, device))
        return stages

    def tensor_parallel(self, devices: Sequence[Device], weights: Sequence[float]) -> list[Stage]:
        """A shard of every layer for each device."""
        # Every shard looks up the embeddings, but only the first holds their whole table.
        tables = frozenset(op.table for op in self.graph.ops if isinstance(op, Embed))
        without_tables = replace(self.residency, lazy=tables)
        shards = divide(self.graph, weights)
        return [
            Stage(shard, self.limits, self.residency if rank == 0 else without_tables, device)
            for rank, (shard, device) in enumerate(zip(shards, devices, strict=True))
        ]


def stages_by_device(stages: Sequence[Stage]) -> dict[Device, list[Stage]]:
    grouped: dict[Device, list[Stage]] = {}
    for stage in stages:
        grouped.setdefault(stage.device, []).append(stage)
    return grouped


def measure(
    stages: Sequence[Stage], draft_stages: Sequence[Stage], target: Target, cpu: Device
) -> dict[Device, Footprint]:
    """The memory that the model's and the drafter's stages take on each device.

    `page_bytes` counts only the model's pages, and `slot_bytes` only slots that fitting can give
    up. It raises `UnsupportedOpError` if a stage has an op that its back end lacks.
    """
    has_gpu = any(stage.device.is_gpu for stage in stages)
    sizes: dict[Device, Footprint] = defaultdict(Footprint)
    for device, own_stages in stages_by_device([*stages, *draft_stages]).items():
        for stage in own_stages:
            device.backend.require_support(stage.graph)
        footprints = device.backend.footprint(own_stages, target)
        if device.is_gpu:
            sizes[cpu] += footprints.on_cpu
        for stage, size in zip(own_stages, footprints.on_device, strict=True):
            if stage in draft_stages:
                size = replace(size, page_bytes={}, slot_bytes=0)
            elif has_gpu and device is cpu:
                size = replace(size, slot_bytes=0)
            sizes[device] += size
    return dict(sizes)
