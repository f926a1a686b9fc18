"""Perplexity, and how far one model's predictions lie from another's.

As in llama-perplexity, the text is cut into chunks of one context, and the second half of each is
scored, so that every scored token has at least half a context before it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stretto.base.errors import InputError
from stretto.graph.ops import Rows
from stretto.runtime.model import Model

REPORT_VERSION = 1


def _chunks(model: Model, text: str, most: int) -> Iterator[list[int]]:
    tokens, size = model.tokenizer.encode_prompt(text), model.plan.limits.context
    if len(tokens) < 4 or size < 4:
        raise InputError(f"the text has {len(tokens)} tokens and the context {size}; 4 are needed")
    bos = model.tokenizer.encode_prompt("")
    for start in range(0, max(1, len(tokens) - size + 1), size)[: most if most > 0 else None]:
        yield bos + tokens[start + len(bos) : start + size]


def _log_softmax(logits: Rows) -> Rows:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def measure_quality(model: Model, against: Model, text: str, chunks: int) -> dict[str, Any]:
    if against.tokenizer.vocabulary.tokens != model.tokenizer.vocabulary.tokens:
        raise InputError("--against needs a model with the same vocabulary", "against")
    losses, other_losses, divergences, agreements = [], [], [], []
    for chunk in _chunks(model, text, chunks):
        first = len(chunk) // 2
        ours = model.logits(chunk, first)
        theirs = ours if against is model else against.logits(chunk, first)
        for row, token in enumerate(chunk[first + 1 :]):
            q = _log_softmax(ours[row])
            p = q if against is model else _log_softmax(theirs[row])
            losses.append(-q[token])
            other_losses.append(-p[token])
            divergences.append(max(0.0, float((np.exp(p) * (p - q)).sum())))
            agreements.append(p.argmax() == q.argmax())
    return {
        "report_version": REPORT_VERSION,
        "model": str(model.file.path),
        "against": str(against.file.path),
        "ctx_size": model.plan.limits.context,
        "tokens": len(losses),
        "perplexity": math.exp(np.mean(losses)),
        "against_perplexity": math.exp(np.mean(other_losses)),
        "kl_mean": float(np.mean(divergences)),
        "kl_p99": float(np.percentile(divergences, 99)),
        "top1": float(np.mean(agreements)),
        "kv_bits_per_value": model.plan.cache_bits,
    }
