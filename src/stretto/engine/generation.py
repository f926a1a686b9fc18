"""One request under way: what it asks of a step, and what it makes of the result."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from stretto.base.errors import ModelError, StrettoError
from stretto.engine.prefix_cache import PrefixCache
from stretto.engine.request import Completion, Logprob, Piece, Request, Sink, Timings, Usage
from stretto.engine.sampler import Cursor, Sampler
from stretto.graph.ops import Rows
from stretto.graph.sampling import SamplingParams, Slot
from stretto.graph.step import Span, tokens_before
from stretto.memory.sequence import Sequence
from stretto.speculation.speculator import Decoding
from stretto.text.stream import TextStream
from stretto.text.tokenizer import Tokenizer

_CERTAIN = 1e30  # added to a logit, it decides the draw


@dataclass
class Totals:
    """Since the engine started."""

    prompt: int = 0  # tokens computed
    cached: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0  # of those drafted
    finished: int = 0  # requests


@dataclass
class Shared:
    """What all of an engine's generations use."""

    tokenizer: Tokenizer
    context: int
    prefixes: PrefixCache
    totals: Totals


class Generation:
    def __init__(self, request: Request, sequence: Sequence, shared: Shared, sink: Sink) -> None:
        self.sequence, self.is_over = sequence, False
        self.wants_all_logits = request.wants_all_rows
        self.cached = 0  # prompt tokens that it did not have to compute
        self._request, self._options, self._shared = request, request.options, shared
        self._tokenizer = tokenizer = shared.tokenizer
        self._sink, self._prompt_length = sink, len(request.prompt)
        self._drawing = Sampler(request, sequence.tokens, tokenizer)
        self._steering = self._drawing.steering
        self._prompt_logprobs: list[Logprob] = []
        room, asked = shared.context - self._prompt_length, self._options.max_tokens
        self._limit = room if asked < 0 else min(asked, room)
        self._text = TextStream(self._options.stop, request.least_indent)
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self._started = self._first_token = 0.0
        self._steps = 0  # tokens drawn after the first
        self._drafted = self._accepted = 0

    def cancel(self) -> None:
        """Safe from any thread. The engine frees its pages before the next step."""
        self.is_over = True

    def fail(self, error: StrettoError) -> None:
        if not self.is_over:
            self.is_over = True
            self._sink(error)

    def reuse(self) -> None:
        skipped = self._shared.prefixes.restore(self.sequence)
        if not self._first_token:
            self.cached = min(self.cached + skipped, self.sequence.num_computed_tokens)

    def span(self, rows: int) -> Span:
        sequence, start, wanted = self.sequence, self.sequence.num_computed_tokens, {}
        self._started = self._started or time.perf_counter()
        if (
            self.wants_all_logits
        ):  # Each row is made to draw the prompt's next token, and so scores it.
            alternatives = (self._options.logprobs or 0) if self._request.scores_prompt else None
            for row, token in enumerate(sequence.tokens[start + 1 : start + rows + 1]):
                wanted[row] = SamplingParams({token: (1, _CERTAIN)}, alternatives=alternatives)
        if rows == sequence.pending:
            self._cursor = Cursor(self._drawing, self._steering)
            wanted[rows - 1] = self._cursor.draw
        return Span(
            sequence.tokens[start : start + rows],
            start,
            sequence.tables,
            wanted,
            pinned=sequence.pinned,
            before=tokens_before(sequence.tokens, start),
            shows_logits=self.wants_all_logits,
        )

    @property
    def room(self) -> int:
        """For drafts: the tokens that it can use after the next."""
        generated = len(self.sequence.tokens) - self._prompt_length
        return 0 if self.wants_all_logits else self._limit - generated - 1

    @property
    def has_begun(self) -> bool:
        """Whether it has its first token, which nothing may hold up."""
        return bool(self._first_token)

    @property
    def foresight(self) -> int:
        """How many of its next draws are known already, whichever tokens come."""
        return 0 if self._drawing.has_penalties else min(self._steering.free_tokens, self.room + 1)

    def span_ahead(self, steps: int) -> Span:
        """The row that will follow so many others. Its token is right only for none."""
        sequence, draw = self.sequence, Cursor(self._drawing, self._steering).ahead(steps)
        return Span(
            sequence.tokens[-1:],
            sequence.num_computed_tokens + steps,
            sequence.tables,
            {0: draw},
            pinned=sequence.pinned,
        )

    def accept_row(self, sample: Rows) -> None:
        if not self.is_over:
            self._advance(1)
            self._take(sample.tolist())

    def decoding(self) -> Decoding:
        """After `span`, for a single row."""
        return Decoding(self.sequence, self._cursor, self.room, not self._steps)

    def accept_path(self, span: Span, path: list[int], samples: Rows) -> None:
        """Each row of a tree's true path is taken as the step of plain decoding that it equals."""
        self._count_drafts(len(span.tokens) - 1, 0)
        for depth, row in enumerate(path):
            if not self.is_over:
                self._count_drafts(0, depth + 1 < len(path))
                self.accept_row(samples[row])

    def _count_drafts(self, drafted: int, accepted: int) -> None:
        totals = self._shared.totals
        self._drafted, totals.drafted = self._drafted + drafted, totals.drafted + drafted
        self._accepted, totals.accepted = self._accepted + accepted, totals.accepted + accepted

    def _advance(self, rows: int) -> None:
        ends_prompt = rows == self.sequence.pending and not self._first_token
        self._shared.prefixes.remember(self.sequence, rows, ends_prompt=ends_prompt)
        self.sequence.advance(rows)
        if ends_prompt:
            self._shared.totals.prompt += self._prompt_length - self.cached
            self._shared.totals.cached += self.cached

    def accept(self, span: Span, outputs: Mapping[str, Rows]) -> None:
        """Take this span's wanted rows of a step's outputs."""
        rows, samples = len(span.tokens), outputs["sample"]
        self._advance(rows)
        if self.wants_all_logits:
            for row, position in enumerate(
                range(span.start, min(span.start + rows, self._prompt_length))
            ):
                if self._request.on_row:
                    self._request.on_row(
                        position, {name: each[row] for name, each in outputs.items()}
                    )
                if (
                    self._request.scores_prompt
                    and position == len(self._prompt_logprobs) < self._prompt_length - 1
                ):
                    self._prompt_logprobs.append(self._logprob(samples[row].tolist()))
        if not (self.sequence.pending or self.is_over):
            self._take(samples[-1].tolist())

    def _take(self, sample: list[float]) -> None:
        self._steps += bool(self._first_token)
        self._first_token = self._first_token or time.perf_counter()
        token = int(sample[Slot.TOKEN])
        if token < 0:
            self.fail(
                ModelError("no token can be drawn: all are banned, or the weights are corrupt")
            )
        elif not self._limit:
            self._finish("", [], [], "length")
        elif token in self._tokenizer.vocabulary.stops:
            # Evaluators drop the last score as the generated token's, so there must be one.
            self._finish("", [], [self._logprob(sample)] * self._request.scores_prompt, "stop")
        else:
            self._append(token, sample)

    def _logprob(self, sample: list[float]) -> Logprob:
        count = min(self._options.logprobs or 0, self._tokenizer.size)
        best = map(int, sample[Slot.BEST_TOKENS :][:count])
        top = list(zip(best, sample[Slot.BEST_LOGPROBS :], strict=False))
        return Logprob(int(sample[Slot.TOKEN]), sample[Slot.LOGPROB], top)

    def _send(
        self, text: str, tokens: list[int], logprobs: list[Logprob], done: Completion | None = None
    ) -> None:
        self._sink(
            Piece(text, tokens, logprobs, done, () if self._pieces else self._prompt_logprobs)
        )
        self._pieces.append(text)

    def _spelling(self, token: int) -> bytes:
        """A control token shows only to a parser or a stop string that is waiting for it."""
        data = self._tokenizer.bytes_of(token)
        if (
            not self._tokenizer.vocabulary.is_control(token)
            or token in self._request.constraints.shown
        ):
            return data
        return data if data.decode() in self._options.stop else b""

    def _append(self, token: int, sample: list[float]) -> None:
        self._drawing.append(token)
        self._shared.totals.generated += 1
        logprobs = [] if self._options.logprobs is None else [self._logprob(sample)]
        self._logprobs += logprobs
        text = self._text.add(self._spelling(token), can_stop=self._steering.may_stop)
        deadline = self._request.line_deadline
        is_late = (
            deadline > 0 and "\n" in text and time.perf_counter() - self._first_token > deadline
        )
        if (
            self._text.is_over
            or is_late
            or len(self.sequence.tokens) - self._prompt_length == self._limit
        ):
            self._finish(text, [token], logprobs, "length")
        else:
            self._send(text, [token], logprobs)

    def _finish(self, text: str, last: list[int], logprobs: list[Logprob], reason: str) -> None:
        if not self._text.is_over:
            text += self._text.add(b"", last=True)
        tokens = self.sequence.tokens[self._prompt_length :]
        completion = Completion(
            "".join(self._pieces) + text,
            tokens,
            "stop" if self._text.stopped_by else reason,
            Usage(self._prompt_length, len(tokens), self._prompt_length + len(tokens)),
            self._timings(len(tokens)),
            self._logprobs,
            self._text.stopped_by,
            self._steering.reasoning_tokens,
            self._steering.was_forced,
        )
        self.is_over = True
        self._shared.totals.finished += 1
        self._send(text, last, logprobs, completion)

    def _timings(self, generated: int) -> Timings:
        computed = self._prompt_length - self.cached
        reading, writing = (
            self._first_token - self._started,
            time.perf_counter() - self._first_token,
        )
        return Timings(
            cache_n=self.cached,
            prompt_n=computed,
            prompt_ms=1000 * reading,
            prompt_per_second=computed / reading,
            predicted_n=generated,
            predicted_ms=1000 * writing,
            predicted_per_second=self._steps / writing if self._steps else 0.0,
            draft_n=self._drafted,
            draft_n_accepted=self._accepted,
        )
