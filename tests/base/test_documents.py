"""The one loader of JSON and TOML files."""

import pytest

from stretto.base import documents
from stretto.base.errors import InputError


class Sample(documents.Document):
    name: str
    sizes: list[documents.Count]


def load(path):
    return documents.load(path, Sample, version=documents.Version("version", 1), max_bytes=999)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(encoding, tmp_path):
    text = '{"_comment": 0, "version": 1.0,\r\n"name": "café", "sizes": [1]}'
    (path := tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert load(path) == Sample(name="café", sizes=[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"name": "a", "sizes": [1, "2"]}', r'sizes\[1\] should be a valid integer, not "2"'),
        ('{"version": 2}', "upgrade Stretto"),
        ('{"version": NaN}', "version should be 1"),
        ('{"version": true}', "version should be 1"),
        ("[" * 99 + "]" * 99, "more than 64 levels"),
        (" " * 1000, "larger than the limit of 999 B"),
        (None, "cannot read"),
    ],
    ids=range(7),
)
def test_a_mistake_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.json")
