"""Rotary position frequencies, with the scalings that stretch a context. Fixed at load."""

import math

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Rotations
from stretto.models.weights import Weights


def plain_frequencies(base: float, dimensions: int) -> NDArray[np.float64]:
    return np.asarray(base ** (-np.arange(0, dimensions, 2) / dimensions))


def scaled_rotations(meta: Metadata, w: Weights, dimensions: int, context: int) -> Rotations:
    base, scaling = meta.number("rope.freq_base", 10_000.0, least=1.001), meta.under("rope.scaling")
    original = scaling.integer("original_context_length", meta.integer("context_length"))
    frequencies, magnitude = plain_frequencies(base, dimensions), scaling.number("attn_factor", 1.0)

    # Llama 3 and LongRoPE store a divisor for each frequency.
    for name, applies in (
        ("rope_freqs.weight", True),
        ("rope_factors_short.weight", context <= original),
        ("rope_factors_long.weight", context > original),
    ):
        divisors = w.vector(name, dimensions // 2) if name in w else np.ones(1)
        if not (divisors > 1e-3).all():
            raise meta.error("rope", f"has impossible factors in {name}")
        frequencies = frequencies / divisors if applies else frequencies

    factor = scaling.number("factor", meta.number("rope.scale_linear", 0, least=0), least=0) or 1
    match scaling.text("type", "linear"):
        case "linear":
            frequencies = frequencies / factor
        case "yarn":
            stretched = _yarn_ramp(scaling, base, dimensions, original)
            frequencies = frequencies * (1 - stretched + stretched / factor)
            usual = _yarn_magnitude(scaling, factor)
            stated = scaling.number("yarn_attn_factor", usual)
            # Some files put the inverse there, as a factor that neither of their own engines reads.
            magnitude *= usual if math.isclose(stated * usual, 1, rel_tol=1e-3) else stated
        case "none" | "longrope":
            pass
        case other:
            raise scaling.error("type", f"is {other[:40]!r}, which Stretto does not know")
    return Rotations(frequencies, magnitude)


def _yarn_ramp(
    scaling: Metadata, base: float, dimensions: int, original: int
) -> NDArray[np.float64]:
    """From 0 for pairs that turn often within the original context, to 1 for those that do not."""

    def pair_that_turns(times: float) -> float:
        return dimensions * math.log(original / (times * math.tau)) / (2 * math.log(base))

    low = pair_that_turns(scaling.number("yarn_beta_fast", 32.0))
    high = pair_that_turns(scaling.number("yarn_beta_slow", 1.0))
    if scaling.flag("yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dimensions - 1)
    return np.clip((np.arange(dimensions // 2) - low) / max(high - low, 1e-3), 0.0, 1.0)


def _yarn_magnitude(scaling: Metadata, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + growth) / (1 + growth * scaling.number("yarn_log_multiplier", 0, least=0))
