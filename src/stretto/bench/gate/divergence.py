"""A variant's KL divergence from the f16 KV cache, and the ceiling that it must stay under."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stretto.base.documents import check_names
from stretto.base.errors import InputError, StrettoError
from stretto.bench import children
from stretto.bench.gate.variants import VARIANTS, Variant
from stretto.store.resolve import tokenizer_keys
from stretto.text.tokenizer import Tokenizer

# The second half of these is scored. The newest tokens of a KV cache are not quantised, so a
# shorter text would flatter every format.
TOKENS = 1024
DEFAULT_CEILINGS = {"turbo4": 0.008, "turbo3": 0.02}  # mean KL, by the type of the K cache

_EXACT = {"klMean": 0.0, "klP99": 0.0, "top1": 1.0, "kvBitsPerValue": 16.0}


def default_text() -> str:
    """Return part of Python's language reference, which comes with the interpreter."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("this Python lacks pydoc_data; give --text or --no-kl", "text") from None
    return "\n".join(topics[name] for name in ("execmodel", "objects", "types"))


def ceilings(entries: Sequence[str]) -> dict[str, float]:
    """Map each variant that has a KL ceiling to it, given the entries of `--max-kl`.

    An entry is FORMAT=X, VARIANT=X, or a bare X for every default. The most specific wins.
    """
    lossy = [variant for variant in VARIANTS.values() if variant.is_lossy]
    formats = dict.fromkeys(variant.type_k for variant in lossy)
    known = [*formats, *(variant.name for variant in lossy)]
    defaults = DEFAULT_CEILINGS
    named = {}
    for entry in entries:
        name, ceiling = _parse_ceiling(entry)
        if name:
            check_names([name], known, "quantised format or variant", "--max-kl")
            named[name] = ceiling
        else:
            defaults = dict.fromkeys(DEFAULT_CEILINGS, ceiling)
    chosen = defaults | named
    by_variant = {}
    for variant in lossy:
        key = variant.name if variant.name in chosen else variant.type_k
        if key in chosen:
            by_variant[variant.name] = chosen[key]
    return by_variant


def _parse_ceiling(entry: str) -> tuple[str, float]:
    name, _, number = entry.rpartition("=")
    try:
        ceiling = float(number)
    except ValueError:
        ceiling = math.nan
    if not 0 <= ceiling < math.inf:
        raise InputError(f"--max-kl takes 0.01 or turbo4=0.01, not {entry!r:.60}", "max_kl")
    return name.strip(), ceiling


class Scorer:
    """Runs `stretto quality` once for each pair of cache types. Speculation changes no logit."""

    def __init__(self, flags: Mapping[str, Any], text: str, source: str, scratch: Path) -> None:
        tokens = Tokenizer(tokenizer_keys(flags["model"])).encode_prompt(text)
        if len(tokens) < TOKENS:
            message = f"{source} has {len(tokens)} tokens; give --text a text of {TOKENS} or more"
            raise InputError(message, "text")
        digest = hashlib.sha256(json.dumps(list(tokens[:TOKENS])).encode()).hexdigest()[:16]
        self.description = {"text": source, "tokens": TOKENS, "digest": digest}
        text_path = scratch / "text"
        text_path.write_bytes(text.encode())
        self._flags = {**flags, "text": text_path, "ctx_size": TOKENS, "chunks": 1, "json": True}
        self._scores: dict[tuple[str, str], dict[str, float]] = {}

    def score(self, variant: Variant) -> dict[str, float]:
        """Return the variant's figures of quality, under the report's keys."""
        if not variant.is_lossy:
            return dict(_EXACT)
        types = (variant.type_k, variant.type_v)
        if types not in self._scores:
            self._scores[types] = self._measure(variant)
        return self._scores[types]

    def _measure(self, variant: Variant) -> dict[str, float]:
        flags = self._flags | {"cache_type_k": variant.type_k, "cache_type_v": variant.type_v}
        done = children.run(["quality", *children.as_arguments(flags)])
        if done.returncode:
            raise StrettoError(f"KL was not measured: {children.last_line(done.stderr)}")
        result = json.loads(done.stdout)
        if not (math.isfinite(result["perplexity"]) and math.isfinite(result["kl_mean"])):
            raise StrettoError("KL was not measured: the logits are not finite")
        return {
            "klMean": result["kl_mean"],
            "klP99": result["kl_p99"],
            "top1": result["top1"],
            "kvBitsPerValue": result["kv_bits_per_value"],
        }
