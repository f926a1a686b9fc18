"""How often each expert is chosen on some texts."""

from collections.abc import Mapping

import numpy as np

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.engine.request import Request
from stretto.runtime.model import Model


def measure_use(model: Model, texts: Mapping[str, str]) -> tuple[list[list[float]], int]:
    """For each layer, each expert's uses in a row; and the tokens that were read."""
    if not model.plan.graph.mixtures:
        raise InputError(f"{model.file.path.name} has no experts to calibrate", "model")
    size, counts, total = model.plan.limits.context, model.programs.on_cpu[0].uses, 0
    use = [np.zeros(len(layer)) for layer in counts]
    for name, text in texts.items():
        if not text.strip():
            raise InputError(f"{name} is empty", "text")
        tokens, before = model.tokenizer.encode_prompt(text), [layer.copy() for layer in counts]
        for start in range(0, len(tokens), size):
            # The last layer runs only for rows that are wanted.
            chunk = tokens[start : start + size]
            model.engine.complete(Request(chunk, Options(max_tokens=0), on_row=lambda *_: None))
        for mean, now, earlier in zip(use, counts, before, strict=True):
            mean += (now - earlier) / len(tokens) / len(texts)
        total += len(tokens)
    return [layer.round(6).tolist() for layer in use], total
