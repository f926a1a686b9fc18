"""Buffer assignment: intermediate results whose lifetimes do not overlap share their memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

B = TypeVar("B", bound=Hashable)


def reuse_buffers(phases: Iterable[Iterable[B]], size: Callable[[B], Hashable]) -> dict[B, B]:
    """Map each temporary buffer to the one whose memory it uses, which may be itself.

    `phases` run in order, and each lists the buffers that it reads or writes. After its last phase
    a buffer's memory goes to the next new buffer of equal `size`. The memory that was freed last
    goes first, since it is the likeliest to be in a cache.
    """
    used = [dict.fromkeys(buffers) for buffers in phases]
    last_use = {buffer: phase for phase, buffers in enumerate(used) for buffer in buffers}
    owners: dict[B, B] = {}
    free: dict[Hashable, list[B]] = defaultdict(list)
    for phase, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in owners:
                spare = free[size(buffer)]
                owners[buffer] = spare.pop() if spare else buffer
        for buffer in buffers:
            if last_use[buffer] == phase:
                free[size(buffer)].append(owners[buffer])
    return owners
