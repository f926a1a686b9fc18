"""Turns a request's options and its tokens so far into each row's sampling parameters.

Everything that depends on history (penalties, DRY, a grammar's mask, the noise key) is computed
here. The back end then applies it to the logits, as graph/sampling.py defines.
"""

import math
import secrets
from collections import Counter
from dataclasses import replace
from functools import cached_property

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.engine.constraints import ConstraintState
from stretto.engine.dry import DryPenalty, Repeats
from stretto.engine.request import Request
from stretto.graph.sampling import Filter, SamplingParams, noise_key
from stretto.text.tokenizer import Tokenizer


def _fixed_params(options: Options) -> SamplingParams:
    """Return the sampling parameters that are the same for every token of an answer."""
    active = options.active_samplers
    order = [Filter[name.upper()] for name in active if name not in ("penalties", "dry")]
    return SamplingParams(
        top_k=max(options.top_k, 0),
        top_p=options.top_p,
        min_p=options.min_p,
        temperature=options.temperature,
        alternatives=options.logprobs,
        logit_bias=options.biases,
        top_n_sigma=options.top_n_sigma,
        typical_p=options.typical_p,
        xtc_probability=options.xtc_probability,
        xtc_threshold=options.xtc_threshold,
        min_keep=options.min_keep,
        order=tuple(order if "temperature" in active else [*order, Filter.TEMPERATURE]),
    )


class Sampler:
    """The sampling state of one answer. `tokens` is the sequence's own list, which it extends."""

    def __init__(self, request: Request, tokens: list[int], tokenizer: Tokenizer) -> None:
        options = request.options.in_effect()
        self.tokenizer = tokenizer
        self.constraints = ConstraintState(request.constraints, tokenizer)
        self._options = options
        self._tokens = tokens
        self._seed = secrets.randbits(64) if options.seed == -1 else options.seed
        self._fixed = _fixed_params(options)
        self._counts: Counter[int] = Counter()  # of the generated tokens

        banned = list(tokenizer.vocabulary.suppressed)
        if options.ignore_eos and not request.constraints.matcher:  # A grammar must be able to end.
            banned += tokenizer.vocabulary.stops
        self._bans = dict.fromkeys(banned, (1.0, -math.inf))

        active = options.active_samplers
        # Whether a row's adjustments depend on the tokens before it.
        self.has_penalties = "penalties" in active or "dry" in active
        self._dry = DryPenalty(options, tokenizer.bytes_of) if "dry" in active else None
        # DRY's states, by the draft tokens after `tokens`. They are computed when first needed.
        self._repeats: dict[tuple[int, ...], Repeats] = {}

    def append(self, token: int) -> None:
        """Record a token of the answer."""
        if self._dry:
            self._repeats = {(): self._repeats_after(self._dry, (token,))}
        self._tokens.append(token)
        self._counts[token] += 1
        self.constraints.accept(token)

    def key(self, offset: int) -> int:
        """Return the noise key of the token that comes so many places after the next."""
        return noise_key(self._seed, len(self._tokens) + offset)

    def params(self, drafted: tuple[int, ...], allowed: bytes | None) -> SamplingParams:
        """Return the parameters of the token that follows the answer and these draft tokens."""
        adjustments = self._penalties(drafted) | self._bans if self.has_penalties else self._bans
        key = self.key(len(drafted))
        return replace(self._fixed, adjustments=adjustments, key=key, allowed=allowed)

    def _penalties(self, drafted: tuple[int, ...]) -> dict[int, tuple[float, float]]:
        """Return (penalty, shift) for each penalised token. The shift includes its logit bias."""
        options = self._options
        subtracted = (
            self._dry.penalties(self._repeats_after(self._dry, drafted)) if self._dry else {}
        )
        if options.has_count_penalties:
            for token, count in (self._counts + Counter(drafted)).items():
                penalty = options.presence_penalty + count * options.frequency_penalty
                subtracted[token] = subtracted.get(token, 0.0) + penalty
        recent: set[int] = set()
        if options.has_repeat_penalty:
            first = -options.repeat_last_n if options.repeat_last_n > 0 else 0
            recent = set([*self._tokens[first:], *drafted][first:])

        penalties = {}
        for token in subtracted.keys() | recent:
            bias = options.logit_bias.get(token, 0.0) if options.logit_bias else 0.0
            divisor = options.repeat_penalty if token in recent else 1.0
            penalties[token] = (divisor, bias - subtracted.get(token, 0.0))
        return penalties

    def _repeats_after(self, dry: DryPenalty, drafted: tuple[int, ...]) -> Repeats:
        if drafted not in self._repeats:
            if drafted:
                repeats = dry.after(self._repeats_after(dry, drafted[:-1]), drafted[-1])
            else:
                repeats = dry.start(self._tokens)
            self._repeats[drafted] = repeats
        return self._repeats[drafted]


class Cursor:
    """A position in an answer: its end, or some draft tokens beyond that.

    It is valid until the answer's next token is appended.
    """

    def __init__(
        self, sampler: Sampler, constraints: ConstraintState, drafted: tuple[int, ...] = ()
    ) -> None:
        self._sampler = sampler
        self._constraints = constraints
        self._drafted = drafted
        self._allowed = constraints.allowed()

    @cached_property
    def params(self) -> SamplingParams:
        """The sampling parameters of the token that comes next."""
        return self._sampler.params(self._drafted, self._allowed)

    def ahead(self, count: int) -> SamplingParams:
        """Return the parameters `count` tokens later, as far as they are known without those."""
        return replace(self.params, key=self._sampler.key(len(self._drafted) + count), allowed=None)

    def after(self, token: int) -> "Cursor | None":
        """Return the position after a draft token, unless it is forbidden or ends the answer."""
        tokenizer = self._sampler.tokenizer
        if token >= tokenizer.size or token in tokenizer.vocabulary.stops:
            return None
        if not self.params.allows(token):
            return None
        try:
            return Cursor(self._sampler, self._constraints.after(token), (*self._drafted, token))
        except InputError:  # The grammar has failed, which counts only if the answer gets here.
            return None
