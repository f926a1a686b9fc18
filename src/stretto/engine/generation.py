"""One request under way: the rows that it asks of a step, and what it does with their results.

A `Generation` is what vLLM calls a request inside the scheduler. Its `Sequence` holds the tokens
and the page tables, its `Sampler` gives each row's sampling parameters, and its `Output` turns
sampled tokens into text for the caller. In each step the loop calls `span`, runs the model, and
then calls one of the `accept` methods.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from stretto.base.errors import ModelError, StrettoError
from stretto.engine.output import Output, Stopwatch
from stretto.engine.pictures import PendingPictures
from stretto.engine.prefix_cache import PrefixCache
from stretto.engine.request import Piece, Request, Sink
from stretto.engine.sampler import Cursor, Sampler
from stretto.engine.scheduler import Group
from stretto.engine.totals import Totals
from stretto.graph.ops import Rows
from stretto.graph.sampling import SamplingParams, Slot
from stretto.graph.step import Span, tokens_before
from stretto.memory.sequence import Sequence
from stretto.speculation.speculator import Decoding
from stretto.text.tokenizer import Tokenizer

_CERTAIN = 1e30  # added to a token's logit, it makes that token the sample


@dataclass
class Shared:
    """What all of an engine's generations use."""

    tokenizer: Tokenizer
    context: int
    prefix_cache: PrefixCache
    totals: Totals


