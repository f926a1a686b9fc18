"""Each vision tower against transformers' answer, from every kind of file that can hold one."""

import re
import tracemalloc
from contextlib import closing
from functools import reduce
from itertools import product

import gguf
import numpy as np
import pytest

from stretto import LLM
from stretto.base.errors import ModelError
from stretto.chat.conversation import Conversation
from stretto.formats.model_file import open_model
from stretto.loading import load_chat_model
from stretto.models.towers import qwen3vl
from tests.support import pictures, tiny
from tests.support.pictures import TOWERS, ask, check_answer, peer_keywords
from tests.support.tiers import slow_except

NAMES = sorted(path.name for path in TOWERS.iterdir())


@pytest.mark.parametrize("name", slow_except(NAMES, "qwen3vl"))
def test_a_converted_checkpoint_gives_the_answer_of_transformers(name, caplog):
    with LLM(f"{TOWERS / name}:BF16", threads=1) as llm:
        check_answer(name, ask(llm))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", slow_except(NAMES, "gemma3"))
def test_the_files_of_llama_cpp_give_the_answer_of_transformers(name):
    with pictures.load(name) as llm:
        check_answer(name, ask(llm))


@pytest.mark.parametrize("name", slow_except(NAMES, "smolvlm"))
def test_the_prompt_is_that_of_transformers(name):
    expected = np.load(TOWERS / name / "expected.npz")["prompt"]
    keywords = {"threads": 1, **peer_keywords(name)}
    chat = load_chat_model(TOWERS / name / "peer" / "model.gguf", keywords)
    with closing(chat.model):
        request = chat.prepare(Conversation(pictures.conversation())).request
        assert not chat.model.vision.is_loaded
    prompt = np.array(request.prompt)
    for picture in request.pictures:  # Any token may stand in for a picture's rows.
        rows = slice(picture.placeholder.start, picture.placeholder.end)
        assert len(set(expected[rows])) == 1
        prompt[rows] = expected[rows]
    assert prompt.tolist() == expected.tolist()


@pytest.mark.parametrize(("height", "width"), [(4096, 2), (2, 4096)])
def test_the_learned_positions_of_a_narrow_picture_take_little_memory(height, width):
    table = np.indices((48, 48), np.float32).transpose(1, 2, 0).repeat(16, axis=2)  # y, and then x
    tracemalloc.start()
    try:
        learned = qwen3vl._stretched(table, height, width)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * learned.nbytes
    y, x = np.meshgrid(np.linspace(0, 47, height), np.linspace(0, 47, width), indexing="ij")
    assert np.allclose(learned[..., 0], y)
    assert np.allclose(learned[..., -1], x)


# Ollama's names for llama.cpp's, where they differ.
OLLAMA_NAMES = {
    "gemma3": {
        "patch_embd": "patch_embedding",
        "position_embd": "position_embedding",
        "post_ln": "post_layernorm",
        r"\.ln(\d)": r".layer_norm\1",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    },
    "gemma4": {},
    "qwen3vl": {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        r"^mm\.0": "v.merger.linear_fc1",
        r"^mm\.2": "v.merger.linear_fc2",
        r"\.ln(\d)": r".norm\1",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
        r"deepstack\.(\d)\.fc": r"deepstack.\1.linear_fc",
        "deepstack": "deepstack_merger",
    },
}


