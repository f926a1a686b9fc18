"""Placing memory on the NUMA nodes of the workers that will read it.

Linux gives a page to the node of the thread that first writes to it. Relying on that needs no
privilege in a container, and leaves a policy that was set with `numactl` in force.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stretto.base import machine
from stretto.base.topology import Placement
from stretto.jit.memory import HUGE_PAGE


def place_shares(arrays: Iterable[NDArray[np.uint8]], owners: Sequence[Placement]) -> None:
    """Put the `n`th of equal parts of each array on the node of owner `n`, as tiles are dealt.

    The arrays must not have been written yet.
    """
    if len({owner.node for owner in owners}) < 2:
        return
    parts: list[list[NDArray[np.uint8]]] = [[] for _ in owners]
    for array in arrays:
        for own, part in zip(parts, _shares(array, len(owners)), strict=True):
            own.append(part)
    with ThreadPoolExecutor(len(owners)) as executor:
        list(executor.map(_touch, parts, owners))


def _shares(array: NDArray[np.uint8], count: int) -> Iterator[NDArray[np.uint8]]:
    """Cut the array at the boundaries of huge pages that are nearest to those of equal parts."""

    def boundary(number: int) -> int:
        address = array.ctypes.data + len(array) * number // count
        nearest = (address + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE
        return max(int(nearest - array.ctypes.data), 0)

    for number in range(count):
        yield array[boundary(number) : boundary(number + 1)]


def _touch(parts: list[NDArray[np.uint8]], owner: Placement) -> None:
    machine.confine(owner.cpus)
    for part in parts:
        part[:: mmap.PAGESIZE] = 0
