"""EAGLE-3 heads, against torch and llama.cpp. tests/fixtures/make_eagle3.py made the records."""

import json

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.formats.model_file import open_model
from stretto.models.weights import Weights
from stretto.speculation.networks.eagle import EagleDrafter
from tests.support import tiny
from tests.support.tiny import FIXTURES

TARGETS = ("llama", "lfm2")


def folder(name):
    return FIXTURES / "drafters" / f"{name}-eagle3"


def load(name, head, **settings):
    settings = {"spec_type": "draft-eagle3", "verify_width": 4, "ctx_size": 128} | settings
    return LLM(FIXTURES / name / "peer.gguf", model_draft=head, **settings)


def first_drafts(name, head, monkeypatch):
    """The logits of the first draft's three passes, for each recorded prompt."""
    recorded = np.load(folder(name) / "guesses.npz")
    run = EagleDrafter._run
    seen = []

    def recording(self, spans, features):
        outputs = run(self, spans, features)
        seen.extend(outputs["logits"].copy())
        return outputs

    monkeypatch.setattr(EagleDrafter, "_run", recording)
    drafts = []
    with load(name, head, ubatch_size=19) as llm:
        for anchor in recorded["anchors"]:
            seen.clear()
            llm.generate(recorded["tokens"][:anchor].tolist(), max_tokens=6, temperature=0)
            drafts.append(seen[:3])
    return np.array(drafts)


@pytest.mark.parametrize("source", [":BF16", "/peer.gguf"])
@pytest.mark.parametrize("name", TARGETS)
def test_logits_match_torch(name, source, monkeypatch):
    expected = np.load(folder(name) / "guesses.npz")["logits"]
    # As for a model alone, but the f16 caches of two networks lie on the way.
    tolerance = 16 * 2.0**-11 * np.abs(expected).max()
    logits = first_drafts(name, f"{folder(name)}{source}", monkeypatch)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", TARGETS)
def test_candidates_match_llama_cpp(name, monkeypatch):
    head = folder(name) / "peer.gguf"
    tokens = Weights(open_model(head)).indices("d2t", None, stop=len(tiny.TOKENS))
    expected = np.array(json.loads((folder(name) / "llama_cpp.json").read_text()))
    logits = first_drafts(name, head, monkeypatch)
    best = np.argsort(-logits)[..., :10]
    weights = np.exp(np.take_along_axis(logits, best, -1))
    shares = weights / weights.sum(-1, keepdims=True)
    np.testing.assert_array_equal(tokens[best[..., :3]], expected[..., 0])
    # Both engines round their KV caches to f16, and llama.cpp prints three decimals.
    np.testing.assert_allclose(shares[..., :3], expected[..., 1], rtol=0.02, atol=0.0005)


@pytest.mark.parametrize("source", [":BF16", "/peer.gguf"])
def test_the_heads_own_vocabulary_maps_to_tokens_that_are_accepted(source):
    with load("llama", f"{folder('llama')}{source}") as llm:
        timings = [
            llm.generate(prompt, max_tokens=40, temperature=0, ignore_eos=True).timings
            for prompt in ([9], list(range(20, 28)), list(range(100, 108)))
        ]
    assert sum(each.draft_n_accepted for each in timings) > 25  # Chance would give about one.


@pytest.mark.parametrize(
    ("keys", "tensors", "said"),
    [
        ({"eagle3.target_layers": [2, 16, 29]}, {}, "layer count of at least 29, and peer.gguf"),
        ({"eagle3.target_layers": [0, 1]}, {}, "should name 3 layers"),
        ({"eagle3.vocab_size": 300}, {}, "another vocabulary, of 300, and peer.gguf needs 269"),
        ({"eagle3.block_count": 2}, {}, "block_count"),
        ({}, {"fc.weight": np.zeros((32, 192), np.float32)}, "a target width of 64, and"),
        ({}, {"d2t": np.arange(200, 360)}, "d2t has an entry outside 0 to 268"),
    ],
)
def test_a_head_for_another_model_is_refused(keys, tensors, said, tmp_path):
    tensors = {name: (values, None) for name, values in tensors.items()}
    head = tiny.rewrite(folder("llama") / "peer.gguf", tmp_path / "head.gguf", keys, tensors)
    with pytest.raises(StrettoError, match=said):
        load("llama", head)


def test_a_head_is_no_model():
    with pytest.raises(StrettoError, match="is a drafter; name it with -md"):
        LLM(folder("llama") / "peer.gguf")
