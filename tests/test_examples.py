"""Each program in examples/ runs, on a tiny model."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.encoders import rag_models
from tests.support.serving import server

EXAMPLES = Path(__file__).parents[1] / "examples"

# What each program prints, whatever the model says.
OUTPUTS = {
    "async_chat": r"(?:(?:owl|fox|whale): .+?\n){3}",
    "batch": r"Japan: .+\nKenya: .+\nPeru: .+\nNorway: .+\n",
    "chat": r"> What .+\(0 prompt tokens.+> Which .+\([1-9]\d* prompt tokens.+",
    "structured": r"Person\(name=.+, age=\d+\)\n\d{4}\n",
    "tools": r"get_weather\(\{'city': '(Oslo|Cairo)'\}\) -> .+ C\n.*",
}


@pytest.fixture(scope="module")
def roomy_path(tmp_path_factory):
    """A tiny vocabulary needs many tokens to spell out a tool's definition."""
    return tiny.write_model(tmp_path_factory.mktemp("examples"), max_position_embeddings=2048)


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_run():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*OUTPUTS, "client", "rag"}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_example_of_the_python_api(name, run_example, roomy_path):
    assert re.fullmatch(OUTPUTS[name], run_example(name, roomy_path), re.DOTALL)


def test_retrieval_uses_three_models_of_one_server(run_example, model_path, tmp_path):
    with server(*rag_models(tmp_path, model_path), "-t", 1) as running:
        printed = run_example("rag", running.url, "embedder", "reranker", "chat")
    assert re.fullmatch(r"Source: .+\.\nAnswer: .*", printed, re.DOTALL)


def test_the_client_streams_from_a_server(run_example, model_path):
    with server(model_path, "--alias", "tiny", "-t", 1) as running:
        assert re.fullmatch(r"tiny: .+\n", run_example("client", running.url), re.DOTALL)
