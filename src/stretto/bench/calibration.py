"""Counting how often a mixture of experts routes tokens to each expert."""

from collections.abc import Mapping

import numpy as np

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.engine.request import Request
from stretto.runtime.model import Model


def measure_use(model: Model, texts: Mapping[str, str]) -> tuple[list[list[float]], int]:
    """Prefill the named texts, and return each expert's uses per token and the number of tokens.

    The uses are indexed [layer][expert]. Each text has the same weight, whatever its length.
    """
    if not model.plan.graph.mixtures:
        raise InputError(f"{model.file.path.name} has no experts to calibrate", "model")
    counters = model.programs.on_cpu[0].uses
    means = [np.zeros(len(layer)) for layer in counters]
    total_tokens = 0
    for name, text in texts.items():
        if not text.strip():
            raise InputError(f"{name} is empty", "text")
        tokens = model.tokenizer.encode_prompt(text)
        counts_before = [layer.copy() for layer in counters]
        _prefill(model, tokens)
        for mean, after, before in zip(means, counters, counts_before, strict=True):
            mean += (after - before) / len(tokens) / len(texts)
        total_tokens += len(tokens)
    return [layer.round(6).tolist() for layer in means], total_tokens


def _prefill(model: Model, tokens: list[int]) -> None:
    """Run every layer on every token, one context at a time."""
    context = model.plan.limits.context
    for start in range(0, len(tokens), context):
        chunk = tokens[start : start + context]
        # The last layer runs only for rows whose logits are asked for, and `on_row` asks for all.
        model.engine.complete(Request(chunk, Options(max_tokens=0), on_row=lambda *_: None))
