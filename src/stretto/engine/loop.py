"""The step loop: schedule, run, accept. One thread runs it for every request."""

import logging
import queue
import threading
from collections.abc import Generator, Mapping

from stretto.base.errors import BusyError, ContextError, InputError, StrettoError
from stretto.base.settings import Settings
from stretto.engine.generation import Generation, Shared
from stretto.engine.request import Completion, Event, Piece, Request, Sink
from stretto.engine.scheduler import Scheduler
from stretto.graph.program import Program
from stretto.graph.step import Limits, Span, Window
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence
from stretto.text.tokenizer import checked_ids

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        program: Program,
        limits: Limits,
        pools: Mapping[Window, PagePool],
        shared: Shared,
        settings: Settings,
    ) -> None:
        self._program, self.limits, self.pools = program, limits, pools
        self._shared, self._tokenizer, self._settings = shared, shared.tokenizer, settings
        self.totals, self.scheduler = (
            shared.totals,
            Scheduler[Generation](limits, pools, settings.parallel),
        )
        self._inbox: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._door, self._is_open = threading.Lock(), True
        self._thread = threading.Thread(target=self._serve, name="stretto-engine", daemon=True)
        self._thread.start()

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
        checked_ids(request.options.logit_bias, self._tokenizer.size, "logit_bias")
        return checked_ids(request.prompt, self._tokenizer.size, "prompt")

    def submit(self, request: Request, sink: Sink) -> Generation:
        """Safe from any thread. `sink` gets pieces up to a final one, or else an error."""
        shares = request.options.cache_prompt and not request.wants_all_rows
        sequence = Sequence(self.check(request), self.pools, shares=shares)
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
                self._step()
            except Exception as error:  # It fails those who took part, and the engine lives on.
                log.debug("a step failed", exc_info=True)
                for generation in scheduler.running:
                    generation.fail(StrettoError(f"a step failed: {error!r}"))
        for generation in (*scheduler.running, *scheduler.waiting):
            generation.fail(BusyError("the model has been closed"))
        self._shared.prefixes.close()
        self._program.close()

    def _receive(self, *, wait: bool) -> bool:
        while wait or not self._inbox.empty():
            generation, wait = self._inbox.get(), False
            if generation is None:
                return False
            self.scheduler.waiting.append(generation)
        return True

    def _step(self) -> None:
        spans: dict[Generation, Span] = {}
        for generation, count in self.scheduler.schedule():
            try:
                spans[generation] = generation.span(count)
            except StrettoError as error:  # of its grammar
                generation.fail(error)
        if not spans:
            return
        outputs, first = self._program.run(list(spans.values())), 0
        for number, (generation, span) in enumerate(spans.items()):
            rows = slice(first, first := first + len(span.wanted))
            if fault := self._program.failed.get(number):
                generation.fail(fault)
            else:
                generation.accept(span, {name: output[rows] for name, output in outputs.items()})
