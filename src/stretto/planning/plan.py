"""The memory plan: what lies on which device, and how large the context is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stretto.backends.footprint import Footprint
from stretto.backends.interface import RAM, Device, Stage
from stretto.backends.layout.pages import page_layout
from stretto.backends.residency import Residency
from stretto.base.files import human_size
from stretto.graph.program import Graph
from stretto.graph.split import layer_inputs
from stretto.graph.step import PAGE, Limits
from stretto.jit.targets import Target
from stretto.models.drafters.network import Kind, Network
from stretto.planning.devices import Devices
from stretto.planning.towers import TowerPlan


@dataclass(frozen=True)
class DraftPlan:
    """The part of a plan that concerns the drafter network."""

    network: Network
    graph: Graph
    limits: Limits
    stages: list[Stage]


@dataclass(frozen=True)
class Plan:
    """All that is decided about a model before it is loaded. It may not fit; see `fits`."""

    graph: Graph
    limits: Limits
    residency: Residency
    stages: list[Stage]
    target: Target
    devices: Devices
    sizes: Mapping[Device, Footprint]  # of the model and its drafter together
    draft: DraftPlan | None
    tower: TowerPlan | None = None  # whose memory is part of the CPU's size
    tower_notice: str = ""  # why a tower that was found is not used

    def _sum_over(self, counts: Callable[[Device], bool]) -> Footprint:
        return sum((size for device, size in self.sizes.items() if counts(device)), Footprint())

    @property
    def footprint(self) -> Footprint:
        """The memory on all devices together."""
        return sum(self.sizes.values(), Footprint())

    @property
    def in_ram(self) -> Footprint:
        """The memory in this machine's RAM, including that of a GPU which has none of its own."""
        return self._sum_over(lambda device: device.uses_ram)

    @property
    def on_gpu(self) -> Footprint:
        """The memory on the GPU that layers are offloaded to, or else on all GPUs together."""
        if self.devices.gpu:
            return self.in_domain_of(self.devices.gpu)
        return self._sum_over(lambda device: device.is_gpu)

    def in_domain_of(self, device: Device) -> Footprint:
        """The memory on all the devices in this device's memory domain."""
        return self._sum_over(lambda other: other.memory_domain == device.memory_domain)

    @property
    def available(self) -> int:
        """The bytes of RAM that were free for this model."""
        return self.devices.cpu.memory

    @property
    def overfull_device(self) -> Device | None:
        """A GPU, or a device on another machine, that cannot hold its part."""
        for device in self.sizes:
            if device.memory_domain == RAM:
                continue
            size = self.in_domain_of(device)
            if size.total > device.memory or not device.can_bind(size.largest_buffer):
                return device
        return None

    @property
    def fits(self) -> bool:
        return self.in_ram.total <= self.available and not self.overfull_device

    @property
    def threads(self) -> int:
        return self.stages[-1].device.threads

    @property
    def gpu(self) -> Device | None:
        """The GPU that layers are offloaded to, or else the first GPU among the shards."""
        if self.devices.gpu:
            return self.devices.gpu
        return next((shard for shard in self.devices.shards if shard.is_gpu), None)

    @property
    def device(self) -> str:
        """The name of the model's device, or its shards' names with commas between them."""
        devices = self.devices.shards or [self.devices.gpu or self.devices.cpu]
        return ",".join(device.name for device in devices)

    @property
    def can_burst(self) -> bool:
        """Whether the model's program implements `Bursting`, and the engine may use that.

        A single stage bursts if its back end can, and a layer split always does. Neither does if
        the host must act on each token before the next step.
        """
        has_expert_cache = self.slots < self.experts
        reads_features = self.draft is not None and self.draft.network.kind is not Kind.SIMPLE
        if reads_features or self.residency.lazy or self.graph.ngram_embeddings or has_expert_cache:
            return False
        first, *later = self.stages
        if not later:
            return first.device.backend.capabilities.bursts
        return len(self.devices.shards) > 1 and all(stage.graph.inputs for stage in later)

    @property
    def layers(self) -> int:
        """The number of layers. As in llama.cpp's `-ngl`, the output layer counts as one."""
        return len(layer_inputs(self.graph))

    @property
    def gpu_layers(self) -> int:
        return sum(len(layer_inputs(stage.graph)) for stage in self.stages if stage.device.is_gpu)

    @property
    def experts(self) -> int:
        """The number of experts in a layer, or 0 for a dense model."""
        return max((op.route.routing.experts for op in self.graph.mixtures), default=0)

    @property
    def experts_used(self) -> int:
        """The number of experts that one token uses in a layer."""
        return max((op.route.routing.ranks for op in self.graph.mixtures), default=0)

    @property
    def slots(self) -> int:
        """The number of experts of a layer that are held at a time."""
        return min(self.residency.slots or self.experts, self.experts)

    @property
    def cache_bits(self) -> float:
        """The KV cache's bits per value outside the f16 tail, with scales, means and padding."""
        caches = self.graph.caches
        if not any(cache.is_packed for cache in caches):
            return 16.0
        page_bytes = sum(page_layout(cache, is_packed=True).layer_bytes for cache in caches)
        values_per_token = sum(op.width for cache in caches for op in cache.inputs)
        return 8 * page_bytes / (PAGE * values_per_token)

    def _weight_details(self) -> list[str]:
        details = []
        if self.slots < self.experts:
            details.append(f"{self.slots} of {self.experts} experts per layer")
        details += sorted(f"{table.name} stays in the file" for table in self.residency.lazy)
        if self.tower:
            details.append(f"{human_size(self.tower.footprint.weights)} for the vision tower")
        for shard in self.devices.shards:
            details.append(f"{human_size(self.sizes[shard].weights)} on {shard.name}")
        if gpu := self.devices.gpu:
            used = f"{human_size(self.on_gpu.total)} of {human_size(gpu.memory)}"
            details.append(f"{self.gpu_layers} of {self.layers} layers on {gpu}, using {used}")
        return details

    def __str__(self) -> str:
        size = self.footprint
        weights = human_size(size.weights)
        if details := self._weight_details():
            weights += f" ({', '.join(details)})"
        return (
            f"memory plan: weights {weights}, "
            f"KV cache {human_size(size.cache)} for a context of {self.limits.context} tokens, "
            f"workspace {human_size(size.workspace)}; {human_size(self.available)} available"
        )
