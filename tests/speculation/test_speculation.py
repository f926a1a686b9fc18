"""Drafts never change an answer. `verify_width` keeps the controller's clock out of the tests."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import LLM, StrettoError
from stretto.chat.grammars import Constraint
from stretto.engine.constraints import Constraints
from stretto.engine.request import Request
from stretto.formats.model_file import open_model
from stretto.loading import load_model
from stretto.speculation import networks
from stretto.text.reply import Markers
from tests.support import tiny
from tests.support.commands import refusal, stretto
from tests.support.serving import server
from tests.support.tiers import slow_except
from tests.support.tiny import FIXTURES

DRAFTERS = FIXTURES / "drafters"
WITH_HEADS = ("qwen35", "qwen4exp", "nemotron-h-moe", "glm4moe", "glm4moe-lite")
TOKENS = np.random.default_rng(4).integers(3, 269, 300).tolist()


def peer(name):
    return FIXTURES / name / "peer.gguf"


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    def folder(name):
        both = shutil.copytree(FIXTURES / name, tmp_path_factory.mktemp(name) / "model")
        (both / "peer.gguf").unlink()
        shutil.copy(DRAFTERS / name / "model-mtp.safetensors", both)
        return f"{both}:BF16"

    return folder


def lucebox(tmp_path):
    file, name = open_model(DRAFTERS / "qwen3/peer.gguf"), "qwen35-dflash-draft"
    keys = dict.fromkeys(file.metadata.values) | {"general.architecture": name}
    keys |= {
        key.replace("dflash", name): value
        for key, value in file.metadata.values.items()
        if key.startswith("dflash.") and key not in ("dflash.block_size", "dflash.target_layers")
    }
    own = {"block_size": 4, "mask_token_id": 1, "n_target_layers": 2, "target_layer_ids": [0, 1]}
    keys |= {f"{name}.dflash.{key}": value for key, value in own.items()}
    renames = {
        "fc.weight": "dflash.fc.weight",
        "enc.output_norm.weight": "dflash.hidden_norm.weight",
    }
    tensors = dict.fromkeys(renames) | {
        new: (file.tensors[old].values(), None) for old, new in renames.items()
    }
    return tiny.rewrite(file.path, tmp_path / "lucebox.gguf", keys, tensors)


@pytest.mark.parametrize(
    ("name", "source"),
    [(name, source) for name in (*WITH_HEADS, "gemma4", "qwen3") for source in ("ours", "peer")]
    + [("qwen3", "lucebox")],
)
def test_a_network_matches_transformers(name, source, with_head, tmp_path, monkeypatch):
    model, drafter = peer(name), DRAFTERS / name / "peer.gguf"
    if source == "ours" and name in WITH_HEADS:
        model, drafter = with_head(name), None
    elif source != "peer":
        drafter = f"{DRAFTERS / name}:BF16" if source == "ours" else lucebox(tmp_path)
    expected, run, seen = (
        np.load(DRAFTERS / name / "guesses.npz"),
        networks.NetworkDrafter._run,
        [],
    )

    def recorded(self, spans, features):
        outputs = run(self, spans, features)
        seen.extend(outputs["logits"].copy()[name == "qwen3" :])
        return outputs

    monkeypatch.setattr(networks.NetworkDrafter, "_run", recorded)
    with LLM(model, model_draft=drafter, verify_width=4, ubatch_size=19, ctx_size=128) as llm:
        for anchor, logits in zip(expected["anchors"], expected["logits"], strict=True):
            seen.clear()
            llm.generate(expected["tokens"][:anchor].tolist(), max_tokens=6, temperature=0)
            # As for a model alone, but the f16 caches of two networks lie on the way.
            tolerance = 16 * 2.0**-11 * np.abs(logits).max()
            np.testing.assert_allclose(seen[: len(logits)], logits, rtol=0, atol=tolerance)


TARGETS = {"dense": "qwen3", "windowed": "gemma4", "sparse": "gpt-oss", "recurrent": "qwen35moe"}
PAIRS = {
    **{f"lookup-{kind}": (name, {}) for kind, name in TARGETS.items()},
    **{
        f"simple-{kind}": (
            name,
            {"model_draft": f"{FIXTURES / name}:Q4_0", "spec_type": "draft-simple"},
        )
        for kind, name in TARGETS.items()
    },
    "simple-compressed": (
        "deepseek4",
        {"model_draft": f"{FIXTURES / 'deepseek4'}:Q4_0", "moe_expert_cache_size": 2},
    ),
    "lookup-laguna": ("laguna", {}),
    "simple-indexed-lazy": (
        "qwen4exp",
        {"model_draft": peer("qwen4exp"), "lazy_mode": "on", "moe_expert_cache_size": 3},
    ),
    "simple-latent-cached": (
        "deepseek2",
        {"model_draft": peer("deepseek2"), "moe_expert_cache_size": 3},
    ),
    **{
        f"network-{name}": (name, {"model_draft": DRAFTERS / name / "peer.gguf", "spec_type": kind})
        for name, kind in (
            ("qwen35", "draft-mtp"),
            ("nemotron-h-moe", "draft-mtp"),
            ("qwen4exp", "draft-mtp"),
            ("glm4moe-lite", "draft-mtp"),
            ("gemma4", "draft-mtp"),
            ("qwen3", "draft-dflash"),
        )
    },
    **{
        f"eagle3-{name}": (name, {"model_draft": DRAFTERS / f"{name}-eagle3/peer.gguf"})
        for name in ("llama", "lfm2")
    },
    "block-windowed": ("qwen3", {"model_draft": DRAFTERS / "qwen3/peer.gguf", "draft_swa": 9}),
    **{
        f"block-{kind}": (name, {"model_draft": DRAFTERS / "qwen3/peer.gguf"})
        for kind, name in (("sparse", "gpt-oss"), ("recurrent", "qwen35"))
    },
}
SAMPLING = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0, 0, 0.5, 1.2]),
        "seed": st.integers(0, 9),
        "max_tokens": st.integers(1, 70),
    },
    optional={
        "repeat_penalty": st.just(1.1),
        "repeat_last_n": st.sampled_from([-1, 3]),
        "frequency_penalty": st.just(0.1),
        "ignore_eos": st.just(True),
        "stop": st.just(["e", "tt"]),
    },
)


def answer(llm, length, options):
    done = llm.generate(TOKENS[:length], logprobs=2, **options)
    return (done.tokens, done.logprobs, done.text, done.finish_reason), done.timings


@pytest.mark.parametrize(
    "pair",
    slow_except(
        PAIRS,
        "lookup-dense",
        "lookup-recurrent",
        "simple-dense",
        "simple-windowed",
        "network-qwen35",
        "eagle3-llama",
        "block-sparse",
    ),
)
def test_answers_are_those_of_plain_decoding(pair):
    (name, drafting), counts = PAIRS[pair], Counter()

    @settings(max_examples=12)
    @given(
        st.lists(
            st.tuples(st.sampled_from([1, 9, 31, 65, 240, 290]), SAMPLING), min_size=1, max_size=3
        )
    )
    def check(requests):
        with ThreadPoolExecutor(3) as clients:
            drafted = list(clients.map(lambda request: answer(fast, *request), requests))
        for request, (result, timings) in zip(requests, drafted, strict=True):
            assert result == answer(plain, *request)[0]
            counts.update(dict(timings))

    with (
        LLM(peer(name), ctx_size=320, spec_type="none", threads=1) as plain,
        LLM(peer(name), ctx_size=320, verify_width=9, ubatch_size=40, **drafting) as fast,
    ):
        check()
    assert 0 < counts["draft_n_accepted"] < counts["draft_n"]


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "qwen35"])
def test_a_model_drafts_for_itself_without_fault_at_any_temperature(name):
    own = {
        "model_draft": peer(name),
        "spec_type": "draft-simple",
        "verify_width": 6,
        "ddtree": False,
    }
    with LLM(peer(name), ctx_size=256, **own) as llm:
        for length in (70, 70, 100):  # with the prefix cache too
            options = {
                "max_tokens": 61,
                "temperature": 1,
                "repeat_penalty": 1.3,
                "ignore_eos": True,
            }
            timings = answer(llm, length, options | {"seed": length})[1]
            assert timings.draft_n == timings.draft_n_accepted == 50


@pytest.mark.parametrize("seed", [1, 43, 48])
def test_a_close_rival_does_not_displace_the_token_that_a_drafter_drew(seed, model_path):
    own = {"spec_type": "draft-simple", "verify_width": 4, "ddtree": False}
    with LLM(model_path, model_draft=model_path, **own) as llm:
        done = llm.chat(
            [{"role": "user", "content": "Hi"}], max_tokens=9, ignore_eos=True, seed=seed
        )
    assert done.timings.draft_n == done.timings.draft_n_accepted == 6


@pytest.mark.parametrize(
    ("limit", "most"),
    [({"spec_draft_n_max": 1}, 20), ({"spec_draft_p_min": 1.0}, 0), ({"verify_width": 1}, 0)],
)
def test_limits_on_a_draft(limit, most):
    own = {
        "model_draft": peer("qwen3"),
        "spec_type": "draft-simple",
        "verify_width": 6,
        "ddtree": False,
    }
    with LLM(peer("qwen3"), **own | limit) as llm:
        assert (
            answer(llm, 9, {"max_tokens": 41, "temperature": 0, "ignore_eos": True})[1].draft_n
            == most
        )


@pytest.mark.parametrize("drafting", [{}, {"model_draft": peer("qwen3"), "verify_width": 8}])
def test_grammars_and_the_thinking_budget(drafting):
    def complete(settings):
        with closing(load_model(peer("qwen3"), {"ctx_size": 256, **settings})) as model:
            schema = {
                "type": "object",
                "properties": {"a long name": {"enum": ["first", "second"]}},
            }
            schema |= {"required": ["a long name"], "additionalProperties": False}
            constraints = Constraints(
                matcher=Constraint("json_schema", schema, "format").compile(model),
                markers=Markers("<think>", "</think>"),
                is_reasoning=True,
                budget=13,
                terminator=" Enough.</think>",
            )
            options = replace(model.defaults, seed=1, logprobs=1)
            return model.engine.complete(Request(TOKENS[:9], options, constraints))

    plain, fast = complete({"spec_type": "none"}), complete({"verify_width": 8} | drafting)
    assert (fast.logprobs, fast.reasoning_tokens) == (plain.logprobs, plain.reasoning_tokens)
    assert list(json.loads(fast.text.partition("</think>")[2])) == ["a long name"]
    assert fast.timings.draft_n_accepted >= 20  # Forced tokens are free.


def test_drafted_tokens_follow_the_models_distribution():
    """Pearson's test on the second token, which a draft of another model decides or fails to."""
    prompt, draws, unfiltered = TOKENS[:5], 1500, {"top_k": 0, "top_p": 1, "min_p": 0}
    with LLM(peer("qwen3"), model_draft=peer("qwen2"), verify_width=4, ignore_eos=False) as llm:

        def distribution(tokens):
            weights = np.exp(llm.logits(tokens)[-1].astype(float) / 0.7)
            return weights / weights.sum()

        expected = sum(
            p * distribution([*prompt, t]) for t, p in enumerate(distribution(prompt)) if t > 2
        )
        counts = np.zeros(len(expected))
        for seed in range(draws):
            tokens = llm.generate(
                prompt, max_tokens=3, temperature=0.7, seed=seed, **unfiltered
            ).tokens
            counts[tokens[1:2]] += 1
    expected = expected[3:] / expected[3:].sum() * counts[3:].sum()
    common = expected >= 5
    pairs = [
        *zip(counts[3:][common], expected[common], strict=True),
        (counts[3:][~common].sum(), expected[~common].sum()),
    ]
    statistic, freedom = sum((seen - due) ** 2 / due for seen, due in pairs), len(pairs) - 1
    assert freedom > 20
    assert statistic < freedom + 4 * (2 * freedom) ** 0.5


