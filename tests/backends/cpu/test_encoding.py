"""The kernels of encoders against their ops' definitions."""

import numpy as np
import pytest

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.reference import ReferenceProgram
from stretto.graph.encoding import ColumnLinear, MeanPool, SpanAttention
from stretto.graph.ops import Elementwise, Input
from stretto.graph.program import Graph
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Limits, Span
from stretto.jit.pool import ThreadPool
from stretto.jit.targets import choose_target
from tests.support import tiny

LENGTHS = (1, 131, 17, 32)
LIMITS = Limits(sum(LENGTHS), len(LENGTHS), max(LENGTHS), {})


@pytest.fixture
def pool():
    pool = ThreadPool(2)
    yield pool
    pool.close()


def test_attention_pooling_and_outlier_terms(target, pool, rng, tmp_path):
    inputs = {"q": Input(4 * 20), "k": Input(2 * 20), "v": Input(2 * 13), "x": Input(64)}
    q, k, v, x = inputs.values()
    weight = tiny.random_tensor(tmp_path, rng, "F16", 40, 64)[0]
    outputs = {
        "whole": SpanAttention(q, k, v, 2, 0.5),
        "window": SpanAttention(q, k, v, 2, 0.5, 9, 9),
        "causal": SpanAttention(q, k, v, 2, 0.5, 70, 0),
        "mean": MeanPool(q),
        "gelu": Elementwise("gelu_erf", x * 3.0),
        "columns": ColumnLinear(x, weight, (63, 2, 33)),
    }
    graph = Graph(outputs, inputs)
    step = [Span([0] * n, 0, {}, {n - 1: SamplingParams()}) for n in LENGTHS]
    rows = {name: rng.standard_normal((LIMITS.rows, op.width), "f4") for name, op in inputs.items()}
    program = CpuProgram(graph, LIMITS, target, pool)
    actual = program.run(step, rows)
    for name, wanted in ReferenceProgram(graph, LIMITS).run(step, rows).items():
        tolerance = 32 * 2.0**-23 * np.abs(wanted).max()
        np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance, err_msg=name)
    program.close()


def test_a_span_that_is_no_whole_input_never_reaches_a_kernel(pool):
    x = Input(32)
    program = CpuProgram(Graph({"y": MeanPool(x)}, {"x": x}), LIMITS, choose_target("native"), pool)
    with pytest.raises(ValueError, match="position 0"):
        program.run([Span([0], 100, {}, {0: SamplingParams()})], {"x": np.zeros((1, 32))})
    program.close()
