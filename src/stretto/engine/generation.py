"""One request under way: what it asks of a step, and what it makes of the result."""

import math
import secrets
import time
from collections import Counter

from stretto.base.errors import ModelError, StrettoError
from stretto.engine.request import Completion, Logprob, Piece, Request, Sink, Timings, Usage
from stretto.graph.ops import Rows
from stretto.graph.sampling import Draw, Slot, noise_key
from stretto.graph.step import Span
from stretto.memory.sequence import Sequence
from stretto.text.stream import TextStream
from stretto.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self, request: Request, sequence: Sequence, tokenizer: Tokenizer, context: int, sink: Sink
    ) -> None:
        self.sequence, self.is_over = sequence, False
        self.wants_all_logits = request.on_logits is not None
        self.cached = 0  # prompt tokens that it did not have to compute
        self._request, self._options, self._tokenizer = request, request.options, tokenizer
        self._sink, self._prompt_length = sink, len(request.prompt)
        room, asked = context - self._prompt_length, self._options.max_tokens
        self._limit = room if asked < 0 else min(asked, room)
        self._seed = secrets.randbits(64) if self._options.seed == -1 else self._options.seed
        banned = tokenizer.vocabulary.stops if self._options.ignore_eos else ()
        self._biases = {**self._options.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._text = TextStream(self._options.stop)
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []
        self._counts: Counter[int] = Counter()
        self._started = self._first_token = 0.0
        self._steps = 0  # of decoding, after the first token

    def cancel(self) -> None:
        """Safe from any thread. The engine frees its pages before the next step."""
        self.is_over = True

    def fail(self, error: StrettoError) -> None:
        if not self.is_over:
            self.is_over = True
            self._sink(error)

    def reuse(self) -> None:
        skipped = self.sequence.reuse()
        if not self._first_token:
            self.cached = min(self.cached + skipped, self.sequence.stored)

    def span(self, rows: int) -> Span:
        sequence, start = self.sequence, self.sequence.stored
        self._started = self._started or time.perf_counter()
        wanted = dict.fromkeys(range(rows), Draw()) if self.wants_all_logits else {}
        if rows == sequence.pending:
            wanted[rows - 1] = self._draw()
        return Span(sequence.tokens[start : start + rows], start, sequence.tables, wanted)

    def _draw(self) -> Draw:
        options, tokens = self._options, self.sequence.tokens
        adjustments = {token: (1.0, bias) for token, bias in self._biases.items()}
        if options.presence_penalty or options.frequency_penalty:
            for token, count in self._counts.items():
                penalty = options.presence_penalty + count * options.frequency_penalty
                adjustments[token] = (1.0, self._biases.get(token, 0.0) - penalty)
        if options.repeat_penalty != 1 and options.repeat_last_n:
            recent = tokens if options.repeat_last_n < 0 else tokens[-options.repeat_last_n :]
            for token in set(recent):
                adjustments[token] = (options.repeat_penalty, adjustments.get(token, (1, 0))[1])
        return Draw(
            adjustments,
            max(options.top_k, 0),
            options.top_p,
            options.min_p,
            options.temperature,
            noise_key(self._seed, len(tokens)),
            options.logprobs,
        )

    def accept(self, span: Span, logits: Rows, samples: Rows) -> None:
        """Take this span's wanted rows of a step's outputs."""
        self.sequence.advance(len(span.tokens))
        if self._request.on_logits:
            for position, row in zip(range(span.start, self._prompt_length), logits, strict=False):
                self._request.on_logits(position, row)
        if self.sequence.pending or self.is_over:
            return
        self._steps += bool(self._first_token)
        self._first_token = self._first_token or time.perf_counter()
        sample = samples[-1].tolist()
        token = int(sample[Slot.TOKEN])
        if token < 0:
            self.fail(
                ModelError("no token can be drawn: all are banned, or the weights are corrupt")
            )
        elif not self._limit:
            self._finish("", [], [], "length")
        elif token in self._tokenizer.vocabulary.stops:
            self._finish("", [], [], "stop")
        else:
            self._append(token, sample)

    def _append(self, token: int, sample: list[float]) -> None:
        self.sequence.tokens.append(token)
        self._counts[token] += 1
        logprobs = []
        if (count := self._options.logprobs) is not None:
            best = map(int, sample[Slot.BEST_TOKENS :][: min(count, self._tokenizer.size)])
            top = list(zip(best, sample[Slot.BEST_LOGPROBS :], strict=False))
            logprobs = [Logprob(token, sample[Slot.LOGPROB], top)]
            self._logprobs += logprobs
        hidden = self._tokenizer.vocabulary.is_control(token)
        text = self._text.add(b"" if hidden else self._tokenizer.bytes_of(token))
        if self._text.stopped_by or len(self.sequence.tokens) - self._prompt_length == self._limit:
            self._finish(text, [token], logprobs, "length")
        else:
            self._pieces.append(text)
            self._sink(Piece(text, [token], logprobs))

    def _finish(self, text: str, last: list[int], logprobs: list[Logprob], reason: str) -> None:
        if not self._text.stopped_by:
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
        )
        self.is_over = True
        self._sink(Piece(text, last, logprobs, completion))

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
        )
