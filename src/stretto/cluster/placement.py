"""Which node each Ray actor runs on, and how many threads it gets."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stretto.backends.cpu.backend import CPU
from stretto.backends.interface import Device
from stretto.base import machine
from stretto.base.errors import ClusterError
from stretto.base.settings import PlacementSettings
from stretto.cluster.session import Node, nodes

# Ray takes a moment to release the cores of actors that have just ended.
_RELEASE_SECONDS = 3
_POLL_SECONDS = 0.3


class _TooFewCoresError(ClusterError):
    """A node has fewer free cores than its actors need."""


def remote_devices(
    names: Sequence[str], settings: PlacementSettings, local_shards: int = 0
) -> list[Device]:
    """A device for each name. `ray:N` goes to node N, modulo the number of nodes.

    Actors on one node share its cores. Without `--ray-address` they all run on this machine, beside
    `local_shards` shards in this process, and Ray is not started yet.
    """
    if not names:
        return []
    if settings.ray_address is None:
        threads = settings.workers_among(len(names) + local_shards, machine.default_threads())
        (cpu,) = CPU.devices()
        return [replace(cpu, name=name, threads=threads, is_remote=True) for name in names]
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return _assign_nodes(names, nodes(settings.ray_address), settings)
        except _TooFewCoresError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _assign_nodes(
    names: Sequence[str], live_nodes: list[Node], settings: PlacementSettings
) -> list[Device]:
    if not live_nodes:
        raise ClusterError(f"no node of the Ray cluster at {settings.ray_address} has a CPU")
    indices = [int(name.removeprefix("ray:")) % len(live_nodes) for name in names]
    actors_on = Counter(indices)
    devices = []
    for name, index in zip(names, indices, strict=True):
        node = live_nodes[index]
        actors = actors_on[index]
        threads = settings.workers_among(actors, node.cores)
        if threads * actors > node.cores:
            raise _TooFewCoresError(
                f"the node {node.name} has too few resources: {node.cores} free CPUs, for "
                f"{actors} actors of {threads} threads; lower --threads or add a node"
            )
        device = Device(
            name=name,
            backend=CPU,
            memory=node.memory,
            memory_domain=f"node {index} ({node.name})",
            threads=threads,
            is_remote=True,
            node=node.id,
        )
        devices.append(device)
    return devices
