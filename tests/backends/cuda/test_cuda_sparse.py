"""CUDA's kernels of sparse attention against the definitions."""

import numpy as np
import pytest

from stretto.backends.reference import ReferenceProgram
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from tests.support.cuda.installing import installed
from tests.support.cuda.programs import program
from tests.support.programs import limits_for, run, span
from tests.support.sparse_attention import attentions, check_against_the_definition, choices


@pytest.fixture(autouse=True)
def fake():
    with installed():
        yield


def test_the_indexer(rng):
    for op in choices():
        check_against_the_definition(op, program, rng)


def test_attention(rng):
    for op in attentions(rng):
        check_against_the_definition(op, program, rng)


def test_more_entries_and_channels_than_threads_keep_their_bits_in_any_step(rng):
    inputs = {"q": Input(3 * 264), "kv": Input(264), "index_q": Input(8), "index_k": Input(8)}
    indexer = TopKIndexer(inputs["index_q"], Entries(inputs["index_k"]), 270)
    y = SparseAttention(inputs["q"], Entries(inputs["kv"]), 1, 264, 0.1, indexer)
    graph = Graph({"y": y}, inputs)
    limits = limits_for(graph, 20, context=320)
    rows = {name: rng.standard_normal((20, op.width), np.float32) for name, op in inputs.items()}

    def results(make, chunk):
        """The positions before these hold zeros, so most of the indexer's scores tie."""
        steps = [
            (
                [span(limits, [0] * chunk, 300 + at)],
                {n: x[at : at + chunk] for n, x in rows.items()},
            )
            for at in range(0, 20, chunk)
        ]
        return np.vstack([each["y"] for each in run(make(graph, limits), steps)])

    whole = results(program, 20)
    np.testing.assert_allclose(whole, results(ReferenceProgram, 20), atol=1e-5)
    assert whole.tobytes() == results(program, 5).tobytes()
