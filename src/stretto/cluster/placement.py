"""Which node each numbered actor gets, and how many threads."""

import time
from collections import Counter
from collections.abc import Sequence

from stretto.backends.devices import Device
from stretto.base import machine
from stretto.base.errors import ClusterError
from stretto.base.settings import PlacementSettings
from stretto.cluster.session import Node, nodes

_RELEASE_SECONDS = 3  # for the cores of actors that have just ended


def remote_sites(
    names: Sequence[str], settings: PlacementSettings, local_sharers: int = 0
) -> list[Device]:
    """`ray:N` goes to node N, counting round. Those on one node share its cores.

    Without an address they run here, beside `local_sharers` others, and nothing starts yet.
    """
    if not names:
        return []
    if settings.ray_address is None:
        threads = settings.workers_among(len(names) + local_sharers, machine.default_threads())
        return [Device(name, threads, machine.available_memory(), is_remote=True) for name in names]
    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        try:
            return _on_nodes(names, nodes(settings.ray_address), settings)
        except _TooFewError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.3)


class _TooFewError(ClusterError):
    pass


def _on_nodes(names: Sequence[str], alive: list[Node], settings: PlacementSettings) -> list[Device]:
    if not alive:
        raise ClusterError(f"no node of the Ray at {settings.ray_address} has a CPU")
    homes = [alive[int(name.partition(":")[2]) % len(alive)] for name in names]
    sites, sharers = [], Counter(homes)
    for name, node in zip(names, homes, strict=True):
        threads = settings.workers_among(sharers[node], node.cores)
        if threads * sharers[node] > node.cores:
            raise _TooFewError(
                f"the node {node.name} has too few resources: {node.cores} free CPUs, for "
                f"{sharers[node]} actors of {threads} threads; lower --threads or add a node"
            )
        home = f"node {alive.index(node)} ({node.name})"
        sites.append(Device(name, threads, node.memory, home, is_remote=True, node=node.id))
    return sites
