"""Which cases of a long list run by default, and which only in a marked tier."""

import pytest

from stretto.base.tuning import Tuning
from stretto.jit.targets import TARGETS, choose_target, supported_targets


def slow_except(cases, *by_default):
    """Parameters of which only the named ones run by default."""
    assert set(by_default) <= set(cases)
    return [
        pytest.param(each, marks=() if each in by_default else pytest.mark.slow) for each in cases
    ]


def exhaustive_except(cases, *by_default):
    """Parameters of which only the named ones run by default, and in CI."""
    assert set(by_default) <= set(cases)
    marks = {each: () if each in by_default else pytest.mark.exhaustive for each in cases}
    return [pytest.param(each, marks=marks[each]) for each in cases]


# These differ from another target only in how they multiply bytes.
MATMUL_TARGETS = ("amx", "avx512bw", "i8mm")


def target_names(*, emulated):
    """The CPU targets as parameters. Only the one that this processor uses runs by default."""
    native = choose_target("native", Tuning()).name
    listed = [name for name in TARGETS if name == native or name not in MATMUL_TARGETS]
    supported = [each.name for each in supported_targets() if each.name in listed]
    others = [name for name in listed if emulated and name not in supported]
    emulations = [pytest.param(name, marks=pytest.mark.emulator) for name in others]
    return slow_except(supported, native) + emulations
