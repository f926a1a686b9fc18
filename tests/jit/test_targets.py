"""The choice of a target."""

import pytest

from stretto import StrettoError
from stretto.base import machine
from stretto.base.tuning import Tuning
from stretto.jit import targets


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "_host_features", lambda: frozenset(targets._AVX2))
    assert targets.choose_target("native").name == "avx2"
    with pytest.raises(StrettoError, match=r"'avx512' cannot run here.*native, avx2, generic"):
        targets.choose_target("avx512")


@pytest.mark.parametrize(("unit", "vectors"), [("amx", "avx512"), ("i8mm", "neon")])
def test_native_takes_a_matrix_unit_only_once_it_is_proven(unit, vectors, monkeypatch):
    features = frozenset(targets.TARGETS[unit].features)
    monkeypatch.setattr(targets, "_host_features", lambda: features)
    monkeypatch.setattr(machine, "request_amx", lambda: True)
    proven = Tuning(uses_matrix_unit=True)
    assert targets.choose_target("native", Tuning()).name == vectors
    assert targets.choose_target("native", proven).name == unit
    assert targets.choose_target(unit, Tuning()).name == unit
    assert targets.choose_target(vectors, proven).name == vectors


def test_amx_needs_the_permission_of_the_system(monkeypatch):
    features = frozenset(targets.TARGETS["amx"].features)
    monkeypatch.setattr(targets, "_host_features", lambda: features)
    monkeypatch.setattr(machine, "request_amx", lambda: False)
    assert targets.choose_target("native", Tuning(uses_matrix_unit=True)).name == "avx512"
    with pytest.raises(StrettoError, match=r"'amx' cannot run here.*native, avx512,"):
        targets.choose_target("amx")
