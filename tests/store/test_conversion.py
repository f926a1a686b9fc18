"""Converting a checkpoint, through the command and through a folder's name."""

import json
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from stretto import LLM, StrettoError
from stretto.quantisers.mixes import FLOAT_TYPES, PLAIN_TYPES
from stretto.store.checkpoint import Checkpoint
from stretto.store.conversion import Output
from stretto.store.convert import convert
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.commands import refusal, stretto


@pytest.mark.parametrize("type", [*PLAIN_TYPES, *FLOAT_TYPES])
def test_convert_stores_what_gguf_quantises(type, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", intermediate_size=72)
    stretto("convert", source, "-o", tmp_path / "out.gguf", "--type", type.lower())
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    weights = load_file(source / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[type])
    assert stored["blk.1.ffn_up.weight"].data.tobytes() == expected.tobytes()
    assert stored["blk.1.ffn_down.weight"].tensor_type.name == ("F16" if type[0] == "Q" else type)


def test_a_sharded_folder_is_converted_once_and_again_when_it_changes(tmp_path, llm):
    folder = tiny.write_checkpoint(tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: t for name, t in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with LLM(folder) as sharded:
        np.testing.assert_array_equal(sharded.logits([7, 8]), llm.logits([7, 8]))
    stamp = resolve(folder).stat().st_mtime_ns
    assert resolve(folder).stat().st_mtime_ns == stamp
    (folder / "generation_config.json").write_bytes('{"top_k": 1}\r\n'.encode("utf-8-sig"))
    with LLM(folder) as greedy:
        assert (
            greedy.generate("a", max_tokens=9).tokens
            == llm.generate("a", max_tokens=9, top_k=1).tokens
        )
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(StrettoError, match=r"model-1\.safetensors is missing"):
        resolve(folder)


@pytest.mark.parametrize("name", ["tiktoken.model", "2_Dense/model.safetensors"])
def test_every_file_that_conversion_may_read_renews_the_cached_model(name, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "source")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("old")
    stamp = resolve(folder).stat().st_mtime_ns
    (folder / name).write_text("newer")
    assert resolve(folder).stat().st_mtime_ns != stamp


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-5], "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "no safetensors header"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: data.replace(b": 96", b": 64"), "implies"),
        ("config.json", lambda data: data.replace(b"{", b'{"hidden_act": "relu",'), "relu"),
    ],
)
def test_a_bad_checkpoint_leaves_no_file(file, change, message, tmp_path):
    path = tiny.write_checkpoint(tmp_path / "source") / file
    path.write_bytes(change(path.read_bytes()))
    assert message in refusal("convert", path.parent, "-o", tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [path.parent]


def test_a_file_that_fails_its_check_is_closed_before_it_is_deleted(tmp_path, monkeypatch):
    def unlink_as_windows_does(path, missing_ok=False):
        if any(path.name in each.path for each in psutil.Process().open_files()):
            raise PermissionError(f"{path} is in use")
        unlink(path, missing_ok)

    source = tiny.write_checkpoint(tmp_path / "source")
    config = source / "config.json"
    config.write_text(config.read_text().replace(": 96", ": 64"))
    unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", unlink_as_windows_does)
    with pytest.raises(StrettoError, match="implies"):
        convert(Checkpoint.in_folder(source), tmp_path / "out.gguf", "F16")
    assert list(tmp_path.iterdir()) == [source]


def test_an_interrupted_conversion_keeps_the_old_file(tmp_path, monkeypatch):
    path = tiny.write_model(tmp_path)
    before = path.read_bytes()
    path.with_name(f".{path.name}.{2**22 + 1}.00000000.tmp").touch()  # of a killed process

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Output, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.write_model(tmp_path, "F16")
    assert path.read_bytes() == before
    assert {each.name for each in tmp_path.iterdir()} == {"source", path.name}
