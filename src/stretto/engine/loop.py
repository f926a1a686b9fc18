"""The step loop: schedule, draft, run, accept. One thread runs it for every request."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping

from stretto.base.errors import BusyError, ContextError, InputError, StrettoError
from stretto.base.settings import Settings
from stretto.engine.generation import Generation, Shared
from stretto.engine.request import Completion, Event, Piece, Request, Sink
from stretto.engine.scheduler import Scheduler
from stretto.graph.ops import Rows
from stretto.graph.program import Program
from stretto.graph.sampling import Slot
from stretto.graph.step import Limits, Span, Window
from stretto.memory.pool import PagePool
from stretto.memory.sequence import Sequence
from stretto.speculation.speculator import Speculator, walk
from stretto.text.tokenizer import checked_ids

log = logging.getLogger(__name__)

_SINKS = 4  # Models rest their attention on the first tokens, and fall apart without them.


class Engine:
    def __init__(
        self,
        program: Program,
        limits: Limits,
        pools: Mapping[Window, PagePool],
        shared: Shared,
        settings: Settings,
        speculator: Speculator | None,
        features: str,  # the output that its network reads
        on_close: Callable[[], None],
    ) -> None:
        self._speculator, self._features, self._on_close = speculator, features, on_close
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
        pinned = (
            min(max(request.pinned, _SINKS), self.limits.context) if self._settings.fa_window else 0
        )
        sequence = Sequence(self.check(request), self.pools, shares=shares, pinned=pinned)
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
        self._on_close()

    def _receive(self, *, wait: bool) -> bool:
        while wait or not self._inbox.empty():
            generation, wait = self._inbox.get(), False
            if generation is None:
                return False
            self.scheduler.waiting.append(generation)
        return True

    def _step(self) -> None:
        spans, speculator = self._schedule(), self._speculator
        if speculator:
            speculator.retain([generation.sequence for generation in self.scheduler.running])
        if not spans:
            return
        # Beside a prompt, a step is bound by arithmetic and a draft's rows would cost in full.
        decodes = all(g.sequence.pending == 1 and not g.wants_all_logits for g in spans)
        if speculator and decodes:
            trees = speculator.draft([generation.decoding() for generation in spans])
            spans = {g: trees.get(g.sequence, span) for g, span in spans.items()}
        started = time.perf_counter()
        features = self._accept(spans, self._program.run(list(spans.values())))
        if speculator:
            if decodes:
                rows = sum(len(span.tokens) for span in spans.values())
                speculator.learn(rows, time.perf_counter() - started)
            speculator.follow(features, is_prompt=not decodes)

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
        for number, span in enumerate(spans.values()):
            rows = slice(rows.stop, rows.stop + len(span.tokens))
            wanted = slice(wanted.stop, wanted.stop + len(span.wanted))
            shares.append(
                {n: each[rows if n == "features" else wanted] for n, each in outputs.items()}
            )
            if span.parents and number not in self._program.failed:
                paths[number] = walk(span, shares[-1]["sample"][:, Slot.TOKEN].astype(int).tolist())
        if paths:  # first, since accepting a row may publish its page
            self._program.keep({number: path[-1] for number, path in paths.items()})
        followed = {}
        for number, ((generation, span), own) in enumerate(zip(spans.items(), shares, strict=True)):
            features = own.get(self._features)
            if fault := self._program.failed.get(number):
                generation.fail(fault)
            elif path := paths.get(number):
                generation.accept_path(span, path, own["sample"])
                features = None if features is None else features[path]
            else:
                generation.accept(span, own)
            if not generation.is_over and generation.room > 0:
                followed[generation.sequence] = features
        return followed
