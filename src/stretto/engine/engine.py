"""The engine's thread: it takes requests from any thread, runs steps, and survives failures."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakSet

from stretto.base.errors import (
    BusyError,
    ContextError,
    DeviceError,
    InputError,
    StrettoError,
    as_stretto_error,
)
from stretto.base.pacing import Pause, never_pause
from stretto.base.settings import SchedulerSettings
from stretto.base.turns import Turns
from stretto.engine.adapters import NO_ADAPTERS, Adapters
from stretto.engine.generation import Generation, Shared
from stretto.engine.loop import StepLoop
from stretto.engine.request import Completion, Event, Request
from stretto.engine.runner import ModelRunner
from stretto.engine.scheduler import Group, Scheduler
from stretto.engine.totals import Totals
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.step import Limits
from stretto.memory import sequence
from stretto.memory.pool import PagePool
from stretto.text.tokenizer import Tokenizer, checked_ids

log = logging.getLogger(__name__)

# Attention sinks: models rest their attention on the first few tokens, and fall apart without them.
_SINK_TOKENS = 4
_CLOSED = "the model has been closed"


class Engine:
    """Serves requests with continuous batching, on a thread of its own."""

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: Tokenizer,
        settings: SchedulerSettings,
        recover: Callable[[DeviceError], ModelRunner],
        turns: Turns,
        *,
        adapters: Adapters = NO_ADAPTERS,
        pins_tokens: bool = False,
    ) -> None:
        """`recover` loads the model again after a device is lost, or raises if it cannot.

        `turns` is shared with the other models that use the same thread pool.
        `pins_tokens` keeps the start of each prompt in view of attention, for `--fa-window`.
        """
        self._runner = runner
        self._tokenizer = tokenizer
        self._settings = settings
        self._recover = recover
        self._turns = turns
        self.adapters = adapters
        self._pins_tokens = pins_tokens
        self.totals = Totals()
        self.scheduler: Scheduler[Generation] = Scheduler(
            runner.limits, runner.pools, settings.parallel
        )
        self._shared = Shared(tokenizer, runner.limits.context, runner.prefix_cache, self.totals)
        self._loop = self._new_loop()
        self._device_error: DeviceError | None = None  # until there is a new runner
        self._runner_has_worked = True  # False from a recovery to the first step that succeeds
        self._inbox: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()  # None closes
        self._inbox_lock = threading.Lock()
        self._submitted: WeakSet[Generation] = WeakSet()  # under the lock, to bound the queue
        self._is_open = True
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="stretto-engine", daemon=True)
        self._thread.start()

    @property
    def limits(self) -> Limits:
        return self._runner.limits

    @property
    def pools(self) -> Mapping[CacheKind, PagePool]:
        return self._runner.pools

    @property
    def waiting(self) -> int:
        """The number of requests that have no slot yet."""
        return self._inbox.qsize() + len(self.scheduler.waiting)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.waiting)

    # For any thread

    def check_process(self) -> None:
        """Raise in a forked child, where nothing would answer: a fork copies no threads."""
        if os.getpid() != self._process:
            raise StrettoError(
                "this model was loaded before the process forked; load it in the child instead"
            )

    def check(self, request: Request) -> list[int]:
        """The prompt's ids, if the request can be served."""
        length = len(request.prompt)
        least_answer = 0 if request.options.max_tokens == 0 else 1
        if length + least_answer > self.limits.context:
            raise ContextError(f"{length} tokens", length, self.limits.context)
        if not length:
            raise InputError("the prompt is empty", "prompt")
        if request.wants_all_rows and any(p.placeholder.is_bidirectional for p in request.pictures):
            raise InputError("this model cannot score a prompt that has pictures", "prompt")
        checked_ids(request.options.biases.tokens[-1:], self._tokenizer.size, "logit_bias")
        return checked_ids(request.prompt, self._tokenizer.size, "prompt")

    def submit(
        self,
        requests: Sequence[Request],
        sink: Callable[[int, Event], None],
        pause: Pause = never_pause,
    ) -> list[Generation]:
        """Queue all of the requests as one client's, or none of them.

        For each request's index, `sink` gets pieces up to a final one, or else an error. It is
        called on the engine's thread, so it must be quick.
        """
        self.check_process()
        group = Group(len(requests))
        generations = []
        for index, request in enumerate(requests):
            own_sink = partial(sink, index)
            generations.append(
                Generation(request, self._new_sequence(request), group, self._shared, own_sink)
            )
            pause()
        with self._inbox_lock:
            if not self._is_open:
                raise BusyError(_CLOSED)
            # A finished request keeps its slot until the next step, but its caller may go on now.
            under_way = sum(not generation.is_over for generation in self._submitted)
            if under_way + len(generations) > self._settings.max_queue + self._settings.parallel:
                raise BusyError(
                    f"at most {self._settings.max_queue} requests may wait; try again later"
                )
            for generation in generations:
                self._submitted.add(generation)
                self._inbox.put(generation)
        return generations

    def complete(self, request: Request) -> Completion:
        """Wait for the whole answer. An interrupt cancels the request."""
        last_events: queue.SimpleQueue[Completion | StrettoError] = queue.SimpleQueue()

        def sink(index: int, event: Event) -> None:
            last = event if isinstance(event, StrettoError) else event.completion
            if last:
                last_events.put(last)

        (generation,) = self.submit([request], sink)
        try:
            result = last_events.get()
        finally:
            generation.cancel()
        if isinstance(result, StrettoError):
            raise result
        return result

    def close(self) -> None:
        """Fail the requests that are under way, and unload the model."""
        if os.getpid() != self._process:
            return  # The threads and devices are the parent's.
        with self._inbox_lock:
            self._is_open = False
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _new_sequence(self, request: Request) -> sequence.Sequence:
        pinned = 0
        if self._pins_tokens:
            pinned = min(max(request.pinned, _SINK_TOKENS), self.limits.context)
        scales = request.adapter_scales or self.adapters.defaults
        return sequence.Sequence(
            self.check(request),
            self.pools,
            shares=request.options.cache_prompt and not request.wants_all_rows,
            pinned=pinned,
            pictures=tuple(each.placeholder for each in request.pictures),
            cache_salt=request.cache_salt + self.adapters.key(scales),
            adapter_scales=scales,
        )

    # On the engine's thread

    def _serve(self) -> None:
        while self._receive():
            try:
                if self._device_error:
                    self._replace_runner(self._device_error)
                else:
                    self._take_turn()
            except DeviceError as error:
                self._device_error = error
                if not self._runner_has_worked:  # Loading the model again has not helped.
                    self._fail_all(error)
            except Exception as error:
                log.debug("a step failed", exc_info=True)
                self._fail_step(as_stretto_error(error, "a step failed"))
        self._fail_all(BusyError(_CLOSED))
        self._runner.prefix_cache.close()
        self._runner.unload()

    def _take_turn(self) -> None:
        """Take one step, or several quick ones. A step's clock starts only once it has the turn."""
        with self._turns:
            while True:
                self.scheduler.shares_processor = self._turns.is_contended
                self._loop.step()
                self._runner_has_worked = True
                if not (self._turns.has_time_left and self.scheduler.running):
                    return

    def _receive(self) -> bool:
        """Move new requests to the scheduler, and sleep while there are none. False at the end."""
        scheduler = self.scheduler
        while not (self._inbox.empty() and (scheduler.running or scheduler.waiting)):
            generation = self._inbox.get()
            if generation is None:
                return False
            generation.sequence.move_to(self.pools)  # A recovery may have replaced them.
            scheduler.waiting.append(generation)
        return True

    def _fail_step(self, error: StrettoError) -> None:
        """Fail those who took part in the step. Somebody always leaves, so no fault can repeat."""
        at_fault = [generation for generation in self.scheduler.running if not generation.is_over]
        if not at_fault and self.scheduler.waiting:  # The step got no further than admission.
            at_fault = [self.scheduler.waiting.popleft()]
            at_fault[0].sequence.release()
        for generation in at_fault:
            generation.fail(StrettoError(error))

    def _fail_all(self, error: StrettoError) -> None:
        for generations in (self.scheduler.running, self.scheduler.waiting):
            while generations:
                generations.pop().fail(error)

    def _replace_runner(self, error: DeviceError) -> None:
        """Load the model again. Every request starts over from its tokens, as after preemption."""
        self._runner.prefix_cache.close()
        try:
            self._runner = self._recover(error)
        except Exception as fault:  # The next request tries again.
            log.error("%s", fault)
            self._fail_all(error if fault is error else DeviceError(f"{error}; {fault}"))
            return
        self._shared.prefix_cache = self._runner.prefix_cache
        self._loop = self._new_loop()
        self._device_error = None
        self._runner_has_worked = False
        self.scheduler.restart(self.limits, self.pools)

    def _new_loop(self) -> StepLoop:
        overlaps_bursts = self._settings.decode_overlap is not False
        return StepLoop(self._runner, self.scheduler, self.totals, overlaps_bursts=overlaps_bursts)
