"""Each family against transformers, through our converter and through llama.cpp's."""

from pathlib import Path

import numpy as np
import pytest
from programs import limits_for, run, span

from stretto import LLM
from stretto.backends.cpu.program import CpuProgram
from stretto.backends.reference import ReferenceProgram
from stretto.formats.model_file import open_model
from stretto.models import FAMILIES, architecture, build_graph
from stretto.store.resolve import resolve

FIXTURES = Path(__file__).parent / "fixtures"
OURS = [f"{path.parent.name}:BF16" for path in sorted(FIXTURES.glob("*/expected.npz"))]
PEERS = [f"{path.parent.name}/peer.gguf" for path in sorted(FIXTURES.glob("*/peer.gguf"))]


def check(name, logits_of):
    expected = np.load(FIXTURES / name.replace(":", "/").split("/")[0] / "expected.npz")
    actual = logits_of(expected["tokens"].tolist())[expected["positions"]]
    # The f16 cache rounds each key and value by up to 2**-11, and each layer passes that on.
    tolerance = 8 * 2.0**-11 * np.abs(expected["logits"]).max()
    np.testing.assert_allclose(actual, expected["logits"], rtol=0, atol=tolerance)


def on_back_end(name, make_program):
    graph = build_graph(open_model(resolve(FIXTURES / name)), 128)
    limits = limits_for(graph, 128)
    program = make_program(graph, limits)
    return lambda tokens: run(program, [([span(limits, tokens)],)])[0]["logits"]


@pytest.mark.parametrize("name", OURS + PEERS)
def test_the_engine(name):
    with LLM(FIXTURES / name, threads=2, ubatch_size=19, ctx_size=128) as llm:
        check(name, llm.logits)


@pytest.mark.parametrize("name", OURS)
def test_the_reference(name):
    check(name, on_back_end(name, ReferenceProgram))


def test_every_target(target):
    check("gemma3:BF16", on_back_end("gemma3:BF16", lambda *a: CpuProgram(*a, target, 2)))


def test_every_family_has_a_fixture():
    assert {architecture(open_model(FIXTURES / name)) for name in PEERS} == set(FAMILIES)
