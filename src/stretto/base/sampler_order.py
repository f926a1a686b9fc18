"""The `samplers` option: which samplers apply and in what order, in llama.cpp's spellings."""

import logging
import re
from functools import lru_cache
from typing import Any

from stretto.base.declarations import wrong_value

log = logging.getLogger(__name__)

_MAX_LISTED = 64

# For each sampler, in the default order: its letter, and its names without hyphens or underscores.
_SPELLINGS = {
    "penalties": ("e", "penalties"),
    "dry": ("d", "dry"),
    "top_n_sigma": ("s", "topnsigma"),
    "top_k": ("k", "topk"),
    "typical_p": ("y", "typp", "typ", "typicalp"),
    "top_p": ("p", "topp", "nucleus"),
    "min_p": ("m", "minp"),
    "xtc": ("x", "xtc"),
    "temperature": ("t", "temp", "temperature"),
}
DEFAULT_ORDER = tuple(_SPELLINGS)
_SAMPLERS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
# Front ends list these by default. They are always off, since a request that tunes one is refused.
_ALWAYS_OFF = {"a", "adaptivep", "f", "tfs", "tfsz"}


def parse_samplers(name: str, given: Any) -> tuple[str, ...]:
    """Return the canonical names in a list of samplers.

    It may also be a string, of names separated by semicolons or of one letter for each sampler.
    As in llama.cpp, a name that is not known is skipped with a warning.
    """
    words = given
    if isinstance(given, str):
        is_names = ";" in given or _simplified(given) in _SAMPLERS
        words = given.split(";") if is_names else list(given)
    is_list = isinstance(words, list | tuple) and len(words) <= _MAX_LISTED
    if not (is_list and all(isinstance(word, str) for word in words)):
        raise wrong_value(name, f"a list of at most {_MAX_LISTED} names of samplers", given)

    spellings = [_simplified(word) for word in words if word]
    if "typp" in spellings:  # Presets list its former name too, which llama.cpp skips.
        spellings = [each for each in spellings if each != "typicalp"]
    for spelling in set(spellings) - _SAMPLERS.keys() - _ALWAYS_OFF:
        _warn_of_unknown(spelling[:40])
    return tuple(_SAMPLERS[each] for each in spellings if each in _SAMPLERS)


def _simplified(word: str) -> str:
    return re.sub("[-_ ]", "", word.lower())


@lru_cache(maxsize=256)
def _warn_of_unknown(spelling: str) -> None:
    log.warning("samplers lists %a, which has no effect here", spelling)
