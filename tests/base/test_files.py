"""Reading and writing the files that users name."""

import os

from stretto.base.files import atomic_path


def test_only_a_dead_writers_file_is_removed_though_its_number_lives_on(tmp_path):
    live, dead = (tmp_path / f".profile.json.{os.getpid()}.0000000{n}.tmp" for n in (1, 2))
    foreign = tmp_path / f".notes.{2**22 + 1}.00000000.tmp"
    for path in (live, dead, foreign):
        path.touch()
    os.utime(dead, (1e9, 1e9))
    with atomic_path(profile := tmp_path / "profile.json") as temporary:
        temporary.write_text("{}")
    assert set(tmp_path.iterdir()) == {live, foreign, profile}
