"""The candidates that the search tries for each format.

They were chosen by the error on real weights, within a budget of a few nanoseconds for a value.
"""

from itertools import product

import numpy as np

from stretto.quantisers.kernel import Search


def _peaks(*ranges: tuple[float, float, int]) -> tuple[tuple[float, float], ...]:
    """Evenly spaced levels for a group's peak. Each range is a first, a last and a count."""
    return tuple((0.0, float(level)) for each in ranges for level in np.linspace(*each))


def _ends(top: int, inside: float, outside: float, count: int) -> tuple[tuple[float, float], ...]:
    """A grid of levels for both ends of a group, from `inside` the range to `outside` it."""
    margins = np.linspace(-inside, outside, count).tolist()
    return tuple((-low, top + high) for low, high in product(margins, margins))


def _nudges(steps: range, minima: range = range(1)) -> tuple[tuple[int, int], ...]:
    return tuple(product(steps, minima))


_ONE = range(-1, 2)
_TABLE_PEAKS = _peaks((-105, -145, 7), (97, 127, 5))

SEARCHES = {
    "Q2_K": Search(_ends(3, 0.2, 0.7, 4), _nudges(_ONE, _ONE), (0, 15)),
    "Q3_K": Search(_peaks((-3.2, -4.8, 7), (2.8, 3.6, 3)), _nudges(_ONE), (-32, 31)),
    "Q4_K": Search(_ends(15, 0.5, 0.6, 5), _nudges(_ONE, _ONE), (0, 63)),
    "Q5_K": Search(_ends(31, 0.7, 0.5, 5), _nudges(_ONE, _ONE), (0, 63)),
    "Q6_K": Search(_peaks((-28, -32.4, 16)), _nudges(range(-2, 3)), (-128, 127)),
    "IQ4_XS": Search(_TABLE_PEAKS, _nudges(_ONE), (-32, 31)),
    "IQ4_NL": Search(_TABLE_PEAKS, _nudges(range(1))),
    "Q4_0": Search(_peaks((-6.8, -9, 9), (6.6, 7.6, 3)), _nudges(range(1))),
    "Q5_0": Search(_peaks((-14, -16.8, 12)), _nudges(range(1))),
    "Q5_1": Search(_ends(31, 0.7, 0.5, 4), _nudges(range(1))),
    "Q8_0": Search(_peaks((124, 127, 4)), _nudges(range(1))),
}
