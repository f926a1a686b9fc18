"""Reading and writing the files that users name."""

import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stretto.base.errors import InputError
from stretto.base.files import atomic_path, decode_text


def test_only_a_dead_writers_file_is_removed_though_its_number_lives_on(tmp_path):
    live, dead = (tmp_path / f".profile.json.{os.getpid()}.0000000{n}.tmp" for n in (1, 2))
    foreign = tmp_path / f".notes.{2**22 + 1}.00000000.tmp"
    for path in (live, dead, foreign):
        path.touch()
    os.utime(dead, (1e9, 1e9))
    with atomic_path(profile := tmp_path / "profile.json") as temporary:
        temporary.write_text("{}")
    assert set(tmp_path.iterdir()) == {live, foreign, profile}


@given(st.text(max_size=30).filter(lambda text: "\r" not in text and text[:1] != "\ufeff"))
@example("£5")
@example("Ã©Ã©Ã©")
@example("+/v8-")
@example("# coding: cp1252\né")
def test_unicode_is_never_misread(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-32"):
        assert decode_text(text.encode(encoding), "a.txt") == text
    if text[:1] != "\0":  # With it, the mark of UTF-16 becomes that of UTF-32.
        assert decode_text(text.encode("utf-16"), "a.txt") == text


@pytest.mark.parametrize("text", ["é", "£5", "“Hi” – it’s 5 €\n", "El niño comió.\n" * 999])
def test_windows_1252_is_read_and_announced(text, caplog):
    assert decode_text(text.replace("\n", "\r\n").encode("cp1252"), "a.txt") == text
    assert "a.txt is not UTF-8" in caplog.text


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode_text(bytes(range(256)), "a.txt")
