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
import traceback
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
    version: object = None  # of what it is loaded from
    loaded: Future[T] = field(default_factory=Future)
    leases: int = 0
    last_used: float = field(default_factory=time.monotonic)
    is_draining: bool = False  # It takes no new lease, and is unloaded after its last one.
    is_making_way: bool = False  # It takes no new lease while a load waits for its memory.
    unloaded: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        # A running future cannot be cancelled, so one waiter who gives up harms no other.
        self.loaded.set_running_or_notify_cancel()
        self.unloaded.set_running_or_notify_cancel()

    @property
    def takes_leases(self) -> bool:
        return not (self.is_draining or self.is_making_way)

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

    def lease(
        self, name: str, load: Callable[[], T], default_keep_alive: float, version: object = None
    ) -> Resident[T]:
        """Keep a model in memory until `release`. Its future `loaded` gives the model.

        A model of this name and another `version` finishes its requests and is then replaced.
        """
        with self._changed:
            if not self._is_open:
                raise BusyError(_CLOSED)
            resident = next((each for each in self._stays(name) if each.takes_leases), None)
            if resident is None or resident.version != version:
                self.unload(name)
                resident = Resident(name, load, default_keep_alive, version)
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
            stays = self._stays(name)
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

    def _stays(self, name: str) -> list[Resident[T]]:
        return [each for each in (*self._loaded, *self._queue) if each.name == name]

    # On the loader's thread

    def _run(self) -> None:
        while self._is_open:
            self._take_next_job()
        for resident in self._queue:
            resident.loaded.set_exception(BusyError(_CLOSED))
            resident.unloaded.set_result(None)
        for resident in self.loaded():
            self._close_model(resident)
            resident.unloaded.set_result(None)

    def _take_next_job(self) -> None:
        """Unload a model whose time is up, or else load the next one, or else wait."""
        with self._changed:
            soonest = min(self._loaded, key=lambda each: each.idle_seconds_left, default=None)
            seconds_left = soonest.idle_seconds_left if soonest else math.inf
            expired = soonest if seconds_left <= 0 else None
            if expired:
                expired.is_draining = True
            elif not self._choose_next_load():
                if self._is_open:
                    self._changed.wait(min(seconds_left, _LONGEST_WAIT_SECONDS))
                return
        if expired:
            self._unload(expired)
        else:
            self._load(self._queue[0])

    def _choose_next_load(self) -> bool:
        """Move the first model that can be loaded to the queue's front, if there is one.

        A model waits for its earlier stay to end, or it would be in memory twice.
        """
        in_memory = {each.name for each in self._loaded}
        chosen = next((each for each in self._queue if each.name not in in_memory), None)
        if chosen:
            self._queue.remove(chosen)
            self._queue.appendleft(chosen)
        return chosen is not None

    def _load(self, resident: Resident[T]) -> None:
        try:
            self._check_wanted()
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
            traceback.clear_frames(error.__traceback__)  # They hold what was loaded so far.
            resident.loaded.set_exception(failure)
            resident.unloaded.set_result(None)
        else:
            with self._changed:
                self._loaded.append(self._queue.popleft())
                resident.loaded.set_result(model)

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

    def _await_idle(self) -> Resident[T]:
        """Wait until a loaded model has no lease and can get none."""
        with self._changed:
            candidates = list(self._loaded)
            try:
                while True:
                    self._check_wanted()
                    # Those that are on their way out already come first.
                    candidates.sort(key=lambda each: (each.takes_leases, each.last_used))
                    idle = next((each for each in candidates if not each.leases), None)
                    if idle:
                        idle.is_draining = True
                        return idle
                    candidates[0].is_making_way = True
                    self._changed.wait()
            finally:  # Another model may have made the room, or the load has been given up.
                for each in candidates:
                    each.is_making_way = False

    def _close_model(self, resident: Resident[T]) -> None:
        model = resident.loaded.result()
        resident.loaded = Future()  # Nobody may find the model from here on.
        try:
            model.close()
        except Exception as error:  # The loader must live on for the other models.
            log.error("%s was not unloaded cleanly: %r", resident.name, error)

    def _unload(self, resident: Resident[T]) -> None:
        self._close_model(resident)
        with self._changed:
            self._loaded.remove(resident)
        gc.collect()  # A model's objects refer to each other in cycles.
        machine.return_free_memory()
        log.info("unloaded %s", resident.name)
        resident.unloaded.set_result(None)
