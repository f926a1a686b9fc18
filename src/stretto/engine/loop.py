"""One step of the engine: schedule, draft, run, accept.

1. Schedule. The scheduler picks the requests and their numbers of rows. Each request turns its
   rows into a span: a chunk of its prompt, or the one token that it last sampled.
2. Draft. The speculator may replace the span of a request that decodes by a tree of guessed tokens.
   Plain decoding is the empty draft.
3. Run. The program computes all spans in one forward pass, and samples the rows that need it.
4. Accept. Each request takes its sampled tokens. Of a tree it takes the path on which every guess
   is the token that was sampled at its parent, so a draft never changes the answer.

A row is one token of one sequence, and a span is one sequence's rows in a step.

Before a step, the vision tower may work on the pictures that a prompt is about to reach.

A GPU can take several steps of plain decoding without the host. Such a burst replaces 3 and 4.
"""

import time
from collections.abc import Iterable, Mapping

from stretto.base.errors import StrettoError
from stretto.engine.bursts import Burst, launch_burst
from stretto.engine.generation import Generation
from stretto.engine.pictures import PictureEncoder
from stretto.engine.runner import ModelRunner
from stretto.engine.scheduler import Scheduler
from stretto.engine.totals import Totals
from stretto.graph.ops import Rows
from stretto.graph.sampling import Slot
from stretto.graph.step import Span
from stretto.memory.sequence import Sequence
from stretto.speculation.speculator import accepted_path

# For each sequence that goes on, the hidden states of its accepted rows, if a draft network (such
# as an MTP head) takes them as its input.
Features = dict[Sequence, Rows | None]


