"""How each token of an answer is drawn: after the tokens so far, or after some guesses too."""

import math
import secrets
from collections import Counter
from dataclasses import replace
from functools import cached_property

from stretto.base.errors import InputError
from stretto.engine.constraints import ConstraintState
from stretto.engine.request import Request
from stretto.graph.sampling import SamplingParams, noise_key
from stretto.text.tokenizer import Tokenizer


class Sampler:
    def __init__(self, request: Request, tokens: list[int], tokenizer: Tokenizer) -> None:
        self.options, self.tokenizer, self._tokens = request.options, tokenizer, tokens
        self.steering = ConstraintState(request.constraints, tokenizer)
        self._seed = secrets.randbits(64) if self.options.seed == -1 else self.options.seed
        ignores = self.options.ignore_eos and not request.constraints.matcher
        banned = (
            *tokenizer.vocabulary.suppressed,
            *(tokenizer.vocabulary.stops if ignores else ()),
        )
        self._biases = {**self.options.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._counts: Counter[int] = Counter()

    def append(self, token: int) -> None:
        self._tokens.append(token)
        self._counts[token] += 1
        self.steering.accept(token)

    @property
    def has_penalties(self) -> bool:
        options = self.options
        repeats = options.repeat_penalty != 1 and options.repeat_last_n
        return bool(repeats or options.presence_penalty or options.frequency_penalty)

    def key(self, later: int) -> int:
        return noise_key(self._seed, len(self._tokens) + later)

    def draw(self, guesses: tuple[int, ...], allowed: bytes | None) -> SamplingParams:
        options, last = self.options, self.options.repeat_last_n
        adjustments = {token: (1.0, bias) for token, bias in self._biases.items()}
        if options.presence_penalty or options.frequency_penalty:
            for token, count in (self._counts + Counter(guesses)).items():
                penalty = options.presence_penalty + count * options.frequency_penalty
                adjustments[token] = (1.0, self._biases.get(token, 0.0) - penalty)
        if options.repeat_penalty != 1 and last:
            first = -last if last > 0 else 0
            for token in set([*self._tokens[first:], *guesses][first:]):
                adjustments[token] = (options.repeat_penalty, adjustments.get(token, (1, 0))[1])
        return SamplingParams(
            adjustments,
            max(options.top_k, 0),
            options.top_p,
            options.min_p,
            options.temperature,
            self.key(len(guesses)),
            options.logprobs,
            allowed,
        )


class Cursor:
    """A place in the answer, good until its next token comes."""

    def __init__(
        self, drawing: Sampler, steering: ConstraintState, guesses: tuple[int, ...] = ()
    ) -> None:
        self._drawing, self._steering, self._guesses = drawing, steering, guesses
        self._allowed = steering.allowed()

    @cached_property
    def draw(self) -> SamplingParams:
        return self._drawing.draw(self._guesses, self._allowed)

    def ahead(self, count: int) -> SamplingParams:
        return replace(self.draw, key=self._drawing.key(len(self._guesses) + count), allowed=None)

    def after(self, token: int) -> "Cursor | None":
        tokenizer = self._drawing.tokenizer
        if (
            token >= tokenizer.size
            or token in tokenizer.vocabulary.stops
            or not self.draw.allows(token)
        ):
            return None
        try:
            return Cursor(self._drawing, self._steering.after(token), (*self._guesses, token))
        except InputError:  # The grammar has failed, which counts only if the answer gets here.
            return None
