"""Rows of logits with every kind of sampling parameter, for the tests of each back end."""

import math

import numpy as np

from stretto.base.logit_bias import NO_BIAS, parse_logit_bias
from stretto.graph.sampling import Filter, SamplingParams, noise_key


def rows_with_every_filter(rng, rows, vocab_size):
    """Logits, and parameters that combine the filters in the default order and in others."""

    def shuffled(items):
        return sorted(items, key=lambda _: rng.random())

    logits = rng.standard_normal((rows, vocab_size)) * rng.choice([0.3, 3, 10], (rows, 1))
    logits[::5] = np.round(logits[::5] * 2) / 2  # ties
    biases = {token: rng.choice([-math.inf, -1e30, -2, 3]) for token in range(1, vocab_size, 3)}
    shared = parse_logit_bias("logit_bias", biases)
    params = [
        SamplingParams(
            {4: (1.5, -1.0)} if position % 4 == 0 else {},  # overrides one of the shared biases
            logit_bias=shared if position % 2 == 0 else NO_BIAS,
            allowed=b"\1" + rng.bytes(vocab_size // 9) if position % 7 == 0 else None,
            top_n_sigma=rng.choice([0, 0, 0.7, 3]),
            top_k=int(rng.choice([0, 0, 1, 4, 40, 700])),
            typical_p=rng.choice([1, 1, 0.93, 0.37, 0]),
            top_p=rng.choice([1, 0.91, 0.31]),
            min_p=rng.choice([0, 0.02]),
            xtc_probability=rng.choice([0, 0.5, 1]),
            xtc_threshold=rng.choice([0, 0.013, 0.11, 0.6]),
            min_keep=int(rng.choice([0, 0, 3, 10**6])),
            temperature=rng.choice([0, 0.7, 2, 2]),
            order=tuple(shuffled(Filter) if position % 3 == 0 else Filter),
            key=noise_key(1, position),
        )
        for position in range(rows)
    ]
    return logits.astype(np.float32), params