class StepLoop:
    """Takes the steps of the scheduler's requests on one model runner."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler[Generation],
        totals: Totals,
        *,
        overlaps_bursts: bool,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._totals = totals
        self._overlaps_bursts = overlaps_bursts
        self._pictures = PictureEncoder(runner.picture_cache_bytes)
        self._next_burst: Burst | None = None  # already running on the device

    def step(self) -> None:
        """Advance the running requests by one forward pass, or by one burst."""
        burst = self._next_burst
        self._next_burst = None
        spans = {} if burst else self._schedule()
        lengths = {each.sequence: len(each.sequence.tokens) for each in self._scheduler.running}
        if burst:
            self._finish_burst(burst, is_first=False)
        else:
            self._run(spans)
        if self._runner.speculator:
            for sequence, length in lengths.items():
                if len(sequence.tokens) > length:
                    self._runner.speculator.observe(sequence, len(sequence.tokens) - length)

    def _run(self, spans: dict[Generation, Span]) -> None:
        """Draft, run and accept the scheduled spans."""
        speculator = self._runner.speculator
        if speculator:  # It frees its state for the requests that ended or were preempted.
            speculator.retain([generation.sequence for generation in self._scheduler.running])
        if not spans:
            return

        decoding = {
            each.sequence: each
            for each in spans
            if each.sequence.pending == 1 and not each.wants_all_logits
        }
        only_decodes = len(decoding) == len(spans)
        trees = {}
        if speculator:
            prefill = [span for each, span in spans.items() if each.sequence not in decoding]
            trees = speculator.draft([each.decoding() for each in decoding.values()], prefill)
            spans = {each: trees.get(each.sequence, span) for each, span in spans.items()}

        burst = None
        started = time.perf_counter()
        has_prefill = not all(generation.has_first_token for generation in spans)
        if only_decodes and not trees and not has_prefill:
            burst = self._launch_burst(list(spans))
        features: Features = {}
        if burst:
            self._finish_burst(burst, is_first=True)
        else:
            outputs = self._runner.program.run(list(spans.values()))
            if has_prefill:
                self._totals.prompt_seconds += time.perf_counter() - started
            features = self._accept(spans, outputs)

        if speculator:
            # The speculator times the steps to choose the next draft's size, and its drafters
            # catch up with the tokens that were accepted.
            rows = sum(len(span.tokens) for span in spans.values())
            seconds = (time.perf_counter() - started) / (burst.steps if burst else 1)
            speculator.learn(rows, seconds, has_prefill=not only_decodes)
            for sequence, hidden in features.items():
                speculator.follow(sequence, hidden, is_prompt=sequence not in decoding)

    def _encode_pictures(self) -> None:
        """Give the vision tower a slice of time, for the oldest request that waits for it."""
        rows = self._runner.limits.rows
        for generation in self._scheduler.running:
            if not generation.is_over and generation.lacks_pictures(rows):
                generation.start_clock()
                start = generation.sequence.num_computed_tokens
                started = time.perf_counter()
                try:
                    self._pictures.work(generation.pictures, start, rows)
                except StrettoError as error:
                    generation.fail(error)
                self._totals.prompt_seconds += time.perf_counter() - started
                return
        self._pictures.drop_unfinished()

    def _schedule(self) -> dict[Generation, Span]:
        """The step's batch: each scheduled request with its span."""
        self._encode_pictures()
        spans = {}
        for generation, rows in self._scheduler.schedule():
            try:
                spans[generation] = generation.span(rows)
            except StrettoError as error:  # Its grammar could not make a mask.
                generation.fail(error)
        return spans

    def _accept(self, spans: Mapping[Generation, Span], outputs: Mapping[str, Rows]) -> Features:
        """Hand each request its rows of the step's outputs.

        A request whose rows could not be computed, as when an expert could not be read, is in
        `program.failed` and fails alone.
        """
        program = self._runner.program
        span_outputs = self._outputs_by_span(spans.values(), outputs)
        paths = {}  # the accepted rows of each tree, by the tree's index in the step
        for index, span in enumerate(spans.values()):
            if span.parents and index not in program.failed:
                sampled = span_outputs[index]["sample"][:, Slot.TOKEN].astype(int).tolist()
                paths[index] = accepted_path(span, sampled)
        if paths:
            # The paths join the KV cache first, because accepting a row may publish its page.
            program.commit({index: path[-1] for index, path in paths.items()})

        features: Features = {}
        for index, (generation, span) in enumerate(spans.items()):
            own_outputs = span_outputs[index]
            hidden = own_outputs.get(self._runner.features or "")
            if index in program.failed:
                generation.fail(program.failed[index])
            elif index in paths:
                generation.accept_path(span, paths[index], own_outputs["sample"])
                hidden = None if hidden is None else hidden[paths[index]]
            else:
                generation.accept(span, own_outputs)
            if not generation.is_over and generation.max_draft_depth > 0:
                features[generation.sequence] = hidden
        return features

    def _outputs_by_span(
        self, spans: Iterable[Span], outputs: Mapping[str, Rows]
    ) -> list[dict[str, Rows]]:
        """Cut the outputs that are needed into each span's rows.

        "features" has a row for every token. The others have one for every row of logits.
        """
        spans = list(spans)
        names = {"sample", self._runner.features}
        if any(span.shows_logits for span in spans):
            names |= {"logits", "hidden"}
        needed = {name: outputs[name] for name in outputs if name in names}  # A GPU reads lazily.
        by_span = []
        token_rows = slice(0)
        logits_rows = slice(0)
        for span in spans:
            token_rows = slice(token_rows.stop, token_rows.stop + len(span.tokens))
            logits_rows = slice(logits_rows.stop, logits_rows.stop + len(span.logits_indices))
            by_span.append(
                {
                    name: rows[token_rows if name == "features" else logits_rows]
                    for name, rows in needed.items()
                }
            )
        return by_span

    # Bursts

    def _launch_burst(self, generations: list[Generation], in_flight: int = 0) -> Burst | None:
        """Start a burst behind `in_flight` steps, if it would leave no running request out."""
        if self._runner.bursts and len(generations) == len(self._scheduler.running):
            return launch_burst(self._runner.bursts, generations, in_flight)
        return None

    def _finish_burst(self, burst: Burst, *, is_first: bool) -> None:
        """Wait for a burst. The next one is launched first, so that the device never idles.

        That is skipped when a request could join, and after two bursts if there is a drafter,
        which needs an ordinary step to get its turn.
        """
        is_drafters_turn = self._runner.speculator is not None and not is_first
        next_burst = None
        if self._overlaps_bursts and not is_drafters_turn and not self._scheduler.could_admit():
            next_burst = self._launch_burst(list(burst.generations), burst.steps)
        burst.accept()
        self._next_burst = next_burst
