"""Which cases of a long list run by default, and which only in a marked tier."""

import pytest

from stretto.jit.targets import TARGETS, choose_target, supported_targets


def slow_except(cases, *by_default):
    """Parameters of which only the named ones run by default."""
    assert set(by_default) <= set(cases)
    return [
        pytest.param(each, marks=() if each in by_default else pytest.mark.slow) for each in cases
    ]


def target_names(*, emulated):
    """The CPU targets as parameters. Only the one that this processor uses runs by default."""
    supported = [each.name for each in supported_targets()]
    names = slow_except(supported, choose_target("native").name)
    others = [name for name in TARGETS if emulated and name not in supported]
    return names + [pytest.param(name, marks=pytest.mark.emulator) for name in others]
