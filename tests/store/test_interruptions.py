"""Killed processes, and cache folders that are full or read-only."""

import errno
import os
import signal
import subprocess
from pathlib import Path

import pytest

from stretto import LLM, StrettoError
from stretto.store import library
from stretto.store.resolve import resolve
from tests.support.commands import command, stretto
from tests.support.faults import FULL, KILLED, after, kill_while_writing, leftovers, posix
from tests.support.hub import pull


def restarted(model, kv_cache_dir):
    """Load a model anew, and return the tokens that it found cached and its answer."""
    with LLM(model, kv_cache_dir=kv_cache_dir) as llm:
        answer = llm.generate(list(range(10, 210)), max_tokens=4, seed=1, logprobs=1)
    return answer.timings.cache_n, answer.logprobs


@pytest.fixture
def cache(tmp_path, monkeypatch, model_path):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@posix
def test_a_killed_download_resumes(hub, cache, model_path):
    def kill_at_second_try(data):
        if len(hub.transfers) == 2:
            process.kill()
        return data

    hub.cut_at, hub.corrupt = 50_000, kill_at_second_try
    process = subprocess.Popen(command("pull", "some/Model-GGUF"), stderr=subprocess.DEVNULL)
    assert process.wait() == -signal.SIGKILL
    (older := leftovers(cache)[0].parent.with_name("older")).mkdir()
    (older / "0123.part").touch()
    hub.cut_at, hub.corrupt, hub.transfers[:] = 10**9, bytes, []
    assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert (hub.transfers, leftovers(cache)) == ([("Tiny-Q4_K_M.gguf", 50_000)], [])


@posix
def test_a_killed_conversion_keeps_its_download_and_is_cleared_away(hub, cache):
    kill_while_writing("model.gguf", "pull", "some/Model:F16")
    assert not library.entries()
    assert {path.suffix for path in leftovers(cache)} == {".tmp", ".safetensors"}
    (other := next(cache.rglob("model.safetensors")).with_name("0123.part")).touch()
    hub.transfers.clear()
    assert pull("some/Model").exists()
    assert (hub.transfers, leftovers(cache)) == ([], [other])


@posix
@pytest.mark.slow
def test_a_killed_write_of_a_kernel_or_a_page_costs_only_time(cache, model_path, tmp_path):
    run = ("run", model_path, "Hi " * 40, "-n", 4, "--temp", 0, "-t", 1)
    kill_while_writing(".o", *run)
    (orphan,) = leftovers(cache)
    orphan.rename(orphan.with_name(f".other{orphan.name}"))  # of a kernel that never comes again
    assert stretto(*run).stdout
    assert not leftovers(cache)
    expected = restarted(model_path, folder := tmp_path / "kv")[1]
    other = f"import stretto; stretto.LLM({str(model_path)!r}, kv_cache_dir={str(folder)!r})"
    assert after(f"{KILLED.format(ending='.kv')}\n{other}.generate([7] * 99)").returncode < 0
    assert len(leftovers(folder)) == 1
    assert (restarted(model_path, folder), leftovers(folder)) == ((192, expected), [])


@posix
def test_a_full_disk_is_named_and_loses_nothing(hub, cache, model_path, tmp_path):
    said = after(FULL, "pull", "some/Model-GGUF").stderr
    assert f"cache folder {cache}: File too large; make room" in said
    assert pull("some/Model-GGUF").read_bytes() == model_path.read_bytes()
    assert hub.transfers[-1] == ("Tiny-Q4_K_M.gguf", 20_000)
    (output := tmp_path / "out.gguf").write_text("GGUF, older")
    said = after(FULL, "convert", model_path.parent / "source", "-o", output).stderr
    assert f"File too large: '{output}'" in said
    assert (output.read_text(), leftovers(tmp_path)) == ("GGUF, older", [])


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_stored_model_runs_when_nothing_can_be_written(
    number, cache, model_path, tmp_path, monkeypatch, caplog
):
    def refuse(path, mode="r", *arguments, **keywords):
        if mode not in ("r", "rb"):
            raise OSError(number, os.strerror(number), str(path))
        return original(path, mode, *arguments, **keywords)

    source, original = model_path.parent / "source", Path.open
    expected = restarted(resolve(source), None)
    monkeypatch.setattr(Path, "open", refuse)
    assert restarted(source, tmp_path / "kv") == expected
    assert caplog.text.count("cannot save prefixes") == 1
    monkeypatch.setattr(
        "builtins.open", lambda path, *rest, **more: refuse(Path(path), *rest, **more)
    )
    with pytest.raises(StrettoError, match=f"cache folder .*: {os.strerror(number)}"):
        resolve(f"{source}:F16")
