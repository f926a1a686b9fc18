"""CUDA's sampling kernel against the definition."""

import math
from dataclasses import replace

import numpy as np
import pytest

from stretto.backends.reference import ReferenceProgram
from stretto.graph.ops import Input, Sample
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams, Slot
from stretto.graph.step import Limits, Span
from tests.support.cuda.installing import installed
from tests.support.cuda.programs import program
from tests.support.programs import run
from tests.support.sampling import rows_with_every_filter


def compare(logits, params):
    rows, width = logits.shape
    x = Input(width, is_gathered=True)
    graph = Graph({"sample": Sample(x)}, {"x": x})
    steps = [([Span([0] * rows, 0, {}, dict(enumerate(params)))], {"x": logits})]
    with installed():
        actual, expected = (
            run(make(graph, Limits(rows, rows, rows, {})), steps)[0]["sample"]
            for make in (program, ReferenceProgram)
        )
    assert actual[:, Slot.TOKEN].tolist() == expected[:, Slot.TOKEN].tolist()
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    return actual[:, Slot.TOKEN]


@pytest.mark.parametrize(("rows", "width"), [(100, 5), (100, 1501), (12, 9001)])
def test_every_filter_in_any_order(rows, width, rng):
    logits, params = rows_with_every_filter(rng, rows, width)
    alternatives = (None, 0, 3, 20)
    compare(logits, [replace(p, alternatives=alternatives[n % 4]) for n, p in enumerate(params)])


@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams({9: (1, 1)}, temperature=1)])
def test_a_row_without_a_sound_choice_fails_alone(params, rng):
    logits = rng.standard_normal((5, 1501), np.float32)
    logits[:3, -1] = math.nan, math.inf, -math.inf
    tokens = compare(logits, [params] * 3 + [replace(params, allowed=bytes(8)), params])
    assert (tokens < 0).tolist() == [True] * 4 + [False]
