"""A model split over shards in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from stretto import LLM, StrettoError
from stretto.base.errors import ClusterError
from stretto.base.settings import Settings
from stretto.formats.model_file import open_model
from stretto.graph.split import layer_inputs
from stretto.loading import load_model
from stretto.models import architecture, divisible_architectures
from stretto.planning.devices import choose_devices
from stretto.planning.fitting import make_plan
from stretto.store.resolve import resolve
from tests.support import tiny
from tests.support.families import check

TOKENS = np.random.default_rng(5).integers(3, 269, 400).tolist()
TENSORS = {"target_devices": "cpu,cpu", "target_split_mode": "tensor", "threads": 1}


def answers(llm, count=4):
    def answer(number):
        prompt = TOKENS[:70] + TOKENS[100 + number :][: 40 * number]
        options = {"temperature": 0.5, "seed": number, "logprobs": 2, "ignore_eos": True}
        return llm.generate(prompt, max_tokens=50 + number, **options)

    with ThreadPoolExecutor(count) as clients:
        return list(clients.map(answer, range(count)))


def scores(answers):
    return [done.logprobs for done in answers]


@pytest.fixture(scope="module")
def deep_path(tmp_path_factory, private_folders):
    return tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.mark.parametrize(
    "name", ["llama", "gemma4", "qwen35moe", "nemotron-h-moe", "deepseek2", "qwen4exp", "deepseek4"]
)
def test_a_layer_split_changes_no_bit(name, tmp_path):
    path, common = tiny.FIXTURES / f"{name}:Q8_0", {"ctx_size": 1024, "threads": 1}
    with LLM(path, spec_type="none", **common) as llm:
        logits, expected = llm.logits(TOKENS[:100]).tobytes(), scores(answers(llm))
    common |= {"target_devices": "cpu,cpu", "ubatch_size": 37, "kv_cache_dir": tmp_path}
    with LLM(path, spec_type="none", **common) as llm:
        assert (llm.logits(TOKENS[:100]).tobytes(), scores(answers(llm))) == (logits, expected)
    with LLM(path, model_draft=path, verify_width=6, **common) as llm:
        assert scores(found := answers(llm)) == expected
        assert all(done.timings.cache_n >= 64 for done in found)
        assert any(done.timings.draft_n_accepted for done in found)


@pytest.mark.parametrize(
    ("split", "layers"), [(None, [3, 2, 3]), ("1,1,2", [2, 2, 4]), ("100,1,1", [6, 1, 1])]
)
def test_weights_share_out_the_layers(split, layers, deep_path):
    settings = Settings(target_devices="cpu,cpu,cpu", target_layer_split=split)
    stages = make_plan(open_model(deep_path), settings).stages
    assert [len(stage.graph.caches) for stage in stages] == layers
    assert [len(layer_inputs(stage.graph)) for stage in stages] == [*layers[:2], layers[2] + 1]


@pytest.mark.parametrize("work", ["a prompt", "two answers"])
def test_shards_work_at_the_same_time(work, deep_path, monkeypatch):
    keywords = {"target_devices": "cpu,cpu", "ubatch_size": 32, "spec_type": "none", "threads": 1}
    with LLM(deep_path, **keywords) as llm:
        first, second = llm._model.programs.on_cpu
        began, runs = threading.Semaphore(0), [first.run, second.run]
        overlaps = []

        def run_first(step, inputs):
            began.release()
            return runs[0](step, inputs)

        def run_second(step, inputs):
            """It waits until the first has begun something later."""
            if not any(overlaps):
                overlaps.append(began.acquire() and began.acquire(timeout=0.02))
            return runs[1](step, inputs)

        monkeypatch.setattr(first, "run", run_first)
        monkeypatch.setattr(second, "run", run_second)
        if work == "a prompt":
            llm.generate(TOKENS, max_tokens=1)
        else:
            with ThreadPoolExecutor(2) as clients:
                list(
                    clients.map(
                        lambda n: llm.generate([n], max_tokens=200, ignore_eos=True), (5, 6)
                    )
                )
    assert any(overlaps)


@pytest.mark.slow
def test_a_tensor_split_matches_transformers():
    done = set()
    for path in sorted(tiny.FIXTURES.glob("*/expected.npz")):
        file = open_model(resolve(name := f"{path.parent}:BF16"))
        keywords = {"target_devices": "cpu,cpu,cpu", "target_split_mode": "tensor", "threads": 1}
        if architecture(file) not in divisible_architectures():
            with pytest.raises(StrettoError, match="use --target-split-mode layer"):
                LLM(name, **keywords)
            continue
        with LLM(name, ctx_size=128, ubatch_size=19, **keywords) as llm:
            check(path.parent.name, llm.logits)
        done.add(architecture(file))
    assert done == set(divisible_architectures())


def relative_error(logits, expected):
    return abs(logits - expected).max() / abs(expected).max()


def test_a_tensor_split_cuts_between_blocks_and_keeps_its_own_bits(tmp_path):
    sizes = {
        "num_attention_heads": 6,
        "num_key_value_heads": 6,
        "head_dim": 16,
        "intermediate_size": 160,
    }
    path = tiny.write_model(tmp_path, "Q4_0", **sizes)
    with LLM(path) as whole, closing(load_model(path, TENSORS)) as model:
        assert [[c.heads for c in s.graph.caches] for s in model.plan.stages] == [[4, 2], [2, 4]]
        prompts = [TOKENS[first : first + 4] for first in range(0, 160, 4)]
        errors = [relative_error(model.logits(ids), whole.logits(ids)) for ids in prompts]
        # The cuts lie between blocks of 32, so both models quantise the same activations alike and
        # add the same terms, in another order. Each addition rounds once in each model, and there
        # is one for each block: 3 in attention and 5 in the MLP, in each of 2 layers.
        assert np.quantile(errors, 0.75) <= 2 * 2 * (3 + 5) * 2.0**-24
        # Now and then such a rounding tips an activation to the next 8-bit code, which moves it by
        # 1/127 of its block's largest. The bound allows that at each of the 4 all-reduces.
        errors.append(relative_error(model.logits(TOKENS[:60]), whole.logits(TOKENS[:60])))
        assert max(errors) <= 4 / 127
    with LLM(path, spec_type="none", **TENSORS) as llm:
        plain = scores(answers(llm))
    with LLM(path, model_draft=path, verify_width=4, ubatch_size=21, **TENSORS) as llm:
        assert scores(answers(llm)) == scores(answers(llm)) == plain


def with_free_memory(monkeypatch, *gigabytes):
    """The shards are as if on machines of their own."""

    def devices(*arguments, **keywords):
        found = choose_devices(*arguments, **keywords)
        shards = [
            replace(shard, memory=int(free * 1e9), memory_domain=f"node {number}")
            for number, (shard, free) in enumerate(zip(found.shards, gigabytes, strict=True))
        ]
        return replace(found, shards=shards)

    monkeypatch.setattr("stretto.planning.fitting.choose_devices", devices)


def test_slight_differences_in_free_memory_do_not_move_a_tensor_split(model_path, monkeypatch):
    def logits(*gigabytes):
        with_free_memory(monkeypatch, *gigabytes)
        with LLM(model_path, **TENSORS) as llm:
            return llm.logits(TOKENS[:60]).tobytes()

    assert logits(16, 16) == logits(15.99, 16) == logits(15, 16) == logits(16, 15) != logits(8, 16)


def test_a_tensor_split_keeps_its_shares_when_it_is_loaded_again(model_path, monkeypatch):
    with_free_memory(monkeypatch, 16, 8)
    with LLM(model_path, **TENSORS) as llm:
        expected, lost = scores(answers(llm)), llm._model.program
        with_free_memory(monkeypatch, 8, 16)
        monkeypatch.setattr(lost, "run", Mock(side_effect=ClusterError("a shard was lost")))
        assert scores(answers(llm)) == expected
        assert llm._model.program is not lost


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"target_devices": "ray:0,ray:1,ray:2"}, "3 shards and the model has 2 layers"),
        ({"target_devices": "cpu,tpu:0"}, "not 'tpu:0'"),
        ({"target_devices": "ray:0,RAY:0"}, "ray:0 twice"),
        ({"target_devices": "cpu,cpu", "target_layer_split": "1"}, "1 weights for 2"),
        ({"target_devices": "cpu,cpu", "target_layer_split": "1,0"}, "positive numbers"),
        ({"target_devices": "cpu", "device": "cpu"}, "drop --device"),
        ({"target_devices": "ray:0", "ray_address": "ray://head:1"}, "HOST:PORT"),
    ],
)
def test_mistakes(keywords, said, model_path):
    with pytest.raises(StrettoError, match=said):
        LLM(model_path, **keywords)


def test_saved_pages_belong_to_their_split(deep_path, tmp_path):
    def cached(split):
        keywords = {"target_devices": "cpu,cpu", "target_layer_split": split, "threads": 1}
        with LLM(deep_path, kv_cache_dir=tmp_path, **keywords) as llm:
            return llm.generate(TOKENS[:70], max_tokens=1).timings.cache_n

    assert [cached(split) for split in ("3,5", "5,3", "6,10")] == [0, 0, 64]
