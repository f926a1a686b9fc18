"""The choice of a target."""

import pytest

from stretto import StrettoError
from stretto.jit import targets


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "_host_features", lambda: frozenset(targets._AVX2))
    assert targets.choose_target("native").name == "avx2"
    with pytest.raises(StrettoError, match=r"'avx512' cannot run here.*native, avx2, generic"):
        targets.choose_target("avx512")
