"""Perplexity, and the KL divergence of one model's predictions from another's.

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

_MIN_TOKENS = 4  # This many leave one prediction to score in a chunk's second half.


def measure_quality(model: Model, against: Model, text: str, chunks: int) -> dict[str, Any]:
    """Score `model` and the reference `against` on the first `chunks` chunks, or on all if < 1."""
    if against.tokenizer.vocabulary.tokens != model.tokenizer.vocabulary.tokens:
        raise InputError("--against needs a model with the same vocabulary", "against")
    losses = []
    reference_losses = []
    divergences = []
    agreements = []
    for chunk in _chunks(model, text, chunks):
        first = len(chunk) // 2
        logits = model.logits(chunk, first)
        reference_logits = logits if against is model else against.logits(chunk, first)
        for row, next_token in enumerate(chunk[first + 1 :]):
            log_q = _log_softmax(logits[row])
            log_p = log_q if against is model else _log_softmax(reference_logits[row])
            losses.append(-log_q[next_token])
            reference_losses.append(-log_p[next_token])
            divergence = float((np.exp(log_p) * (log_p - log_q)).sum())
            divergences.append(max(0.0, divergence))  # Rounding can take it below zero.
            agreements.append(log_p.argmax() == log_q.argmax())
    return {
        "report_version": REPORT_VERSION,
        "model": str(model.file.path),
        "against": str(against.file.path),
        "ctx_size": model.plan.limits.context,
        "tokens": len(losses),
        "perplexity": math.exp(np.mean(losses)),
        "against_perplexity": math.exp(np.mean(reference_losses)),
        "kl_mean": float(np.mean(divergences)),
        "kl_p99": float(np.percentile(divergences, 99)),
        "top1": float(np.mean(agreements)),
        "kv_bits_per_value": model.plan.cache_bits,
    }


def _chunks(model: Model, text: str, max_chunks: int) -> Iterator[list[int]]:
    """Yield whole contexts of the text, or all of a shorter text. Each starts with any BOS."""
    tokens = model.tokenizer.encode_prompt(text)
    context = model.plan.limits.context
    if min(len(tokens), context) < _MIN_TOKENS:
        raise InputError(
            f"the text has {len(tokens)} tokens and the context holds {context}; "
            f"both must be at least {_MIN_TOKENS}"
        )
    bos = model.tokenizer.encode_prompt("")
    starts = range(0, max(1, len(tokens) - context + 1), context)
    for start in starts[:max_chunks] if max_chunks > 0 else starts:
        yield bos + tokens[start + len(bos) : start + context]


def _log_softmax(logits: Rows) -> Rows:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
