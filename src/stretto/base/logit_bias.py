"""A request's logit biases, checked once and kept as arrays."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sized
from numbers import Integral, Real
from typing import Any

from stretto.base.errors import InputError

MAX_BIASED_TOKENS = 2**18  # enough for every token of Gemma's vocabulary
MAX_BIAS = 1e30  # far inside f32's range, so that adding penalties cannot overflow
_MAX_TOKEN = 2**31 - 1


class LogitBias(Mapping[int, float]):
    """An immutable mapping from token ids to what is added to their logits. -inf bans a token.

    All choices of a request share one instance, and a step copies its arrays once for all rows.
    """

    def __init__(self, tokens: Collection[int] = (), biases: Collection[float] = ()) -> None:
        """The tokens must ascend. `parse_logit_bias` makes an instance from a user's input."""
        self.tokens = array("i", tokens)
        self.biases = array("d", biases)

    def __getitem__(self, token: int) -> float:
        index = bisect_left(self.tokens, token)
        if index == len(self.tokens) or self.tokens[index] != token:
            raise KeyError(token)
        return self.biases[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return repr(dict(zip(self.tokens, self.biases, strict=True)))

    def below(self, vocab_size: int) -> "LogitBias":
        """Return the biases of the tokens that a vocabulary of this size has."""
        count = bisect_left(self.tokens, vocab_size)
        if count == len(self):
            return self
        return LogitBias(self.tokens[:count], self.biases[:count])


NO_BIAS = LogitBias()


def parse_logit_bias(name: str, given: Any) -> LogitBias:
    """Check a mapping from token ids to biases, or a list of such pairs.

    Ids may be strings, as JSON's keys are. A bias of False bans its token.
    """
    if isinstance(given, LogitBias):
        return given
    if isinstance(given, Sized) and len(given) > MAX_BIASED_TOKENS:
        raise _error(name, f"may name at most {MAX_BIASED_TOKENS} tokens, not {len(given)}")
    try:
        biases = {
            int(token) if isinstance(token, str) else token: -math.inf if bias is False else bias
            for token, bias in dict(given).items()
        }
    except (TypeError, ValueError):
        raise _error(name, "must map token ids to numbers") from None
    if not (_are_all(biases, Integral) and _are_all(biases.values(), Real)):
        raise _error(name, "must map token ids to numbers")
    tokens = sorted(biases)
    if tokens and (tokens[0] < 0 or tokens[-1] > _MAX_TOKEN):
        raise _error(name, f"takes token ids from 0 to {_MAX_TOKEN}")
    if not all(-MAX_BIAS <= bias <= MAX_BIAS or bias == -math.inf for bias in biases.values()):
        raise _error(name, f"takes biases from {-MAX_BIAS} to {MAX_BIAS}, or false to ban a token")
    return LogitBias(tokens, [biases[token] for token in tokens])


def _are_all(values: Collection[Any], kind: type) -> bool:
    """Whether all values are numbers of this kind. Each type is tested once, which is quick."""
    return all(issubclass(each, kind) and each is not bool for each in set(map(type, values)))


def _error(name: str, problem: str) -> InputError:
    return InputError(f"{name} {problem}", name)
