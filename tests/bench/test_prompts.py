"""The prompts file of `stretto bench --prompts`."""

import pytest

from stretto.base.errors import InputError
from stretto.bench.prompts import read_prompts


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_json_and_plain_lines(line_end, tmp_path, caplog):
    lines = ['{"prompt": "Café?", "kind": 3}', "", "[1] Hi"]
    (path := tmp_path / "p").write_bytes(line_end.join(lines).encode("utf-16"))
    prompts = [(each.kind, each.prompt) for each in read_prompts(path)]
    assert prompts == [("3", "Café?"), ("all", "[1] Hi")]
    assert "line 3 is not JSON" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"prompt": "Hi"}]', "line 1: the top level should be an object"),
        ('Hi\n{"text": "Hi"}', "line 2 lacks prompt"),
        ('{"prompt": 1}', "prompt should be a valid string"),
        ("\n", "has no prompts"),
    ],
)
def test_a_mistake_names_its_line(text, message, tmp_path):
    (path := tmp_path / "p").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(path)
