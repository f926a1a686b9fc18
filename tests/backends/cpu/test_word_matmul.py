"""The kernels that vision towers add, against their ops' definitions."""

import numpy as np

from stretto.graph.encoding import MergeRows
from stretto.graph.ops import Input, Linear
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Limits, Span
from tests.support import tiny
from tests.support.programs import run_both

ROWS = 271  # more than a tile, and no multiple of a pass


def test_word_matmuls_and_merged_rows(target, guard_pages, rng, tmp_path):
    inputs = {"odd": Input(256 + 37), "even": Input(512)}
    weights = {
        "odd": tiny.random_tensor(tmp_path, rng, "F16", 40, 256 + 37),
        "even": tiny.random_tensor(tmp_path, rng, "BF16", 32, 512),
    }
    outputs = {
        name: Linear(x, weights[name][0], allows_integers=True) for name, x in inputs.items()
    }
    outputs["side by side"] = MergeRows(inputs["odd"], 4)
    outputs["mean"] = MergeRows(inputs["odd"], 9, averages=True)
    rows = {name: rng.standard_normal((ROWS, op.width), "f4") for name, op in inputs.items()}
    for name, x in rows.items():
        x[1] = 0
        x[2] = 1e4 * weights[name][1][3]  # parallel to a row of weights: the greatest sum
        x[3] *= 1e-12
    step = [Span([0] * ROWS, 0, {}, dict.fromkeys((2, 8, ROWS - 1), SamplingParams()))]
    limits = Limits(ROWS, 3, ROWS, {})
    ((actual, wanted),) = run_both(Graph(outputs, inputs), limits, target, [(step, rows)])

    for name in ("side by side", "mean"):
        np.testing.assert_allclose(actual[name], wanted[name], rtol=1e-5, atol=1e-6)
    for name, x in rows.items():
        # Each operand's codes are off by a uniform half step, and a step is a length / 32,700.
        lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights[name][1], axis=1))
        deviation = lengths / 32_700 * (2 / 12) ** 0.5
        assert (np.abs(actual[name] - wanted[name]) <= 6 * deviation).all()
