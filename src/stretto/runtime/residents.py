"""Which models are in memory: each is loaded on first use, and makes way when another needs room.

A request takes a `Lease` on its model, and a model is never unloaded while it has one. One thread
does all loading and unloading, so two models never count on the same free memory.

When a load needs room, the least recently used idle model goes. If none is idle, the least
recently used busy one is drained: it finishes its requests, and newer ones wait for it to be
loaded again. So no request is dropped, and a busy model cannot keep another out for ever.
"""

import gc
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from stretto.base import machine
from stretto.base.errors import BusyError, ClientLeftError, as_stretto_error
from stretto.runtime.host import Host

log = logging.getLogger(__name__)

_CLOSED = "the server is shutting down"
_LONGEST_WAIT_SECONDS = 3600.0  # The wait for an expiry is cut up, since a lock's is bounded.


class Closeable(Protocol):
    """Anything that holds a model's memory until it is closed."""

    def close(self) -> None: ...


T = TypeVar("T", bound=Closeable)


@dataclass(eq=False)
class Resident(Generic[T]):
    """One stay of a model in memory, from the first request for it until it is unloaded."""

    name: str
    load: Callable[[], T]
    keep_alive: float  # idle seconds after which it is unloaded; it may be infinite
    loaded: Future[T] = field(default_factory=Future)
    leases: int = 0
    last_used: float = field(default_factory=time.monotonic)
    is_draining: bool = False  # It takes no new lease, and is unloaded after its last one.
    unloaded: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        # A running future cannot be cancelled, so one waiter who gives up harms no other.
        self.loaded.set_running_or_notify_cancel()
        self.unloaded.set_running_or_notify_cancel()

    @property
    def idle_seconds_left(self) -> float:
        """The time until it is unloaded, if no request comes. It is infinite while in use."""
        if self.leases:
            return math.inf
        return 0.0 if self.is_draining else self.last_used + self.keep_alive - time.monotonic()


class Residents(Generic[T]):
    """The loaded models of one Host. Its methods are quick, and safe from any thread."""

    def __init__(self, host: Host, max_models: int = 0) -> None:
        """With `max_models` 0, only memory limits the number of loaded models."""
        self._max_models = max_models or math.inf
        self._changed = threading.Condition()
        self._loaded: list[Resident[T]] = []
        self._queue: deque[Resident[T]] = deque()  # to be loaded; the first may be under way
        self._is_open = True
        host.make_room = self._make_room
        self._thread = threading.Thread(target=self._run, name="stretto-loader", daemon=True)
        self._thread.start()

    def lease(self, name: str, load: Callable[[], T], default_keep_alive: float) -> Resident[T]:
        """Keep a model in memory until `release`. Its future `loaded` gives the model."""
        with self._changed:
            if not self._is_open:
                raise BusyError(_CLOSED)
            stays = (each for each in (*self._loaded, *self._queue) if not each.is_draining)
            resident = next((each for each in stays if each.name == name), None)
            if resident is None:
                resident = Resident(name, load, default_keep_alive)
                self._queue.append(resident)
                self._changed.notify_all()
            resident.leases += 1
            resident.last_used = time.monotonic()
            return resident

    def release(self, resident: Resident[T], keep_alive: float | None = None) -> None:
        """End a lease. A `keep_alive` replaces the model's own from here on."""
        with self._changed:
            resident.leases -= 1
            resident.last_used = time.monotonic()
            if keep_alive is not None:
                resident.keep_alive = keep_alive
            if not resident.leases:
                self._changed.notify_all()

    def adopt(self, name: str, model: T, load: Callable[[], T], keep_alive: float) -> None:
        """Take over a model that the caller has loaded on the Host."""
        resident = Resident(name, load, keep_alive)
        resident.loaded.set_result(model)
        with self._changed:
            self._loaded.append(resident)
            self._changed.notify_all()

    def unload(self, name: str) -> list[Future[None]]:
        """Unload a model once its requests have ended. The futures tell when that has happened."""
        with self._changed:
            stays = [each for each in (*self._loaded, *self._queue) if each.name == name]
            for resident in stays:
                resident.is_draining = True
            self._changed.notify_all()
            return [resident.unloaded for resident in stays]

    def loaded(self) -> list[Resident[T]]:
        with self._changed:
            return list(self._loaded)

    def loading(self) -> list[Resident[T]]:
        with self._changed:
            return list(self._queue)

    def close(self) -> None:
        """Unload everything. Requests that are still under way fail."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        self._thread.join()

    # On the loader's thread

    def _run(self) -> None:
        while self._is_open:
            self._take_next_job()
        for resident in self._queue:
            resident.loaded.set_exception(BusyError(_CLOSED))
        for resident in self.loaded():
            resident.loaded.result().close()

    def _take_next_job(self) -> None:
        """Unload a model whose time is up, or else load the next one, or else wait."""
        with self._changed:
            soonest = min(self._loaded, key=lambda each: each.idle_seconds_left, default=None)
            seconds_left = soonest.idle_seconds_left if soonest else math.inf
            expired = soonest if seconds_left <= 0 else None
            if expired:
                expired.is_draining = True
            elif not self._queue:
                if self._is_open:
                    self._changed.wait(min(seconds_left, _LONGEST_WAIT_SECONDS))
                return
        if expired:
            self._unload(expired)
        else:
            self._load(self._queue[0])

    def _load(self, resident: Resident[T]) -> None:
        try:
            self._check_wanted()
            # An earlier stay of the same model ends first, or it would be in memory twice.
            while any(each.name == resident.name for each in self.loaded()):
                self._unload(self._await_idle(resident.name))
            while len(self._loaded) >= self._max_models:
                self._make_room()
            model = resident.load()
        except Exception as error:
            log.debug("a load failed", exc_info=True)
            with self._changed:
                self._queue.popleft()
            if not isinstance(error, ClientLeftError):
                log.warning("%s cannot be loaded: %s", resident.name, error)
            failure = as_stretto_error(error, f"{resident.name} cannot be loaded")
            resident.loaded.set_exception(failure)
            resident.unloaded.set_result(None)
        else:
            resident.loaded.set_result(model)
            with self._changed:
                self._loaded.append(self._queue.popleft())

    def _check_wanted(self) -> None:
        """Give up the load that is under way if nobody waits for it any longer."""
        with self._changed:
            if not self._is_open:
                raise BusyError(_CLOSED)
            if not self._queue[0].leases:
                self._queue[0].is_draining = True  # so that no new request joins it
                raise ClientLeftError

    def _make_room(self) -> bool:
        """Unload one model for the load that is under way. Returns False if none is loaded."""
        if not self._loaded:
            return False
        self._unload(self._await_idle())
        return True

    def _await_idle(self, name: str | None = None) -> Resident[T]:
        """Wait until a loaded model, or the one of this name, has no lease and can get none."""
        with self._changed:
            candidates = [each for each in self._loaded if name in (None, each.name)]
            while True:
                self._check_wanted()
                # Those that are on their way out already come first.
                candidates.sort(key=lambda each: (not each.is_draining, each.last_used))
                idle = next((each for each in candidates if not each.leases), None)
                (idle or candidates[0]).is_draining = True
                if idle:
                    return idle
                self._changed.wait()

    def _unload(self, resident: Resident[T]) -> None:
        resident.loaded.result().close()
        with self._changed:
            self._loaded.remove(resident)
        resident.loaded = Future()  # Nothing here may refer to the model any longer.
        gc.collect()  # A model's objects refer to each other in cycles.
        machine.return_free_memory()
        log.info("unloaded %s", resident.name)
        resident.unloaded.set_result(None)
