"""A model's file is replaced or overwritten while it is being loaded, or while it runs."""

import os
import shutil

import pytest

from stretto import LLM, StrettoError
from stretto.formats.held_file import HeldFile
from stretto.formats.model_file import open_model
from stretto.formats.open_files import OpenFiles, staging_for
from stretto.runtime import model
from tests.support import tiny

PROMPT = list(range(100, 170))


@pytest.fixture(scope="module")
def other_path(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("other"), seed=1)


def after_planning(monkeypatch, change):
    """Make the change after the header and the norms are read, and before the matrices are."""

    def plan_and_change(*arguments, **keywords):
        plan = original(*arguments, **keywords)
        change()
        return plan

    original = model.plan_with_room
    monkeypatch.setattr(model, "plan_with_room", plan_and_change)


@pytest.mark.parametrize("load_mode", [None, "dio"])
def test_a_file_that_is_replaced_during_loading_stays_one_model(
    load_mode, model_path, other_path, llm, tmp_path, monkeypatch
):
    path = shutil.copy(model_path, tmp_path / "m.gguf")
    (tmp_path / "first.gguf").hardlink_to(path)
    with monkeypatch.context() as patch:
        after_planning(patch, lambda: shutil.copy(other_path, tmp_path / "new").replace(path))
        with LLM(path, kv_cache_dir=tmp_path / "kv", load_mode=load_mode) as loaded:
            assert loaded.logits([5, 6]).tobytes() == llm.logits([5, 6]).tobytes()
            loaded.generate(PROMPT, max_tokens=1)
    for name, cached in (("m.gguf", 0), ("first.gguf", 64)):
        with LLM(tmp_path / name, kv_cache_dir=tmp_path / "kv") as loaded:
            assert loaded.generate(PROMPT, max_tokens=1).timings.cache_n == cached


def test_a_shard_that_is_overwritten_during_loading_is_refused(
    model_path, other_path, tmp_path, monkeypatch
):
    tiny.rewrite(model_path, tmp_path / "m.gguf", split_max_tensors=12)
    tiny.rewrite(other_path, tmp_path / "other.gguf", split_max_tensors=12)
    shard = tmp_path / "m-00002-of-00002.gguf"
    after_planning(monkeypatch, lambda: shutil.copy(tmp_path / "other-00002-of-00002.gguf", shard))
    with pytest.raises(StrettoError, match=f"{shard.name} was changed"):
        LLM(shard)


def test_a_drafter_that_is_overwritten_during_loading_is_refused(
    model_path, other_path, tmp_path, monkeypatch
):
    drafter = shutil.copy(model_path, tmp_path / "drafter.gguf")
    after_planning(monkeypatch, lambda: shutil.copy(other_path, drafter))
    with pytest.raises(StrettoError, match=r"drafter\.gguf was changed"):
        LLM(model_path, model_draft=drafter)


def test_a_lazy_table_outlives_a_replacement_and_fails_on_a_write(tmp_path):
    path = shutil.copy(tiny.FIXTURES / "gemma4/peer.gguf", tmp_path / "m.gguf")
    (held := tmp_path / "held.gguf").hardlink_to(path)
    zeros = bytes(held.stat().st_size)
    with LLM(path) as resident, LLM(path, lazy_mode="on") as lazy:
        (tmp_path / "new").write_bytes(zeros)
        (tmp_path / "new").replace(path)
        assert lazy.logits([5, 6]).tobytes() == resident.logits([5, 6]).tobytes()
        held.write_bytes(zeros)
        with pytest.raises(StrettoError, match="was changed"):
            lazy.logits([7, 8])
        assert resident.logits([7, 8]).any()


def test_a_link_a_rename_and_new_permissions_are_no_change(tmp_path):
    (path := tmp_path / "a").write_bytes(b"0123")
    file = HeldFile(path)
    path.chmod(0o400)
    (tmp_path / "b").hardlink_to(path)
    path.rename(tmp_path / "c")
    assert file.read(1, 9) == b"123"


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="needs preadv")
def test_a_stale_descriptor_is_reopened_only_on_the_same_contents(model_path, other_path, tmp_path):
    def go_stale():
        folder = os.open(tmp_path, os.O_RDONLY)  # Reading a folder fails.
        os.dup2(folder, files.descriptor(tensor.file))
        os.close(folder)

    path = shutil.copy(model_path, tmp_path / "m.gguf")
    tensor, files = open_model(path).tensors["output.weight"], OpenFiles()
    go_stale()
    data = files.read(tensor, staging_for(tensor.size))[: tensor.size]
    assert data.tobytes() == path.read_bytes()[tensor.offset :][: tensor.size]
    go_stale()
    shutil.copy(other_path, tmp_path / "new").replace(path)
    with pytest.raises(StrettoError, match="cannot read"):
        files.read(tensor, staging_for(tensor.size))
    files.close()