class Generation:
    """A request from its submission to its last token. Only `cancel` is for other threads."""

    def __init__(
        self, request: Request, sequence: Sequence, group: Group, shared: Shared, sink: Sink
    ) -> None:
        self.sequence = sequence
        self.group = group
        self.is_over = False
        self.wants_all_logits = request.wants_all_rows
        salt = request.cache_salt if sequence.shares else None
        self.pictures = PendingPictures(request.pictures, salt)
        self._request = request
        self._shared = shared
        self._prompt_length = len(request.prompt)
        self._max_tokens = shared.context - self._prompt_length
        if request.options.max_tokens >= 0:
            self._max_tokens = min(self._max_tokens, request.options.max_tokens)
        self._sampler = Sampler(request, sequence.tokens, shared.tokenizer)
        self._constraints = self._sampler.constraints
        self._output = Output(request, shared.tokenizer, sink)
        self._stopwatch = Stopwatch()
        self._counted = 0  # its prompt tokens that `Totals.prompt` includes
        self._cursor: Cursor  # the sampling state at its next token; drafts branch off from it

    def cancel(self) -> None:
        """End the request without an event. The engine frees its pages before the next step."""
        self.is_over = True

    def fail(self, error: StrettoError) -> None:
        if not self.is_over:
            self.is_over = True
            self._output.send_error(error)

    @property
    def has_first_token(self) -> bool:
        """Whether the request's prefill has ended."""
        return bool(self._stopwatch.first_token)

    @property
    def _generated(self) -> int:
        return len(self.sequence.tokens) - self._prompt_length

    @property
    def max_draft_depth(self) -> int:
        """How many tokens the answer may still have after the next one."""
        return 0 if self.wants_all_logits else self._max_tokens - self._generated - 1

    @property
    def predictable_steps(self) -> int:
        """How many steps a burst may take: their sampling must not depend on earlier samples."""
        if self._sampler.has_penalties:
            return 0
        return min(self._constraints.free_tokens, self.max_draft_depth + 1)

    # What it asks of a step

    def reuse_prefix(self) -> None:
        """Skip the tokens whose pages are in the prefix cache."""
        skipped = self._shared.prefix_cache.restore(self.sequence)
        if not self.has_first_token:
            # After a preemption it may find its own pages, which do not count as cached.
            not_computed = max(self.sequence.num_computed_tokens - self._counted, 0)
            self._stopwatch.cached = min(self._stopwatch.cached + skipped, not_computed)

    def lacks_pictures(self, rows: int) -> bool:
        """Whether a picture among its next rows has yet to be encoded."""
        return self.pictures.first_missing(self.sequence.num_computed_tokens, rows) is not None

    def start_clock(self) -> None:
        """The time of its prefill runs from the first call on."""
        if not self._stopwatch.started:
            self._stopwatch.started = time.perf_counter()

    def span(self, rows: int) -> Span:
        """The request's next rows. If they reach its newest token, the last row is sampled."""
        sequence = self.sequence
        start = sequence.num_computed_tokens
        self.start_clock()
        logits_indices = self._prompt_samples(start, rows) if self.wants_all_logits else {}
        if rows == sequence.pending:
            self._cursor = Cursor(self._sampler, self._constraints)
            logits_indices[rows - 1] = self._cursor.params
        return Span(
            sequence.tokens[start : start + rows],
            start,
            sequence.tables,
            logits_indices,
            pinned=sequence.pinned,
            adapter_scales=sequence.adapter_scales,
            before=tokens_before(sequence.tokens, start),
            shows_logits=self.wants_all_logits,
            needs_only_hidden=self._request.needs_only_hidden,
            pictures=self.pictures.encoded(start, rows),
            rope_lag=sequence.rope_lag,
        )

    def _prompt_samples(self, start: int, rows: int) -> dict[int, SamplingParams]:
        """Each row is made to sample the prompt's next token, and so scores that token."""
        alternatives = None
        if self._request.scores_prompt:
            alternatives = self._request.options.logprobs or 0
        next_tokens = self.sequence.tokens[start + 1 : start + rows + 1]
        return {
            row: SamplingParams({token: (1, _CERTAIN)}, alternatives=alternatives)
            for row, token in enumerate(next_tokens)
        }

    def span_ahead(self, steps: int) -> Span:
        """The request's row in a burst, `steps` steps from now. The device fills in its token."""
        sequence = self.sequence
        return Span(
            sequence.tokens[-1:],
            sequence.num_computed_tokens + steps,
            sequence.tables,
            {0: Cursor(self._sampler, self._constraints).ahead(steps)},
            rope_lag=sequence.rope_lag,
            pinned=sequence.pinned,
            adapter_scales=sequence.adapter_scales,
        )

    def decoding(self) -> Decoding:
        """What a drafter needs to know of the request. Call `span` for one row first."""
        is_first_step = self._stopwatch.decode_steps == 0
        return Decoding(self.sequence, self._cursor, self.max_draft_depth, is_first_step)

    # What it does with the results

    def accept(self, span: Span, outputs: Mapping[str, Rows]) -> None:
        """Take its rows of a step's outputs, for a span without a draft."""
        self._advance(len(span.tokens))
        if self.wants_all_logits:
            self._report_prompt_rows(span, outputs)
        if not (self.sequence.pending or self.is_over):
            self._take_sample(outputs["sample"][-1].tolist())

    def accept_path(self, span: Span, path: list[int], samples: Rows) -> None:
        """Take the accepted path of a draft tree, each row as the decode step that it equals."""
        totals = self._shared.totals
        self._stopwatch.drafted += len(span.tokens) - 1
        totals.drafted += len(span.tokens) - 1
        for row in path:
            if not self.is_over and row != path[-1]:  # Its sample is the next row's drafted token.
                self._stopwatch.accepted += 1
                totals.accepted += 1
            self.accept_row(samples[row])

    def accept_row(self, sample: Rows) -> None:
        """Take one step of decoding, unless the answer has ended."""
        if not self.is_over:
            self._advance(1)
            self._take_sample(sample.tolist())

    def _advance(self, rows: int) -> None:
        """Mark rows as computed, offer them to the prefix cache, and count them in the totals."""
        is_prefill = not self.has_first_token
        ends_prompt = is_prefill and rows == self.sequence.pending
        self._shared.prefix_cache.remember(self.sequence, rows, ends_prompt=ends_prompt)
        self.sequence.advance(rows)
        self.pictures.release_before(self.sequence.num_computed_tokens)
        if is_prefill:
            computed = self.sequence.num_computed_tokens - self._stopwatch.cached
            self._shared.totals.prompt += max(computed - self._counted, 0)
            self._counted = max(computed, self._counted)
        if ends_prompt:
            self._shared.totals.cached += self._stopwatch.cached

    def _report_prompt_rows(self, span: Span, outputs: Mapping[str, Rows]) -> None:
        """Pass on the results of prompt rows, for `echo`, embeddings and `LLM.logits`."""
        scored = self._output.prompt_logprobs
        end = min(span.start + len(span.tokens), self._prompt_length)
        for row, position in enumerate(range(span.start, end)):
            if self._request.on_row:
                self._request.on_row(position, {name: each[row] for name, each in outputs.items()})
            is_new = position == len(scored)  # A preemption makes rows run again.
            if self._request.scores_prompt and is_new and position < self._prompt_length - 1:
                scored.append(self._output.logprob(outputs["sample"][row].tolist()))

    def _take_sample(self, sample: list[float]) -> None:
        """End the answer or extend it, by a sampled row with the fields that `Slot` lists."""
        self._stopwatch.count_sample()
        token = int(sample[Slot.TOKEN])
        if token < 0:
            message = "no token can be sampled: all are banned, or the weights are corrupt"
            self.fail(ModelError(message))
        elif self._max_tokens == 0:
            self._finish(Piece("", []), "length")
        elif token in self._shared.tokenizer.vocabulary.stops:
            # Evaluators drop the last score as the generated token's, so there must be one.
            logprobs = [self._output.logprob(sample)] if self._request.scores_prompt else []
            self._finish(Piece("", [], logprobs), "stop")
        else:
            self._append(token, sample)

    def _append(self, token: int, sample: list[float]) -> None:
        self._sampler.append(token)
        self._shared.totals.generated += 1
        piece = self._output.add(token, sample, can_stop=self._constraints.may_stop)
        is_full = self._generated == self._max_tokens
        if is_full or self._output.has_stopped or self._ends_late_line(piece.text):
            self._finish(piece, "length")  # `Output` makes it "stop" if a stop string matched.
        else:
            self._output.send(piece)

    def _ends_late_line(self, text: str) -> bool:
        """Whether the text ends a line after the request's deadline for code completion."""
        deadline = self._request.line_deadline
        if deadline <= 0 or "\n" not in text:
            return False
        return time.perf_counter() - self._stopwatch.first_token > deadline

    def _finish(self, last: Piece, reason: str) -> None:
        tokens = self.sequence.tokens[self._prompt_length :]
        timings = self._stopwatch.timings(self._prompt_length, len(tokens))
        self.is_over = True
        self._shared.totals.finished += 1
        self._output.send_last(last, tokens, reason, timings, self._constraints)
