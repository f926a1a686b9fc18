"""RoPE's frequencies, with the scalings that stretch a context. They are fixed at load."""

import math

import numpy as np
from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.graph.attention import Rotations
from stretto.models.module import Model

DEFAULT_BASE = 10_000.0
_SMALLEST_DIVISOR = 1e-3  # A smaller factor of a frequency is taken for a damaged file.


def plain_frequencies(base: float, dimensions: int) -> NDArray[np.float64]:
    """The angle by which each pair of values is rotated for each position."""
    # NumPy's own power function gives other last bits on processors with AVX-512.
    return np.array([math.pow(base, -pair / dimensions) for pair in range(0, dimensions, 2)])


def unscaled_window_rotations(
    model: Model, dimensions: int, default_base: float = DEFAULT_BASE
) -> Rotations:
    """The RoPE of layers with a sliding window, which never see far enough to need scaling."""
    base = model.metadata.number("rope.freq_base_swa", default_base, least=1)
    return Rotations(plain_frequencies(base, dimensions))


def window_rotary_size(model: Model, head_size: int) -> int:
    """How many of a head's values are rotated in layers with a sliding window."""
    size = model.metadata.integer("rope.dimension_count_swa", head_size, least=2, most=head_size)
    return size - size % 2


def scaled_rotations(model: Model) -> Rotations:
    """The model's RoPE, scaled linearly, by YaRN, by Llama 3's rule or by LongRoPE."""
    metadata = model.metadata
    dimensions = model.config.rotary_size
    if dimensions % 2 or dimensions > model.config.key_size:
        problem = f"is {dimensions}, which does not suit heads of {model.config.key_size} values"
        raise metadata.error("rope.dimension_count", problem)
    base = metadata.number("rope.freq_base", DEFAULT_BASE, least=1.001)
    scaling = metadata.under("rope.scaling")
    original = scaling.integer("original_context_length", metadata.integer("context_length"))
    frequencies = _divided(model, plain_frequencies(base, dimensions), original)
    magnitude = scaling.number("attn_factor", 1.0)
    older_factor = metadata.number("rope.scale_linear", 0, least=0)
    factor = scaling.number("factor", older_factor, least=0) or 1
    match scaling.text("type", "linear"):
        case "linear":
            frequencies = frequencies / factor
        case "yarn":
            interpolated = _yarn_ramp(scaling, base, dimensions, original)
            frequencies = frequencies * (1 - interpolated + interpolated / factor)
            magnitude *= _yarn_magnitude(scaling, factor)
        case "none" | "longrope":
            pass
        case other:
            raise scaling.error("type", f"is {other[:40]!r}, which Stretto does not know")
    return Rotations(frequencies, magnitude)


def _divided(
    model: Model, frequencies: NDArray[np.float64], original_context: int
) -> NDArray[np.float64]:
    """Llama 3 and LongRoPE store a divisor for each frequency, as a tensor."""
    is_long = model.config.context > original_context
    applies = {
        "rope_freqs.weight": True,
        "rope_factors_short.weight": not is_long,
        "rope_factors_long.weight": is_long,
    }
    for name in applies:
        divisors = model.weights.vector(name, len(frequencies), otherwise=1.0)
        if not (divisors > _SMALLEST_DIVISOR).all():
            raise model.metadata.error("rope", f"has impossible factors in {name}")
        if applies[name]:
            frequencies = frequencies / divisors
    return frequencies


def _yarn_ramp(
    scaling: Metadata, base: float, dimensions: int, original_context: int
) -> NDArray[np.float64]:
    """How far each pair is interpolated: 0 if it revolves often within the original context."""
    # llama.cpp takes a negative factor to mean the usual one.
    extrapolation = scaling.number("yarn_ext_factor", 1.0, least=-1e30)
    if extrapolation >= 0 and extrapolation != 1:
        raise scaling.error("yarn_ext_factor", f"is {extrapolation}; Stretto runs YaRN only with 1")

    def pair_with(revolutions: float) -> float:
        wavelengths = original_context / (revolutions * math.tau)
        return dimensions * math.log(wavelengths) / (2 * math.log(base))

    low = pair_with(scaling.number("yarn_beta_fast", 32.0))
    high = pair_with(scaling.number("yarn_beta_slow", 1.0))
    if scaling.flag("yarn_truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dimensions - 1)
    return np.clip((np.arange(dimensions // 2) - low) / max(high - low, 1e-3), 0.0, 1.0)


def yarn_growth(factor: float) -> float:
    """What YaRN adds to the magnitude of queries and keys for a context `factor` times as long."""
    return 0.1 * math.log(max(factor, 1))


def _yarn_magnitude(scaling: Metadata, factor: float) -> float:
    growth = yarn_growth(factor)
    usual = (1 + growth) / (1 + growth * scaling.number("yarn_log_multiplier", 0, least=0))
    stated = scaling.number("yarn_attn_factor", usual)
    # Some files hold the inverse there, which neither llama.cpp nor transformers reads.
    is_inverse = math.isclose(stated * usual, 1, rel_tol=1e-3)
    return usual if is_inverse else stated
