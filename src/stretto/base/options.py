"""The options of one request: its sampling parameters and stop conditions.

Names, defaults and the values that switch a sampler off are llama.cpp's.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from stretto.base.declarations import Group, Integer, Number, Parsed, Switch, setting, wrong_value
from stretto.base.errors import InputError
from stretto.base.limits import MAX_LOGPROBS
from stretto.base.logit_bias import LogitBias, parse_logit_bias
from stretto.base.sampler_order import DEFAULT_ORDER, parse_samplers

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_DRY_BREAKERS = 64  # as in llama.cpp
MAX_DRY_BREAKER_LENGTH = 256  # characters
_DRY_BASE = 1.75
# For samplers that a whole range of values switches off. Front ends pick any value in that range.
_WIDE = Number(-1e6, 1e6)
# For each sampler, options that switch it off.
_OFF: dict[str, dict[str, float]] = {
    "penalties": {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": -1},
    "top_k": {"top_k": 0},
    "typical_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}


def _strings(name: str, given: Any, max_count: int, max_length: int) -> tuple[str, ...]:
    """Check a string or a list of strings, and return those that are not empty."""
    strings = (given,) if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) for each in strings):
        raise InputError(f"{name} must be a string or a list of strings", name)
    if len(strings) > max_count or any(len(each) > max_length for each in strings):
        message = f"{name} takes at most {max_count} strings of at most {max_length} characters"
        raise InputError(message, name)
    return tuple(each for each in strings if each)


def _stops(name: str, given: Any) -> tuple[str, ...]:
    return _strings(name, given, MAX_STOPS, MAX_STOP_LENGTH)


def _breakers(name: str, given: Any) -> tuple[str, ...]:
    breakers = _strings(name, given, MAX_DRY_BREAKERS, MAX_DRY_BREAKER_LENGTH)
    if re.search("[\ud800-\udfff]", "".join(breakers)):
        raise wrong_value(name, "valid Unicode text", given)
    return breakers


def _breakers_of_flags(values: Sequence[str]) -> list[str]:
    return [value.replace("\\n", "\n") for value in values if value != "none"]


def _dry_base(name: str, given: Any) -> float:
    base = _WIDE.check(name, given)
    return base if base >= 1 else _DRY_BASE


def _biases_of_flags(values: Sequence[str]) -> dict[int, float]:
    biases = {}
    for value in values:
        match = re.fullmatch(r"(\d{1,10})([+-](?:inf|\d*\.?\d+))", value)
        if not match:
            expected = "a token id and its bias, as in 15043+1 or 15043-inf"
            raise wrong_value("logit_bias", expected, value)
        biases[int(match[1])] = float(match[2])
    return biases


@dataclass(frozen=True)
class Options(Group):
    """How one answer is generated."""

    max_tokens: int = setting(
        -1,
        Integer(-1),
        "-n --n-predict --predict --max-tokens",
        "Maximum tokens in an answer. -1 goes on until the model stops or the context is full.",
    )
    temperature: float = setting(
        0.8, Number(0, 100), "--temp --temperature", "Divides the logits. 0 is greedy decoding."
    )
    top_k: int = setting(40, Integer(-1), "--top-k", "Keep this many tokens. 0 keeps all.")
    top_p: float = setting(
        0.95, Number(0, 1), "--top-p", "Keep the best tokens up to this probability. 1 keeps all."
    )
    min_p: float = setting(
        0.05,
        Number(0, 1),
        "--min-p",
        "Keep tokens with at least this fraction of the best token's probability. 0 keeps all.",
    )
    seed: int = setting(
        -1,
        Integer(-(2**63), 2**64 - 1),
        "-s --seed",
        "The random seed. By default each answer gets a new one.",
    )
    repeat_penalty: float = setting(
        1.0, Number(0.01, 100), "--repeat-penalty", "Divides the logits of recent tokens. 1 is off."
    )
    repeat_last_n: int = setting(
        64,
        Integer(-1),
        "--repeat-last-n",
        "How many tokens --repeat-penalty looks back. -1 is the whole context.",
    )
    presence_penalty: float = setting(
        0.0,
        Number(-2, 2),
        "--presence-penalty",
        "Subtracted from the logit of each token that the answer already has.",
    )
    frequency_penalty: float = setting(
        0.0,
        Number(-2, 2),
        "--frequency-penalty",
        "Subtracted from a token's logit for each time that the answer already has it.",
    )
    logit_bias: Mapping[int, float] = setting(
        {},
        Parsed(parse_logit_bias, "ID+X", "Mapping[int, float]", from_flags=_biases_of_flags),
        "-l --logit-bias",
        "Add X to a token's logit. ID-inf bans the token. The flag may be repeated.",
    )
    stop: Sequence[str] = setting(
        (),
        Parsed(_stops, "TEXT", "str | Sequence[str]", from_flags=tuple),
        "--stop",
        "End the answer at this string. The flag may be repeated.",
    )
    ignore_eos: bool = setting(
        False, Switch(), "--ignore-eos", "Ban the tokens that end the model's turn."
    )
    logprobs: int | None = setting(
        None,
        Integer(0, MAX_LOGPROBS),
        "",
        "Report each token's log-probability, with this many of the best alternatives.",
    )
    cache_prompt: bool = setting(
        True,
        Switch(),
        "--cache-prompt/--no-cache-prompt",
        "Use the prefix cache. It is on by default.",
    )
    typical_p: float = setting(
        1.0,
        _WIDE,
        "--typical --typical-p",
        "Keep the most typical tokens up to this probability. 1 keeps all.",
    )
    top_n_sigma: float = setting(
        -1.0,
        _WIDE,
        "--top-nsigma --top-n-sigma",
        "Keep logits within this many standard deviations of the best. 0 or less keeps all.",
    )
    xtc_probability: float = setting(
        0.0,
        _WIDE,
        "--xtc-probability",
        "How often XTC excludes the top choices for a token. By default it never does.",
    )
    xtc_threshold: float = setting(
        0.1,
        _WIDE,
        "--xtc-threshold",
        "Of the tokens with at least this probability, XTC keeps only the least likely.",
    )
    min_keep: int = setting(
        0, Integer(0), "", "The fewest tokens that typical_p, top_p, min_p and XTC may leave."
    )
    dry_multiplier: float = setting(
        0.0,
        _WIDE,
        "--dry-multiplier",
        "DRY's penalty for a token that extends a repeated sequence. By default DRY is off.",
    )
    dry_base: float = setting(
        _DRY_BASE,
        Parsed(_dry_base, "X", "float", float),
        "--dry-base",
        "DRY's penalty grows by this factor with each repeated token. Below 1 means the default.",
    )
    dry_allowed_length: int = setting(
        2, Integer(0), "--dry-allowed-length", "The longest repetition that DRY does not penalise."
    )
    dry_penalty_last_n: int = setting(
        64,
        Integer(-1),
        "--dry-penalty-last-n",
        "How many tokens DRY looks back. -1 is the whole context, and 0 switches DRY off.",
    )
    dry_sequence_breakers: Sequence[str] = setting(
        ("\n", ":", '"', "*"),
        Parsed(_breakers, "TEXT", "str | Sequence[str]", from_flags=_breakers_of_flags),
        "--dry-sequence-breaker",
        'Text that ends a repetition for DRY, in place of \\n, :, " and *. '
        "The flag may be repeated, or be none.",
    )
    samplers: Sequence[str] = setting(
        DEFAULT_ORDER,
        Parsed(parse_samplers, "LIST", "str | Sequence[str]"),
        "--samplers --sampler-seq --sampling-seq",
        "The samplers to apply, in order, as names separated by semicolons or as llama.cpp's "
        f"letters. Those left out are off. The default is {'; '.join(DEFAULT_ORDER)}.",
    )

    @property
    def biases(self) -> LogitBias:
        """`logit_bias`, as the type that checking has given it."""
        return parse_logit_bias("logit_bias", self.logit_bias)

    @property
    def has_repeat_penalty(self) -> bool:
        return self.repeat_penalty != 1 and self.repeat_last_n != 0

    @property
    def has_count_penalties(self) -> bool:
        return self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def active_samplers(self) -> list[str]:
        """The entries of `samplers` that are switched on, in their order."""
        is_on = {
            "penalties": self.has_repeat_penalty or self.has_count_penalties,
            "dry": self.dry_multiplier != 0 and self.dry_penalty_last_n != 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typical_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": self.temperature != 1,
        }
        return [name for name in self.samplers if is_on[name]]

    def in_effect(self) -> "Options":
        """Return these options with each sampler that `samplers` leaves out switched off."""
        changes: dict[str, float] = {}
        for name in _OFF.keys() - self.samplers:
            changes |= _OFF[name]
        return self.changed(changes) if changes else self

    def check(self) -> None:
        """Filters can run in any order, but each only once, and only after the penalties."""
        active = self.active_samplers
        for name in active:
            if active.count(name) > 1:
                raise InputError(f"samplers lists {name} twice; list it only once", "samplers")
        # DRY commutes with the penalties that only subtract, but not with the one that divides.
        ranks = {"penalties": 0, "dry": 1 if self.has_repeat_penalty else 0}
        for earlier, later in pairwise(active):
            if ranks.get(earlier, math.inf) > ranks.get(later, math.inf):
                message = f"samplers has {earlier} before {later}, an order that is not supported"
                raise InputError(f"{message}; list penalties first, and then dry", "samplers")
