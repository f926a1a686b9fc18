"""One request's output: sampled tokens become pieces of text, and at last a `Completion`."""

import time
from collections.abc import Sequence
from dataclasses import replace

from stretto.base.errors import StrettoError
from stretto.engine.constraints import ConstraintState
from stretto.engine.request import Completion, Logprob, Piece, Request, Sink, Timings, Usage
from stretto.graph.sampling import Slot
from stretto.text.stream import TextStream
from stretto.text.tokenizer import Tokenizer


class Stopwatch:
    """The counts and times of one request, from which its `Timings` are made."""

    def __init__(self) -> None:
        self.started = 0.0  # when its first step began
        self.first_token = 0.0  # when that was sampled; 0 until then
        self.decode_steps = 0  # tokens sampled after the first
        self.cached = 0  # prompt tokens that it did not have to compute
        self.drafted = 0
        self.accepted = 0

    def count_sample(self) -> None:
        if self.first_token:
            self.decode_steps += 1
        else:
            self.first_token = time.perf_counter()

    def timings(self, prompt_length: int, generated: int) -> Timings:
        computed = prompt_length - self.cached
        prefill_seconds = self.first_token - self.started
        decode_seconds = time.perf_counter() - self.first_token
        return Timings(
            cache_n=self.cached,
            prompt_n=computed,
            prompt_ms=1000 * prefill_seconds,
            prompt_per_second=computed / prefill_seconds,
            predicted_n=generated,
            predicted_ms=1000 * decode_seconds,
            predicted_per_second=self.decode_steps / decode_seconds if self.decode_steps else 0.0,
            draft_n=self.drafted,
            draft_n_accepted=self.accepted,
        )


class Output:
    """Detokenizes an answer, watches for its stop strings, and sends its pieces to the sink."""

    def __init__(self, request: Request, tokenizer: Tokenizer, sink: Sink) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._sink = sink
        self._stream = TextStream(request.options.stop, request.least_indent)
        self._sent_texts: list[str] = []
        self._logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []

    @property
    def has_stopped(self) -> bool:
        """Whether the text has reached a stop string, or a line that is indented too little."""
        return self._stream.is_over

    def logprob(self, sample: Sequence[float]) -> Logprob:
        """The log-probabilities in a row that the sampling op wrote."""
        count = min(self._request.options.logprobs or 0, self._tokenizer.size)
        best_tokens = map(int, sample[Slot.BEST_TOKENS :][:count])
        top = list(zip(best_tokens, sample[Slot.BEST_LOGPROBS :], strict=False))
        return Logprob(int(sample[Slot.TOKEN]), sample[Slot.LOGPROB], top)

    def add(self, token: int, sample: Sequence[float], *, can_stop: bool) -> Piece:
        """The piece for a new token. Its text lacks whatever may yet become a stop string."""
        logprobs = [] if self._request.options.logprobs is None else [self.logprob(sample)]
        self._logprobs += logprobs
        text = self._stream.add(self._spelling(token), can_stop=can_stop)
        return Piece(text, [token], logprobs)

    def _spelling(self, token: int) -> bytes:
        """A control token shows only to a parser or a stop string that is waiting for it."""
        data = self._tokenizer.bytes_of(token)
        is_control = self._tokenizer.vocabulary.is_control(token)
        if not is_control or token in self._request.constraints.shown:
            return data
        return data if data.decode() in self._request.options.stop else b""

    def send(self, piece: Piece) -> None:
        if not self._sent_texts and self.prompt_logprobs:
            piece = replace(piece, prompt_logprobs=self.prompt_logprobs)
        self._sent_texts.append(piece.text)
        self._sink(piece)

    def send_error(self, error: StrettoError) -> None:
        self._sink(error)

    def send_last(
        self,
        piece: Piece,
        tokens: list[int],
        reason: str,
        timings: Timings,
        constraints: ConstraintState,
    ) -> None:
        """Send the last piece, with the text that was held back and the whole answer."""
        text = piece.text
        if not self._stream.is_over:
            text += self._stream.add(b"", last=True)
        prompt_length = len(self._request.prompt)
        completion = Completion(
            text="".join(self._sent_texts) + text,
            tokens=tokens,
            finish_reason="stop" if self._stream.stopped_by else reason,
            usage=Usage(prompt_length, len(tokens), prompt_length + len(tokens)),
            timings=timings,
            logprobs=self._logprobs,
            stop=self._stream.stopped_by,
            reasoning_tokens=constraints.reasoning_tokens,
            reasoning_was_cut=constraints.was_forced,
        )
        self.send(replace(piece, text=text, completion=completion))