def test_the_controller_by_itself_changes_nothing_either():
    options = {"max_tokens": 200, "temperature": 0, "ignore_eos": True}
    with LLM(peer("qwen3"), ctx_size=256, spec_type="none") as plain:
        expected = answer(plain, 20, options)[0]
    with LLM(peer("qwen3"), ctx_size=256, model_draft=DRAFTERS / "qwen3/peer.gguf") as llm:
        assert answer(llm, 20, options)[0] == expected


@pytest.mark.parametrize(
    ("target", "settings", "said"),
    [
        ("qwen3", {"spec_type": "draft-mtp"}, "has no MTP head"),
        ("qwen3", {"spec_type": "draft-simple"}, "needs a drafter"),
        ("qwen3", {"spec_type": "none,lookup"}, "spec_type is auto"),
        ("qwen3", {"spec_type": "eagle"}, "must be one of"),
        ("qwen3", {"spec_type": "draft-dflash", "model_draft": peer("llama")}, "draft-simple, not"),
        (
            "gemma4",
            {"model_draft": f"{DRAFTERS / 'qwen3'}"},
            "layer count of 2, and peer.gguf needs 5",
        ),
        ("qwen3", {"model_draft": DRAFTERS / "gemma4/peer.gguf"}, "architecture gemma4"),
        ("qwen35moe", {"model_draft": DRAFTERS / "qwen35/peer.gguf"}, "architecture qwen35,"),
        ("drafters/qwen3", {}, "is a drafter"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, settings, said):
    with pytest.raises(StrettoError, match=said):
        LLM(peer(target), **settings)


def test_another_width_or_vocabulary_is_named(model_path, tmp_path):
    said = refusal("run", model_path, "Hi", "-md", DRAFTERS / "qwen3/peer.gguf")
    assert "a width of 32, and tiny.gguf needs 64" in said
    tokens = {"tokenizer.ggml.tokens": [*tiny.TOKENS[:-1], "zz"]}
    other = tiny.rewrite(model_path, tmp_path / "other.gguf", tokens)
    assert "token 268 is 'zz'" in refusal("run", model_path, "Hi", "-md", other)


@pytest.mark.slow
def test_acceptance_is_reported(model_path, tmp_path):
    flags = ("-md", model_path, "--verify-width", 4, "--no-ddtree", "--spec-type", "draft-simple")
    said = stretto("run", model_path, "Hi", "-n", 9, "--ignore-eos", "--seed", 1, *flags).stderr
    assert "6 of 6 drafts accepted" in said
    with server(model_path, *flags) as process:
        asked = {"prompt": "Hi", "n_predict": 9, "ignore_eos": True, "seed": 1}
        timings = httpx.post(f"{process.url}/completion", json=asked).json()["timings"]
        status = httpx.get(f"{process.url}/status/json").json()
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (6, 6)
    assert (status["tokens"]["drafted"], status["draft_acceptance"]) == (6, 1)
    (prompts := tmp_path / "prompts").write_bytes(
        b'\xef\xbb\xbf{"kind": "a", "prompt": "Hi"}\r\nHo\r\n'
    )
    rows = json.loads(
        stretto("bench", model_path, "--prompts", prompts, "-n", 9, "-o", "json", *flags).stdout
    )
    assert [(row["kind"], row["prompts"]) for row in rows] == [("a", 1), ("all", 1)]
    assert all(row["speedup"] > 0 and row["draft_n_accepted"] for row in rows)
