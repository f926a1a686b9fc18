"""Streams whose work runs as late as the driver's rules allow: when the host waits for it."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from tests.support.ptx.machine import Order
from tests.support.ptx.state import MAX_STREAMS


def nothing_seen():
    """For each stream, the time before which its work is known to be over. See `Order`."""
    return np.ones(MAX_STREAMS, np.int64)


@dataclass
class Mark:
    """A place in a stream. `seen` and `seconds` are known once the stream has reached it."""

    stream: "Stream"
    seen: np.ndarray | None = None
    seconds: float = 0.0


class Stream:
    def __init__(self, machine, device, number):
        self.device = device
        self.number = number
        self.seconds = 0.0  # of simulated work
        self.capture = None  # the work of the graph that is being captured
        self.capturing_thread = None
        self.is_capture_spoilt = False
        self._machine = machine
        self._seen = nothing_seen()
        self._queue = deque()

    def enqueue(self, work, host_seen):
        """Add a function of an `Order`. It follows everything that the host has waited for."""
        self._queue.append((work, host_seen))

    def mark(self, host_seen):
        mark = Mark(self)

        def reach(order):
            mark.seen = order.seen.copy()
            mark.seconds = self.seconds

        self.enqueue(reach, host_seen)
        return mark

    def wait_for(self, mark, host_seen):
        def wait(order):
            mark.stream.run_to(mark)
            np.maximum(self._seen, mark.seen, out=self._seen)

        self.enqueue(wait, host_seen)

    def run_to(self, mark):
        while mark.seen is None:
            work, host_seen = self._queue.popleft()
            self._machine.clock += 1
            np.maximum(self._seen, host_seen, out=self._seen)
            self._seen[self.number] = self._machine.clock
            work(Order(self.device, self.number, self._seen))
