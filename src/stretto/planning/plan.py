"""The memory plan: what is held and how large the context is, decided before anything loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stretto.backends.devices import HOST, Device, Stage
from stretto.backends.footprint import Footprint
from stretto.backends.layout.pages import page_layout
from stretto.backends.residency import Residency
from stretto.backends.webgpu.adapters import Adapter
from stretto.base.files import human_size
from stretto.graph.program import Graph
from stretto.graph.split import layer_inputs
from stretto.graph.step import PAGE, Limits
from stretto.jit.targets import Target
from stretto.models.drafters.network import Network
from stretto.planning.devices import Devices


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
    sizes: Mapping[Device, Footprint]
    draft: DraftPlan | None

    def _at(self, counts: Callable[[Device], object]) -> Footprint:
        return sum((size for site, size in self.sizes.items() if counts(site)), Footprint())

    @property
    def footprint(self) -> Footprint:
        return self._at(lambda site: True)

    @property
    def in_ram(self) -> Footprint:
        return self._at(
            lambda site: site.memory_domain == HOST or (site.adapter and site.adapter.shares_ram)
        )

    @property
    def on_device(self) -> Footprint:
        gpu = self.devices.gpu
        return self.beside(gpu) if gpu else self._at(lambda site: site.adapter)

    def beside(self, site: Device) -> Footprint:
        """Of all that share its memory."""
        return self._at(lambda other: other.memory_domain == site.memory_domain)

    @property
    def overfull(self) -> Device | None:
        """A GPU or another machine that cannot hold its part."""
        for site in (site for site in self.sizes if site.memory_domain != HOST):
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
