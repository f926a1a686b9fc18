"""Files that are split, damaged, or not what they claim."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import LLM, StrettoError
from stretto.base import machine
from stretto.formats.header import read_header
from stretto.formats.model_file import open_model
from tests.support import tiny

F32 = gguf.GGMLQuantizationType.F32


def refusal(path, **keywords):
    with pytest.raises(StrettoError) as caught:
        LLM(path, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_header_equals_the_gguf_packages(model_path):
    file, reader = open_model(model_path), gguf.GGUFReader(model_path)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    assert file.metadata.values == fields
    assert {t.name: (t.offset, t.size) for t in file.tensors.values()} == {
        t.name: (t.data_offset, t.n_bytes) for t in reader.tensors
    }


def test_version_2_with_another_alignment_and_a_scalar(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "odd.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_tensor("scalar", np.array(7, "f4"))
    writer.add_tensor("vector", np.arange(3, dtype="f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.write_bytes(b"GGUF\x02" + path.read_bytes()[5:])
    assert [each.values().tolist() for each in open_model(path).tensors.values()] == [
        [7],
        [0, 1, 2],
    ]


@pytest.mark.parametrize("kept", [0, 3, 4, 20, 1000, -40_000, -33])
def test_a_truncated_file(kept, model_path, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(model_path.read_bytes()[:kept])
    assert ("not a GGUF file" if 0 <= kept < 4 else "truncated") in refusal(path)


def entry_end(data, name):
    """Where a matrix's shape ends, and its type and offset follow."""
    return data.index(name) + len(name) + 4 + 16


@pytest.mark.parametrize(
    ("place", "patch", "message"),
    [
        (lambda data: 4, struct.pack(">I", 3), "big-endian"),
        (lambda data: 8, struct.pack("<Q", 2**60), "claims 1152921504606846976 tensors"),
        (lambda data: 16, struct.pack("<Q", 2**40), "keys"),
        (lambda data: data.index(b"ggml.tokens") + 19, struct.pack("<Q", 2**33), "array items"),
        (lambda data: entry_end(data, b"blk.1.attn_q.weight"), b"\x63", "weight type 99"),
        (lambda data: entry_end(data, b"blk.1.attn_q.weight"), b"\x2b", "weight type F8_E4M3"),
        (lambda data: entry_end(data, b"blk.1.attn_q.weight") + 4, bytes(8), "overlaps"),
        (lambda data: entry_end(data, b"blk.1.attn_q.weight") - 16, b"\x21", "impossible shape"),
    ],
)
def test_a_lying_header(place, patch, message, model_path, tmp_path):
    data = bytearray(model_path.read_bytes())
    data[place(data) : place(data) + len(patch)] = patch
    (path := tmp_path / "bad.gguf").write_bytes(data)
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "rwkv9"}, {}, "unknown architecture 'rwkv9'"),
        ({"llama.embedding_length": 128}, {}, "token_embd.weight has the shape (269, 64)"),
        ({"llama.block_count": 3}, {}, "lacks the tensor blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, {}, "has the tensor 'blk.1."),
        ({"llama.block_count": "two"}, {}, "llama.block_count should be int"),
        ({"llama.attention.head_count_kv": 3}, {}, "does not divide"),
        ({"llama.rope.dimension_count": 18}, {}, "rope.dimension_count is 18"),
        ({"llama.rope.scaling.type": "cubic"}, {}, "'cubic'"),
        ({"llama.feed_forward_length": None}, {}, "feed_forward_length is missing"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "'novel', an unknown pre-tokenizer"),
        ({"tokenizer.ggml.eos_token_id": 269}, {}, "eos_token_id is 269"),
        ({}, {"blk.0.attn_sinks.weight": (np.ones(4, "f4"), F32)}, "attn_sinks"),
    ],
)
def test_metadata_that_contradicts_the_tensors(metadata, tensors, message, model_path, tmp_path):
    assert message in refusal(tiny.rewrite(model_path, tmp_path / "bad.gguf", metadata, tensors))


def test_a_mutated_header_is_refused_or_runs(model_path, tmp_path):
    original, size = model_path.read_bytes(), read_header(model_path).size
    vocabulary = range(original.index(b"ggml.tokens") + 99, original.index(b"ggml.merges") - 99)
    places = st.sampled_from([at for at in range(size) if at not in vocabulary or at % 16 == 0])
    outcomes = set()

    @settings(max_examples=400)
    @given(
        st.dictionaries(
            places, st.sampled_from([0, 1, 2, 8, 9, 64, 127, 255]), min_size=1, max_size=2
        )
    )
    def check(changes):
        data = bytearray(original)
        for at, byte in changes.items():
            data[at] = byte
        (path := tmp_path / "mutated.gguf").write_bytes(data)
        try:
            with LLM(path, threads=1, ctx_size=64) as llm:
                outcomes.add(llm.generate("Hi there", max_tokens=2).finish_reason)
        except StrettoError:
            outcomes.add("refused")

    check()
    assert outcomes >= {"length", "refused"}


def test_weights_that_are_not_numbers_fail_the_request(model_path, tmp_path):
    broken = {"output_norm.weight": (np.full(64, np.nan, "f4"), F32)}
    with LLM(tiny.rewrite(model_path, tmp_path / "nan.gguf", {}, broken)) as llm:
        for _ in range(2):
            with pytest.raises(StrettoError, match="corrupt"):
                llm.generate("Hi")


def test_a_split_file_opens_from_any_shard(model_path, tmp_path, llm):
    tiny.rewrite(model_path, tmp_path / "m.gguf", split_max_tensors=8)
    shards = sorted(tmp_path.glob("m-*"))
    assert len(shards) == 3
    with LLM(shards[1]) as split:
        np.testing.assert_array_equal(split.logits([5, 6]), llm.logits([5, 6]))
    shards[2].unlink()
    assert f"{shards[2]} is missing" in refusal(shards[0])
    assert "one of 3 shards" in refusal(shards[0].rename(tmp_path / "renamed.gguf"))


def test_what_does_not_fit_in_memory_is_refused(model_path, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 100_000)
    assert "100.0 kB is available; use a smaller model" in refusal(model_path)
    monkeypatch.setattr(machine, "available_memory", lambda: 20_000_000)
    advice = refusal(model_path, ctx_size=1_000_000)
    with LLM(model_path, ctx_size=int(advice.split("--ctx-size ")[1].split()[0])) as llm:
        assert llm.generate("Hi", max_tokens=1, ignore_eos=True).tokens
