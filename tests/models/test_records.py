"""What follows from the families' records: the manual's table, the marks and the fixtures."""

import json
import re
from pathlib import Path

import pytest

from stretto.formats.model_file import open_model
from stretto.graph.split import layer_inputs
from stretto.models import build_graph, read_config
from stretto.models.family import families
from tests.support.tiny import FIXTURES


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    rows = page.partition("| **Families**")[2].partition("| **")[0].splitlines()[1:]
    listed = [name for row in rows for name in re.findall(r"`(.+?)`", row.split("|")[1])]
    assert set(listed) == set(families())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/peer.gguf")), ids=lambda p: p.parent.name)
def test_forward_marks_each_layer_and_the_final_state(path):
    file = open_model(path)
    marks = [op.enters_layer for op in layer_inputs(build_graph(file, 8))]
    assert marks == list(range(read_config(file, 8).layers + 1))


def test_every_fixture_names_its_oracles():
    for expected in FIXTURES.glob("*/expected.npz"):
        assert "transformers" in json.loads(expected.with_name("oracles.json").read_text())
