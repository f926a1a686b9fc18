"""Units of rounding, the native target and random inputs, for tests of kernels."""

import numpy as np

from stretto.jit.targets import choose_target

ULP, HALF_ULP = 2.0**-23, 2.0**-10


NATIVE = choose_target("native")


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)
