"""The cache of compiled objects."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from stretto.jit import compiler, targets
from stretto.jit.kernel import compile_kernel
from tests.support.kernels import AddSum

NATIVE = targets.choose_target("native")


def result_of_fresh_load(offset):
    cell = np.zeros(1, np.int64)
    compile_kernel.__wrapped__(AddSum(offset), NATIVE).bind(x=cell, out=cell, size=0)(0)
    return cell[0]


@pytest.mark.parametrize("damage", ["none", "empty", "cut", "flipped", "another"])
def test_a_cached_object_is_reused_unless_it_is_damaged(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    assert result_of_fresh_load(5) == 5
    (path,) = tmp_path.glob("kernels/*")
    assert result_of_fresh_load(6) == 6
    (other,) = set(tmp_path.glob("kernels/*")) - {path}
    whole = path.read_bytes()
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    forms = {"empty": b"", "cut": whole[:-9], "flipped": flipped, "another": other.read_bytes()}
    path.write_bytes(forms.get(damage, whole))
    compiled, original = [], compiler.compile_object
    monkeypatch.setattr(compiler, "compile_object", lambda *a: compiled.append(a) or original(*a))
    assert result_of_fresh_load(5) == 5
    assert len(compiled) == (damage != "none")
    assert path.read_bytes() == whole


def test_a_new_object_clears_only_the_old_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    for name, days in (("old.o", 91), ("recent.o", 89), ("other", 91)):
        (path := tmp_path / "kernels" / name).touch()
        os.utime(path, (time.time() - days * 86400,) * 2)
    assert result_of_fresh_load(8) == 8
    assert {"old.o", "recent.o", "other"} - {p.name for p in path.parent.iterdir()} == {"old.o"}


def test_kernels_run_without_a_usable_cache_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "file"))
    assert result_of_fresh_load(7) == 7
    assert "cannot cache kernels" in caplog.text


@pytest.mark.slow
def test_two_processes_share_a_cold_cache_and_a_third_compiles_nothing(model_path, tmp_path):
    command = [sys.executable, "-m", "stretto", "run", model_path, "Hi", "-n", "9", "--seed", "1"]
    options = {"env": os.environ | {"STRETTO_CACHE": str(tmp_path)}, "stdin": subprocess.DEVNULL}
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    first, second = (process.communicate()[0] for process in both)
    assert [process.returncode for process in both] == [0, 0]
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/*")}
    assert first == second == subprocess.check_output(command, **options)
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/*")}
