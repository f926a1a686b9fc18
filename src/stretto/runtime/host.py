"""The Host owns what the models in one process share: thread pools, turns and the memory ledger.

A Host is passed to each model that is loaded on it. An `LLM` and `stretto serve` each make their
own, so there is no global state.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from stretto.backends.interface import RAM
from stretto.base.turns import Turns
from stretto.jit.pool import ThreadPool
from stretto.planning.ledger import MemoryLedger
from stretto.planning.plan import Plan


class Host:
    """Lends threads and memory to models. It holds neither while no model is loaded."""

    def __init__(self, ram_budget: int = 0) -> None:
        """`ram_budget` is the bytes that all models together may use. With 0 it is what is free."""
        self.ledger = MemoryLedger({RAM: ram_budget} if ram_budget else {})
        self.turns = Turns()  # A runner holds it around each forward pass.
        # Unloads one other model for the one that is being loaded, and says whether there was one.
        self.make_room: Callable[[], bool] = lambda: False
        self._lock = threading.Lock()
        # Both are keyed by the number of threads and the shard.
        self._pools: dict[tuple[int, int], ThreadPool] = {}
        self._pool_users: Counter[tuple[int, int]] = Counter()

    @contextmanager
    def thread_pool(self, threads: int, shard: int = 0) -> Iterator[ThreadPool]:
        """Borrow the pool of so many threads. It is closed when its last user has left.

        All programs share it, because the idle workers of two pools would spin against each other.
        Only the shards of a split model, which work at the same time, each get their own.
        """
        key = (threads, shard)
        with self._lock:
            if key not in self._pools:
                self._pools[key] = ThreadPool(threads)
            pool = self._pools[key]
            self._pool_users[key] += 1
        try:
            yield pool
        finally:
            with self._lock:
                self._pool_users[key] -= 1
                if not self._pool_users[key]:
                    self._pools.pop(key).close()

    @contextmanager
    def reserve(self, plan: Plan) -> Iterator[None]:
        """Hold the plan's bytes in the ledger, in each memory domain, until the context ends."""
        elsewhere = {each.memory_domain: each for each in plan.sizes if each.memory_domain != RAM}
        with ExitStack() as stack:
            stack.enter_context(self.ledger.reserve(RAM, plan.in_ram.total, plan.available))
            for domain, device in elsewhere.items():
                size = plan.in_domain_of(device).total
                stack.enter_context(self.ledger.reserve(domain, size, device.memory))
            yield
