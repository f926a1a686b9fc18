"""How far a variant's predictions lie from those of the f16 cache, and how far they may."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stretto.api import load_tokenizer
from stretto.base.documents import check_names
from stretto.base.errors import InputError, StrettoError
from stretto.bench import children
from stretto.bench.gate.variants import VARIANTS, Variant

TOKENS = 1024  # The second half is scored.
CEILINGS = {"turbo4": 0.008, "turbo3": 0.02}  # of mean KL, by the format of the keys


def default_text() -> str:
    """Part of Python's language reference, which comes with the interpreter."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("this Python lacks pydoc_data; give --text or --no-kl", "text") from None
    return "\n".join(topics[name] for name in ("execmodel", "objects", "types"))


def ceilings(given: Sequence[str]) -> dict[str, float]:
    """For each variant that has one. An entry is NAME=X, or X to replace every default."""
    lossy = [variant for variant in VARIANTS.values() if variant.is_lossy]
    known = [*dict.fromkeys(v.keys for v in lossy), *(v.name for v in lossy)]
    named, usual = {}, CEILINGS
    for entry in given:
        name, _, number = (part.strip() for part in entry.rpartition("="))
        try:
            ceiling = float(number)
        except ValueError:
            ceiling = math.nan
        if not 0 <= ceiling < math.inf:
            raise InputError(f"--max-kl takes 0.01 or turbo4=0.01, not {entry!r:.60}", "max_kl")
        if name:
            check_names([name], known, "compressed format or variant", "--max-kl")
            named[name] = ceiling
        else:
            usual = dict.fromkeys(CEILINGS, ceiling)
    chosen = usual | named
    return {v.name: chosen[key] for v in lossy for key in (v.keys, v.name) if key in chosen}


class Scorer:
    """Runs `stretto quality` once for each pair of formats; speculation changes no prediction."""

    def __init__(self, flags: Mapping[str, Any], text: str, source: str, scratch: Path) -> None:
        tokens = load_tokenizer(flags["model"]).encode_prompt(text)
        if len(tokens) < TOKENS:  # The newest tokens are exact, so a short text flatters.
            message = f"{source} has {len(tokens)} tokens; give --text one of {TOKENS} or more"
            raise InputError(message, "text")
        digest = hashlib.sha256(json.dumps(list(tokens[:TOKENS])).encode()).hexdigest()[:16]
        self.description = {"text": source, "tokens": TOKENS, "digest": digest}
        (scratch / "text").write_bytes(text.encode())
        self._flags = {**flags, "text": scratch / "text", "ctx_size": TOKENS, "chunks": 1}
        self._scores: dict[tuple[str, str], dict[str, float]] = {}

    def score(self, variant: Variant) -> dict[str, float]:
        if not variant.is_lossy:
            return {"klMean": 0.0, "klP99": 0.0, "top1": 1.0, "kvBitsPerValue": 16.0}
        formats = variant.keys, variant.values
        if formats not in self._scores:
            flags = self._flags | {"cache_type_k": variant.keys, "cache_type_v": variant.values}
            done = children.run(["quality", *children.words(flags), "--json"])
            if done.returncode:
                raise StrettoError(f"KL was not measured: {children.last_line(done.stderr)}")
            result = json.loads(done.stdout)
            if not math.isfinite(result["perplexity"] + result["kl_mean"]):
                raise StrettoError("KL was not measured: the logits are not finite")
            self._scores[formats] = {
                "klMean": result["kl_mean"],
                "klP99": result["kl_p99"],
                "top1": result["top1"],
                "kvBitsPerValue": result["kv_bits_per_value"],
            }
        return self._scores[formats]
