"""Where a thread pool's workers run, on a machine with efficiency cores or several NUMA nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from typing import NamedTuple

from stretto.base import machine

# A core with less than this share of the best core's capacity is an efficiency core.
_MIN_CAPACITY = 0.75


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    cpus: tuple[int, ...] = ()  # to which it is confined; with none, the system chooses
    node: int = 0
    is_slow: bool = False  # whether it has an efficiency core, and another worker a faster one


class _Group(NamedTuple):
    """What CPUs have in common that are equally good for a worker."""

    is_efficient: bool
    node: int


def place_workers(threads: int, pinned: Sequence[int] = ()) -> list[Placement]:
    """A placement for each worker: the slow ones last, and those of one node side by side.

    `pinned` gives each worker its one CPU. Without it, workers take performance cores before
    efficiency cores, and take the nodes in turn, because each node has memory channels of its own.
    """
    groups = _groups()
    cpus = pinned or list(islice(cycle(_best_first(groups)), threads))
    unknown = _Group(is_efficient=False, node=0)
    chosen = sorted((groups.get(cpu, unknown), cpu) for cpu in cpus)
    if not pinned and len({group for group, _ in chosen}) < 2:
        return [Placement()] * threads
    has_fast_worker = not all(group.is_efficient for group, _ in chosen)
    return [
        Placement(
            cpus=(cpu,) if pinned else tuple(each for each in groups if groups[each] == group),
            node=group.node,
            is_slow=group.is_efficient and has_fast_worker,
        )
        for group, cpu in chosen
    ]


def _groups() -> dict[int, _Group]:
    """The group of each CPU that this process may use, in the order of `allowed_cpus`."""
    allowed = machine.allowed_cpus()
    efficient = _efficiency_cpus(allowed)
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in (machine.ROOT / "sys/devices/system/node").glob("node[0-9]*")
        for cpu in _cpu_list(machine.read_text(folder / "cpulist"))
    }
    return {cpu: _Group(cpu in efficient, nodes.get(cpu, 0)) for cpu in allowed}


def _best_first(groups: dict[int, _Group]) -> list[int]:
    """Performance cores, efficiency cores, and then the further threads of any core."""
    cores = machine.physical_cores()
    queues: dict[tuple[int, bool], dict[int, list[int]]] = {}
    for number, (cpu, group) in enumerate(groups.items()):
        rank = (number >= cores, group.is_efficient)
        queues.setdefault(rank, {}).setdefault(group.node, []).append(cpu)
    turns = (turn for rank in sorted(queues) for turn in zip_longest(*queues[rank].values()))
    return [cpu for cpu in chain.from_iterable(turns) if cpu is not None]


def _efficiency_cpus(allowed: Sequence[int]) -> set[int]:
    """Linux lists those of Intel's processors, and gives each of ARM's cores a capacity."""
    devices = machine.ROOT / "sys/devices"
    atoms = _cpu_list(machine.read_text(devices / "cpu_atom/cpus"))
    texts = {
        cpu: machine.read_text(devices / f"system/cpu/cpu{cpu}/cpu_capacity") for cpu in allowed
    }
    capacities = {cpu: int(text) for cpu, text in texts.items() if text.isdigit()}
    least = _MIN_CAPACITY * max(capacities.values(), default=0)
    return {*atoms, *(cpu for cpu, capacity in capacities.items() if capacity < least)}


def _cpu_list(text: str) -> list[int]:
    """The CPUs of a list in Linux's form, such as "0-3,8"."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
