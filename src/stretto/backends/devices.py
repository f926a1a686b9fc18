"""A site is a place where programs run, and a stage is the part of a graph that one of them has."""

from dataclasses import dataclass

from stretto.backends.residency import Residency
from stretto.backends.webgpu.adapters import Adapter
from stretto.graph.program import Graph
from stretto.graph.step import Limits

HOST = "this machine"


@dataclass(frozen=True, eq=False)
class Device:
    name: str  # as a user writes it
    threads: int
    memory: int  # that is free for all the sites with this `memory_domain`
    memory_domain: str = HOST
    adapter: Adapter | None = None
    is_remote: bool = False
    node: str | None = None  # Ray's id for it; None on a Ray that is yet to start

    def __str__(self) -> str:
        return str(self.adapter or self.name)


@dataclass(frozen=True, eq=False)
class Stage:
    graph: Graph
    limits: Limits
    residency: Residency
    site: Device
