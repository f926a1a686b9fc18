"""The options of one request: sampling parameters and stop conditions. Checked on entry."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from stretto.base.checks import INT32_MAX, Checked, check_number, one_of, real, whole
from stretto.base.errors import InputError

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True)
class Options(Checked):
    """How one answer is generated."""

    max_tokens: int = whole(-1, -1)  # -1: until the model stops or the context is full
    temperature: float = real(0.8, 0, 100)
    top_k: int = whole(40, -1)
    top_p: float = real(0.95, 0, 1)
    min_p: float = real(0.05, 0, 1)
    seed: int = whole(-1, -(2**63), 2**64 - 1)  # -1: a new one for each request
    repeat_penalty: float = real(1.0, 0.01, 100)
    repeat_last_n: int = whole(64, -1)  # -1: the whole context
    presence_penalty: float = real(0.0, -2, 2)
    frequency_penalty: float = real(0.0, -2, 2)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    ignore_eos: bool = one_of(False, True)
    logprobs: int | None = whole(None, 0, MAX_LOGPROBS)  # how many alternatives to report
    cache_prompt: bool = one_of(True, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", _stops(self.stop))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))


def _stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) for each in stops):
        raise InputError("stop must be a string or a list of strings", "stop")
    if len(stops) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise InputError(f"stop takes {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", "stop")
    return tuple(each for each in stops if each)


def _biases(biases: Any) -> dict[int, float]:
    """Ids may come as text, since JSON keys do. False bans a token."""
    try:
        pairs = [(int(t) if isinstance(t, str) else t, bias) for t, bias in dict(biases).items()]
    except (TypeError, ValueError):
        raise InputError("logit_bias must map token ids to numbers", "logit_bias") from None
    return {
        int(check_number("logit_bias", token, Integral, 0, INT32_MAX)): -math.inf
        if bias is False or bias == -math.inf
        else check_number("logit_bias", bias, Real, -1e30, 1e30)
        for token, bias in pairs
    }
