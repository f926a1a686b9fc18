"""The step loop: schedule, draft, run, accept. One thread runs it for every request."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass

from stretto.base.errors import BusyError, ContextError, DeviceError, InputError, StrettoError
from stretto.base.settings import SchedulerSettings
from stretto.engine.bursts import Burst, launch
from stretto.engine.generation import Generation, Shared, Totals
from stretto.engine.prefix_cache import PrefixCache
from stretto.engine.request import Completion, Event, Piece, Request, Sink
from stretto.engine.scheduler import Scheduler
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.ops import Rows
from stretto.graph.program import Bursting, Program
from stretto.graph.sampling import Slot
from stretto.graph.step import Limits, Span
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence
from stretto.speculation.speculator import Speculator, walk
from stretto.text.tokenizer import Tokenizer, checked_ids

log = logging.getLogger(__name__)

_SINKS = 4  # Models rest their attention on the first tokens, and fall apart without them.


@dataclass(frozen=True)
class ModelRunner:
    """What an engine runs on."""

    program: Program
    limits: Limits
    pools: Mapping[CacheKind, PagePool]
    prefixes: PrefixCache
    speculator: Speculator | None
    features: str | None  # the output that its network reads, if it has one
    unload: Callable[[], None]
    bursts: Bursting | None = None  # the program, if it may run several decode steps at once


class Engine:
    def __init__(
        self,
        equipment: ModelRunner,
        tokenizer: Tokenizer,
        settings: SchedulerSettings,
        recover: Callable[[DeviceError], ModelRunner],  # which raises if there is no other
        *,
        pins_tokens: bool = False,  # whether a prompt's start stays in view under --fa-window
    ) -> None:
        self._pins_tokens = pins_tokens
        self._tokenizer, self._settings, self._recover = tokenizer, settings, recover
        self._parts, self.totals = equipment, Totals()
        self._shared = Shared(tokenizer, self.limits.context, equipment.prefixes, self.totals)
        self.scheduler = Scheduler[Generation](self.limits, self.pools, settings.parallel)
        self._queued: Burst | None = None
        self._fault: DeviceError | None = None  # until there is new equipment
        self._is_proven = True  # by a step, if it is new
        self._inbox: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._door, self._is_open = threading.Lock(), True
        self._thread = threading.Thread(target=self._serve, name="stretto-engine", daemon=True)
        self._thread.start()

    @property
    def limits(self) -> Limits:
        return self._parts.limits

    @property
    def pools(self) -> Mapping[CacheKind, PagePool]:
        return self._parts.pools

    @property
    def waiting(self) -> int:
        return self._inbox.qsize() + len(self.scheduler.waiting)

    def check(self, request: Request) -> list[int]:
        """The prompt's ids, if the request can be served."""
        length, context = len(request.prompt), self.limits.context
        if length + (request.options.max_tokens != 0) > context:
            raise ContextError(f"{length} tokens", length, context)
        if not length:
            raise InputError("the prompt is empty", "prompt")
        checked_ids(request.options.biases.tokens[-1:], self._tokenizer.size, "logit_bias")
        return checked_ids(request.prompt, self._tokenizer.size, "prompt")

    def submit(self, request: Request, sink: Sink) -> Generation:
        """Safe from any thread. `sink` gets pieces up to a final one, or else an error."""
        shares = request.options.cache_prompt and not request.wants_all_rows
        pinned = min(max(request.pinned, _SINKS), self.limits.context) if self._pins_tokens else 0
        sequence = Sequence(
            self.check(request),
            self.pools,
            shares=shares,
            pinned=pinned,
            cache_salt=request.cache_salt,
        )
        generation = Generation(request, sequence, self._shared, sink)
        with self._door:
            if not self._is_open:
                raise BusyError("the model has been closed")
            if (
                self.waiting + len(self.scheduler.running)
                >= self._settings.max_queue + self._settings.parallel
            ):
                raise BusyError(
                    f"{self._settings.max_queue} requests are waiting already; try again later"
                )
            self._inbox.put(generation)
        return generation

    def complete(self, request: Request) -> Completion:
        (last,) = self.stream(request, only_last=True)
        assert last.completion is not None
        return last.completion

    def stream(self, request: Request, *, only_last: bool = False) -> Generator[Piece, None, None]:
        """Wait for each piece. Closing the iterator, or an interrupt, cancels the request."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def sink(event: Event) -> None:  # Waking the caller for each token costs speed.
            if not only_last or isinstance(event, StrettoError) or event.completion:
                events.put(event)

        generation = self.submit(request, sink)
        try:
            while not isinstance(event := events.get(), StrettoError):
                yield event
                if event.completion:
                    return
            raise event
        finally:
            generation.cancel()

    def close(self) -> None:
        with self._door:
            self._is_open = False
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        scheduler = self.scheduler
        while self._receive(wait=not (scheduler.running or scheduler.waiting)):
            try:
                if self._fault:
                    self._change_equipment(self._fault)
                else:
                    self._step()
                    self._is_proven = True
            except DeviceError as error:
                self._queued, self._fault = None, error
                if not self._is_proven:  # Loading again has not helped.
                    self._fail_all(error)
            except Exception as error:  # It fails those who took part, and the engine lives on.
                log.debug("a step failed", exc_info=True)
                self._queued, is_meant = None, isinstance(error, StrettoError)
                for generation in scheduler.running:
                    generation.fail(
                        StrettoError(error if is_meant else f"a step failed: {error!r}")
                    )
        self._fail_all(BusyError("the model has been closed"))
        self._parts.prefixes.close()
        self._parts.unload()

    def _fail_all(self, error: StrettoError) -> None:
        for generations in (self.scheduler.running, self.scheduler.waiting):
            while generations:
                generations.pop().fail(error)

    def _change_equipment(self, error: DeviceError) -> None:
        """Every request starts over from its tokens, as after a preemption."""
        self._parts.prefixes.close()
        try:
            self._parts = self._recover(error)
        except Exception as fault:  # The next request tries again.
            log.error("%s", fault)
            self._fail_all(error if fault is error else DeviceError(f"{error}; {fault}"))
            return
        self._shared.prefixes, self._fault, self._is_proven = self._parts.prefixes, None, False
        self.scheduler.restart(self.limits, self.pools)

    def _receive(self, *, wait: bool) -> bool:
        while wait or not self._inbox.empty():
            generation, wait = self._inbox.get(), False
            if generation is None:
                return False
            generation.sequence.move_to(self.pools)  # They may have changed since it came.
            self.scheduler.waiting.append(generation)
        return True

    def _step(self) -> None:
        if self._queued:
            self._land(self._queued, is_first=False)
            return
        spans, program, speculator = self._schedule(), self._parts.program, self._parts.speculator
        if speculator:
            speculator.retain([generation.sequence for generation in self.scheduler.running])
        if not spans:
            return
        # Beside a prompt, a step is bound by arithmetic and a draft's rows would cost in full.
        decodes = all(g.sequence.pending == 1 and not g.wants_all_logits for g in spans)
        trees = speculator.draft([g.decoding() for g in spans]) if speculator and decodes else {}
        spans = {g: trees.get(g.sequence, span) for g, span in spans.items()}
        started, steps, features = time.perf_counter(), 1, {}
        can_burst = decodes and not trees and all(g.has_begun for g in spans)
        if can_burst and (burst := self._launch(list(spans))):
            self._land(burst, is_first=True)
            steps = burst.steps
        else:
            features = self._accept(spans, program.run(list(spans.values())))
        if speculator:
            if decodes:
                rows = sum(len(span.tokens) for span in spans.values())
                speculator.learn(rows, (time.perf_counter() - started) / steps)
            speculator.follow(features, is_prompt=not decodes)

    def _launch(self, generations: list[Generation], behind: int = 0) -> Burst | None:
        if self._parts.bursts and len(generations) == len(self.scheduler.running):
            return launch(self._parts.bursts, generations, behind)
        return None

    def _land(self, burst: Burst, *, is_first: bool) -> None:
        """The next is queued first, unless a request could join or history should get its turn."""
        has_room = len(self.scheduler.running) < self._settings.parallel
        overlaps = self._settings.decode_overlap is not False and not (has_room and self.waiting)
        goes_on = overlaps and (is_first or not self._parts.speculator)
        self._queued = self._launch(list(burst.generations), burst.steps) if goes_on else None
        burst.accept()

    def _schedule(self) -> dict[Generation, Span]:
        spans = {}
        for generation, count in self.scheduler.schedule():
            try:
                spans[generation] = generation.span(count)
            except StrettoError as error:  # of its grammar
                generation.fail(error)
        return spans

    def _accept(
        self, spans: Mapping[Generation, Span], outputs: Mapping[str, Rows]
    ) -> dict[Sequence, Rows | None]:
        """Returns the sequences that a drafter should follow, with their kept rows' features."""
        shares, paths, rows, wanted = [], {}, slice(0), slice(0)
        needs_all = any(span.shows_logits for span in spans.values())
        names = {"sample", self._parts.features, *(("logits", "hidden") * needs_all)}
        outputs = {name: outputs[name] for name in outputs if name in names}
        for number, span in enumerate(spans.values()):
            rows = slice(rows.stop, rows.stop + len(span.tokens))
            wanted = slice(wanted.stop, wanted.stop + len(span.logits_indices))
            shares.append(
                {n: each[rows if n == "features" else wanted] for n, each in outputs.items()}
            )
            if span.parents and number not in self._parts.program.failed:
                paths[number] = walk(span, shares[-1]["sample"][:, Slot.TOKEN].astype(int).tolist())
        if paths:  # first, since accepting a row may publish its page
            self._parts.program.commit({number: path[-1] for number, path in paths.items()})
        followed = {}
        for number, ((generation, span), own) in enumerate(zip(spans.items(), shares, strict=True)):
            features = own.get(self._parts.features or "")
            if fault := self._parts.program.failed.get(number):
                generation.fail(fault)
            elif path := paths.get(number):
                generation.accept_path(span, path, own["sample"])
                features = None if features is None else features[path]
            else:
                generation.accept(span, own)
            if not generation.is_over and generation.room > 0:
                followed[generation.sequence] = features
        return followed