def combined_file(name, path):
    """The model and its tower in one file, laid out as Ollama's converter does it."""
    projector = open_model(TOWERS / name / "peer" / "mmproj.gguf")
    tensors = {key: tensor.values() for key, tensor in projector.tensors.items()}
    stated = projector.metadata.under("clip.vision").unread()
    left_out = ("projection_dim", "projector.scale_factor", "projector_type", "is_deepstack_layers")
    keys = {f"vision.{key}": value for key, value in stated.items() if key not in left_out}
    keys["vision.num_channels"] = 3
    if name == "gemma3":
        keys["mm.tokens_per_image"] = 36
    elif name == "gemma4":
        matmuls = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
        bounds = ("input_min", "input_max", "output_min", "output_max")
        packed = [tensors.pop("v.blk.{}.{}.{}".format(*n)) for n in product("01", matmuls, bounds)]
        tensors["v.clamp_data"] = np.concatenate([*packed, np.zeros(4, np.float32)])
    else:
        keys |= {"vision.deepstack_visual_indexes": [0, 1], "vision.temporal_patch_size": 2}
        frames = [tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")]
        tensors["v.patch_embd.weight"] = np.stack(frames, axis=2).reshape(-1, 2, 2, 2)
        for key in [key for key in tensors if "attn_qkv" in key]:
            for letter, part in zip("qkv", np.split(tensors.pop(key), 3), strict=True):
                tensors[key.replace("qkv", letter)] = part
    stored = {}
    for key, values in tensors.items():
        for pattern, replacement in OLLAMA_NAMES[name].items():
            key = re.sub(pattern, replacement, key)
        stored[key] = (values, gguf.GGMLQuantizationType.F32)
    metadata = {f"{name}.{key}": value for key, value in keys.items()}
    return tiny.rewrite(TOWERS / name / "peer" / "model.gguf", path, metadata, stored)


@pytest.mark.parametrize("name", slow_except(OLLAMA_NAMES, "gemma3"))
def test_a_combined_file_of_ollama_gives_the_answer_of_transformers(name, tmp_path):
    with LLM(combined_file(name, tmp_path / "sha256-0"), threads=1, **peer_keywords(name)) as llm:
        check_answer(name, ask(llm))


def test_an_older_projector_has_the_names_of_its_mlp_swapped(tmp_path):
    peer = TOWERS / "gemma3" / "peer"
    swapped = {"ffn_up": "ffn_x", "ffn_down": "ffn_up", "ffn_x": "ffn_down"}
    tensors = {}
    for tensor in gguf.GGUFReader(peer / "mmproj.gguf").tensors:
        name = reduce(lambda text, pair: text.replace(*pair), swapped.items(), tensor.name)
        tensors[name] = (tensor.data, tensor.tensor_type)
    older = tiny.rewrite(peer / "mmproj.gguf", tmp_path / "older.gguf", tensors=tensors)
    with LLM(peer / "model.gguf", mmproj=older, threads=1) as llm:
        check_answer("gemma3", ask(llm))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"clip.projector_type": "pixtral"}, {}, "has the projector type 'pixtral'"),
        ({"clip.vision.n_wa_pattern": 8}, {}, "n_wa_pattern is 8. Stretto does not implement"),
        ({"clip.use_gelu": None}, {}, "use_gelu must be true"),
        ({"clip.vision.image_std": [1.0, 0.0, 1.0]}, {}, "image_std should be"),
        ({"clip.vision.patch_size": 4}, {}, "do not fit together"),
        ({"clip.vision.attention.head_count": 3}, {}, "do not fit together"),
        ({}, {"v.pre_ln.weight": (np.ones(16, "f4"), None)}, "has the tensor 'v.pre_ln.weight'"),
        ({}, {"v.post_ln.bias": None}, "lacks the tensor v.post_ln.bias"),
    ],
)
def test_a_projector_with_anything_unknown_is_refused(metadata, tensors, message, tmp_path):
    peer = TOWERS / "gemma3" / "peer"
    odd = tiny.rewrite(peer / "mmproj.gguf", tmp_path / "odd.gguf", metadata, tensors)
    with pytest.raises(ModelError, match=re.escape(message)):
        LLM(peer / "model.gguf", mmproj=odd)


@pytest.mark.parametrize(
    ("model", "projector", "message"),
    [("gemma3", "smolvlm", "it is for llama models"), ("qwen35", "qwen3vl", "it is for Qwen3-VL")],
)
def test_the_projector_of_another_model_is_refused(model, projector, message):
    with pytest.raises(ModelError, match=message):
        LLM(TOWERS / model / "peer/model.gguf", mmproj=TOWERS / projector / "peer/mmproj.gguf")
