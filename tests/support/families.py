"""The fixtures of the families, and the comparison with the logits that transformers gave."""

import numpy as np

from stretto.formats.model_file import open_model
from stretto.models import build_graph
from stretto.store.resolve import resolve
from tests.support.programs import limits_for, run, span
from tests.support.tiny import FIXTURES

OURS = [f"{path.parent.name}:BF16" for path in sorted(FIXTURES.glob("*/expected.npz"))]
PEERS = [f"{path.parent.name}/peer.gguf" for path in sorted(FIXTURES.glob("*/peer.gguf"))]


def check(name, logits_of):
    expected = np.load(FIXTURES / name.replace(":", "/").split("/")[0] / "expected.npz")
    actual = logits_of(expected["tokens"].tolist())[expected["positions"]]
    # The f16 cache rounds each key and value by up to 2**-11, and each layer passes that on.
    tolerance = 8 * 2.0**-11 * np.abs(expected["logits"]).max()
    np.testing.assert_allclose(actual, expected["logits"], rtol=0, atol=tolerance)


def on_back_end(name, make_program):
    graph = build_graph(open_model(resolve(FIXTURES / name)), 288)
    limits = limits_for(graph, 288)
    program = make_program(graph, limits)
    return lambda tokens: run(program, [([span(limits, tokens)],)])[0]["logits"]
