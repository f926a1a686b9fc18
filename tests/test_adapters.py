"""LoRA adapters, from their files to the answers of the Python API and the server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import gguf
import httpx
import numpy as np
import pytest
from click.testing import CliRunner

from stretto import LLM, StrettoError
from stretto.backends.reference import ReferenceProgram
from stretto.base.lora import AdapterChoice, AdapterSettings
from stretto.cli.convert import convert as convert_command
from stretto.formats.model_file import open_model
from stretto.graph.adapters import AdapterScales, LowRankLinear, Shrink
from stretto.graph.ops import Input
from stretto.graph.program import Graph
from stretto.models import build_graph
from stretto.server.catalog import Catalog, Offer
from stretto.store.adapters import with_adapters
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert import convert
from tests.support import gpus, tiny
from tests.support.adapters import tensors_of, write_adapter, write_merged
from tests.support.numerics import ULP, normal
from tests.support.ollama import add_model
from tests.support.programs import limits_for, run, run_both, span
from tests.support.serving import server

TOKENS = np.random.default_rng(1).integers(3, 250, 100).tolist()
SMALL = {"threads": 2, "ctx_size": 1024}
ASKED = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}


def converted(checkpoint, path, type="F32"):
    convert(Checkpoint.in_folder(checkpoint), path, type)
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model with two adapters. "law" has rsLoRA, and ranks and alphas that differ by module."""
    folder = tmp_path_factory.mktemp("adapters")
    source = tiny.write_checkpoint(folder / "source")
    law = write_adapter(
        folder / "law",
        source,
        targets=("_proj", "lm_head"),
        ranks={"layers.1.self_attn.q_proj": 9, "down_proj": 1},
        alpha_pattern={"v_proj": 2},
        lora_alpha=4,
        use_rslora=True,
    )
    gains = {"layers.1.self_attn.q_proj": 4 / 3, "down_proj": 4, "v_proj": 1, "": 2}
    law = {
        m: each * next(g for end, g in gains.items() if m.endswith(end)) for m, each in law.items()
    }
    code = write_adapter(folder / "code", source, seed=1, targets=("q_proj", "v_proj"))
    both = {module: change + code.get(module, 0) * 2 * -0.5 for module, change in law.items()}
    return SimpleNamespace(
        folder=folder,
        source=source,
        law=folder / "law",
        code=folder / "code",
        f32=converted(source, folder / "f32.gguf"),
        q8=converted(source, folder / "q8.gguf", "Q8_0"),
        # with "law" at a scale of 1 and "code" at -0.5
        merged=converted(write_merged(folder / "merged", source, both), folder / "merged.gguf"),
    )


def logits_of(model, **keywords):
    with LLM(model, **SMALL | keywords) as llm:
        return llm.logits(TOKENS)


def reference_logits(path, *adapters, for_gpu=False):
    file = with_adapters(open_model(path), [AdapterChoice(str(each)) for each, _ in adapters])
    graph = build_graph(file, 64, for_gpu=for_gpu)
    limits = limits_for(graph, 64)
    rows = replace(span(limits, TOKENS[:20]), adapter_scales=[scale for _, scale in adapters])
    return run(ReferenceProgram(graph, limits), [([rows],)])[0]["logits"]


def assert_alike(actual, expected, base):
    """The adapter is rounded to f16, and so is the KV cache. It must move the logits far more."""
    tolerance = 8 * 2.0**-11 * abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
    assert abs(base - expected).max() > 10 * tolerance


def run_convert(*arguments):
    result = CliRunner().invoke(convert_command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_the_kernels_at_awkward_sizes(target, rng, tmp_path):
    def matrix(rows, columns):
        return tiny.random_tensor(tmp_path, rng, "F16", rows, columns)[0]

    x = Input(77)
    shrunk = Shrink(x, AdapterScales((0, 1)), matrix(16, 77), owners=(1, 0, 0, 1))
    graph = Graph({"y": LowRankLinear(x, matrix(45, 77), shrunk, 4, matrix(45, 12))}, {"x": x})
    limits = limits_for(graph, 40)
    scales = [(1, 0), (), (0.5, -2), (0, 1)]
    step = [replace(span(limits, [0] * 9), adapter_scales=each) for each in scales]
    ((actual, expected),) = run_both(graph, limits, target, [(step, {"x": normal(rng, 36, 77)})])
    np.testing.assert_allclose(actual["y"], expected["y"], atol=8 * ULP * abs(expected["y"]).max())


@pytest.mark.parametrize(
    "split",
    [
        {},
        {"target_devices": "cpu,cpu", "target_split_mode": "tensor"},
        {"target_devices": "cpu,cpu"},
    ],
    ids=["whole", "tensor", "layer"],
)
def test_adapters_give_the_logits_of_the_merged_model(made, split):
    actual = logits_of(made.f32, lora=made.law, lora_scaled={made.code: -0.5}, **split)
    assert_alike(actual, logits_of(made.merged), logits_of(made.f32))


def test_the_form_for_gpus_has_the_same_logits(made):
    actual = reference_logits(made.f32, (made.law, 1), (made.code, -0.5), for_gpu=True)
    assert_alike(actual, reference_logits(made.merged), reference_logits(made.f32))


@pytest.mark.gpu
def test_a_gpu_decodes_each_row_with_its_own_adapter(made):
    gpus.adapter()
    asked = [[{"id": 0, "scale": scale}] for scale in (0, 3)]
    tokens = {}
    for device in ("cpu", "gpu"):
        with LLM(made.f32, lora=made.code, device=device, spec_type="none", ctx_size=64) as llm:
            assert bool(llm._model.plan.gpu) == (device == "gpu")
            tokens[device] = [llm.generate(TOKENS[:4], lora=each, **ASKED).tokens for each in asked]
    assert tokens["gpu"] == tokens["cpu"]
    assert tokens["cpu"][0] != tokens["cpu"][1]


# Those whose conversion renames, reorders, scales, splits or stacks an adapted matrix.
FAMILIES = ["gemma2-scaled", "gpt2", "phi3", "qwen35", "qwen3next", "granite4", "granite-hybrid"]
FAMILIES += ["granitemoe-shared", "nemotron-h", "nemotron-h-moe", "deepseek2", "gemma3-multimodal"]
MATRICES = (
    "proj",
    "_proj_with_mqa",
    "fc1",
    "fc2",
    "dense",
    "_linear",
    ".w1",
    ".w2",
    ".w3",
    "c_attn",
    "c_fc",
)
MATRICES += ("_qkv", "_qkvz", "proj_z", "proj_a", "proj_b", "proj_ba")


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_follows_each_familys_conversion(name, tmp_path):
    source = tiny.FIXTURES / name
    prefixes = (
        "mtp.",
        "visual.",
        "vision_",
        "audio_",
        "embed_vision",
        "multi_modal",
        "kv_b_proj",
        "o_a_proj",
    )
    modules = [each.removesuffix(".weight") for each in Checkpoint.in_folder(source).tensors()]
    targets = tuple(
        m for m in modules if m.endswith(MATRICES) and not any(p in m for p in prefixes)
    )
    products = write_adapter(tmp_path / "a", source, targets=targets, fan_in_fan_out=name == "gpt2")
    merged = write_merged(tmp_path / "m", source, {m: 2 * each for m, each in products.items()})
    base = converted(source, tmp_path / "base.gguf")
    expected = reference_logits(converted(merged, tmp_path / "merged.gguf"))
    for path in (base, *source.glob("peer.gguf")):  # llama.cpp's converter may stack matrices.
        assert_alike(reference_logits(path, (tmp_path / "a", 1)), expected, reference_logits(base))


def test_a_file_that_may_order_its_heads_differently_is_refused(tmp_path):
    source = tiny.FIXTURES / "nemotron-h"
    write_adapter(tmp_path / "a", source, targets=("q_proj",))
    unmarked = {"nemotron_h_moe.rope.scaling.finetuned": None}
    with pytest.raises(StrettoError, match="how its queries and keys are ordered"):
        LLM(
            tiny.rewrite(source / "peer.gguf", tmp_path / "old.gguf", unmarked), lora=tmp_path / "a"
        )


def test_an_adapted_router_works_with_the_expert_cache(tmp_path):
    source = tiny.FIXTURES / "qwen3moe"
    write_adapter(tmp_path / "a", source, targets=("mlp.gate",))
    path = source / "peer.gguf"
    cached = logits_of(path, lora=tmp_path / "a", moe_expert_cache_size=3)
    assert cached.tobytes() == logits_of(path, lora=tmp_path / "a").tobytes()
    graph = build_graph(with_adapters(open_model(path), [AdapterChoice(str(tmp_path / "a"))]), 64)
    first, second = (op.route for op in graph.mixtures[:2])
    assert isinstance(second.router, LowRankLinear)
    assert second.router.weight in [
        getattr(op, "weight", None) for op in second.forecast(first)[1:]
    ]


def test_an_adapter_that_is_named_as_a_model_says_so(made, tmp_path):
    for path in (made.law, write_gguf_adapter(tmp_path / "a.gguf", factors("blk.0.attn_q.weight"))):
        with pytest.raises(StrettoError, match="name it with --lora"):
            LLM(path)


@pytest.mark.parametrize("source", ["source", "f32"])
def test_convert_merges(made, source, tmp_path):
    out = tmp_path / "out.gguf"
    flags = ("--lora", made.law, "--lora-scaled", f"{made.code}:-0.5")
    run_convert(getattr(made, source), "-o", out, "--type", "F32", *flags)
    actual, expected = (open_model(path).tensors for path in (out, made.merged))
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name].values(), tensor.values(), atol=1e-6)


def test_a_tied_head_is_adapted_and_the_embeddings_are_not(made, tmp_path):
    tied = tiny.rewrite(made.f32, tmp_path / "tied.gguf", tensors={"output.weight": None})
    write_adapter(tmp_path / "head", made.source, targets=("lm_head",))
    run_convert(tied, "-o", tmp_path / "out.gguf", "--type", "F32", "--lora", tmp_path / "head")
    actual = reference_logits(tied, (tmp_path / "head", 1))
    assert_alike(actual, reference_logits(tmp_path / "out.gguf"), reference_logits(tied))


def test_the_copy_of_the_head_that_peft_saves_must_be_the_models(made, tmp_path):
    head = tensors_of(made.source)["lm_head.weight"]

    def apply(name, copy):
        more = {"base_model.model.lm_head.base_layer.weight": copy}
        write_adapter(tmp_path / name, made.source, targets=("lm_head",), more=more)
        with_adapters(open_model(made.q8), [AdapterChoice(str(tmp_path / name))])

    apply("same", head)
    for name, copy in {
        "longer": head[[*range(len(head)), 0]],
        "changed": head[[*range(len(head) - 1), 0]],
    }.items():
        with pytest.raises(StrettoError, match="changes the LM head"):
            apply(name, copy)


def test_an_ollama_model_brings_its_adapter(made, tmp_path, monkeypatch):
    run_convert(made.law, "-o", tmp_path / "law.gguf")
    add_model(tmp_path, "lawyer/latest", made.q8, adapter=(tmp_path / "law.gguf").read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    with LLM("lawyer", lora_scaled={made.code: 0.5}, **SMALL) as llm:
        _, adapter = llm._model.file.adapters
        assert llm._model.adapters.defaults == (0.5, 1)
    assert adapter.path.read_bytes() == (tmp_path / "law.gguf").read_bytes()


def test_no_two_adapters_have_one_name():
    settings = AdapterSettings().changed({"lora": ["a/law", "law-2", "b/Law.gguf", "c/law"]})
    assert settings.adapter_names == ["law", "law-2", "Law-2-2", "law-3"]


@pytest.mark.parametrize("base", [None, "q8"])
def test_a_converted_adapter_has_the_same_bits(made, base, tmp_path):
    run_convert(made.law, "-o", tmp_path / "law.gguf", *(("--base", made.q8) if base else ()))
    actual = reference_logits(made.q8, (tmp_path / "law.gguf", 1))
    assert actual.tobytes() == reference_logits(made.q8, (made.law, 1)).tobytes()


def write_gguf_adapter(path, tensors, architecture="llama", **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | keys).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def factors(name, outputs=64, rank=2, value=0.1):
    a, b = np.full((rank, 64), 0.25, "f4"), np.full((outputs, rank), value, "f4")
    return {f"{name}.lora_a": a, f"{name}.lora_b": b}


def test_the_alpha_of_a_gguf_adapter_is_divided_by_each_rank(made, tmp_path):
    tensors = factors("blk.0.attn_q.weight") | factors("blk.1.attn_q.weight", rank=8)
    path = write_gguf_adapter(tmp_path / "a.gguf", tensors, **{"adapter.lora.alpha": 4.0})
    (adapter,) = with_adapters(open_model(made.q8), [AdapterChoice(str(path))]).adapters
    assert [update.gain for update in adapter.updates.values()] == [2, 0.5]


def test_an_answer_has_the_same_bits_alone_batched_drafted_and_cached(made):
    def answer(llm, lora, **options):
        return llm.generate(TOKENS, lora=lora, **ASKED, **options).logprobs

    alone = []
    for keywords in ({}, {"lora": made.law}, {"lora_scaled": f"{made.code}:0.5"}):
        with LLM(made.q8, threads=1, ctx_size=1024, spec_type="none", **keywords) as llm:
            alone.append(answer(llm, None))
    assert len({tuple(each.logprob for each in logprobs) for logprobs in alone}) == 3

    asked = [None, "law", [{"id": 0, "scale": 0.5}]]
    more = {"lora_init_without_apply": True, "ubatch_size": 48, "model_draft": made.q8}
    with (
        LLM(made.q8, lora=[made.code, made.law], verify_width=4, **SMALL, **more) as llm,
        ThreadPoolExecutor(6) as clients,
    ):
        for _ in range(2):
            assert list(clients.map(lambda lora: answer(llm, lora), asked * 2)) == alone * 2
        assert llm.generate(TOKENS, lora="law", **ASKED).timings.draft_n > 0


def test_saved_pages_belong_to_the_adapters_weights_and_scale(made, tmp_path):
    def cached(**keywords):
        with LLM(made.q8, kv_cache_dir=tmp_path / "kv", **SMALL, **keywords) as llm:
            return llm.generate(TOKENS, max_tokens=1).timings.cache_n

    write_adapter(tmp_path / "code", made.source, seed=2, targets=("q_proj", "v_proj"))
    first = [{}, {"lora": made.code}, {"lora": tmp_path / "code"}, {"lora_scaled": {made.code: 2}}]
    assert [cached(**keywords) for keywords in first] == [0, 0, 0, 0]
    assert cached(lora_scaled={made.law: 0, made.code: 1}) == 96
    assert cached(lora=made.law, lora_init_without_apply=True) == 96


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
ONES = np.ones((4, 64), "f4")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"more": {f"{Q_PROJ}.lora_magnitude_vector": ONES[0]}}, "uses DoRA"),
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"bias": "all"}, "trained biases"),
        ({"modules_to_save": ["embed_tokens"]}, "modules_to_save"),
        ({"more": {"base_model.model.model.embed_tokens.lora_embedding_A": ONES}}, "embeddings"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"use_novelty": True}, "sets use_novelty"),
        ({"r": 8}, "whose rank is 4"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"more": {f"{Q_PROJ}.lora_B.weight": None}}, "only one of lora_A and lora_B"),
        ({"more": {f"{Q_PROJ}.lora_A.weight": ONES * np.nan}}, "q_proj.lora_A.weight has values"),
        ({"more": {f"{Q_PROJ}.lora_A.weight": ONES[:3]}}, "do not fit together"),
        (
            {"more": {"visual.fc.lora_A.weight": ONES, "visual.fc.lora_B.weight": ONES.T.copy()}},
            "non-text module visual.fc",
        ),
    ],
)
def test_a_peft_adapter_that_cannot_be_applied_whole_is_refused(made, changes, cause, tmp_path):
    write_adapter(tmp_path / "bad", made.source, **changes)
    with pytest.raises(StrettoError, match=cause):
        LLM(made.q8, lora=tmp_path / "bad")


@pytest.mark.parametrize(
    "sizes",
    [{"hidden_size": 32}, {"hidden_size": 72}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}],
)
def test_an_adapter_for_another_model_is_refused(made, sizes, tmp_path):
    write_adapter(tmp_path / "other", tiny.write_checkpoint(tmp_path / "source", **sizes))
    with pytest.raises(StrettoError, match="an adapter for another model"):
        LLM(made.q8, lora=tmp_path / "other")
    with pytest.raises(StrettoError, match="an adapter for another model"):
        run_convert(made.source, "-o", tmp_path / "out.gguf", "--lora", tmp_path / "other")
    assert not list(tmp_path.glob("*.gguf*"))


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        (factors("blk.0.attn_q.weight"), {"architecture": "qwen2"}, "'qwen2', not 'llama'"),
        (factors("blk.0.attn_q.weight"), {"general.type": "model"}, "no adapter"),
        (factors("blk.0.attn_q.weight"), {"adapter.alora.invocation_tokens": [1]}, "aLoRA"),
        (factors("token_embd.weight"), {}, "changes the embeddings"),
        (factors("blk.0.attn_norm.weight", outputs=1), {}, "does not read in a plain matmul"),
        (factors("blk.0.attn_k.weight"), {}, "has the shape"),
        ({"blk.0.attn_norm.weight": ONES[0]}, {}, "replaces the tensor blk.0.attn_norm.weight"),
    ],
)
def test_a_gguf_adapter_that_cannot_be_applied_is_refused(made, tensors, keys, cause, tmp_path):
    with pytest.raises(StrettoError, match=cause):
        LLM(made.q8, lora=write_gguf_adapter(tmp_path / "bad.gguf", tensors, **keys))


def test_the_server_chooses_adapters_by_name_by_id_and_by_default(made):
    flags = ("--lora-scaled", f"{made.code}:0.5", "--lora", made.law, "-c", 1024, "-t", 2)
    with (
        server(made.q8, *flags) as process,
        httpx.Client(base_url=process.url, timeout=120) as client,
    ):

        def complete(**fields):
            body = {"prompt": TOKENS, "max_tokens": 1, "temperature": 0, "logprobs": 1} | fields
            return client.post("/v1/completions", json=body).json()

        def score(**fields):
            return complete(**fields)["choices"][0]["logprobs"]["token_logprobs"][0]

        listed = client.get("/lora-adapters").json()
        assert [(a["id"], a["name"], a["scale"]) for a in listed] == [
            (0, "code", 0.5),
            (1, "law", 1),
        ]
        models = client.get("/v1/models").json()["data"]
        assert [(m["id"], m.get("parent")) for m in models] == [
            ("q8.gguf", None),
            ("code", "q8.gguf"),
            ("law", "q8.gguf"),
        ]

        both, law, code = score(), score(model="law"), score(model="code")
        assert len({both, law, code, score(lora=[{"id": 0, "scale": 0}])}) == 4
        assert (score(lora=listed), score(lora=[]), score(lora="law")) == (both, both, law)
        assert score(lora=[{"id": 0, "scale": 0.5}]) == code
        assert complete(model="law")["model"] == "law"

        assert client.post("/lora-adapters", json=[{"id": 1, "scale": 1}]).json() == {
            "success": True
        }
        for wrong in ([{"id": 2, "scale": 1}], [{"id": 0}], [{"id": 0, "scale": 1e9}], {}):
            assert client.post("/lora-adapters", json=wrong).status_code == 400
        assert score() == law
        assert "0 (code), 1 (law)" in complete(lora="tax")["error"]["message"]
        assert complete(model="law", lora="code")["error"]["param"] == "lora"


def test_only_adapters_that_a_name_can_choose_are_listed(tmp_path):
    adapters = {"a": ["law", "code", "b"], "b": ["law"]}
    catalog = Catalog(
        [Offer(name, name, tmp_path, {"lora": own}) for name, own in adapters.items()]
    )
    listed = [(offer.name, adapter) for offer, adapter in catalog.menu()]
    assert listed == [("a", None), ("a", "code"), ("b", None)]


@pytest.mark.slow
def test_a_preset_gives_one_of_several_models_an_adapter(made, tmp_path):
    (tmp_path / "models.ini").write_text(f"[q8]\nlora = {made.law}\n")
    flags = ("--models-preset", tmp_path / "models.ini", "-c", 1024, "-t", 2)
    with (
        server(made.q8, made.f32, *flags) as process,
        httpx.Client(base_url=process.url, timeout=120) as client,
    ):
        body = {"model": "law", "prompt": "a", "stream": False, "options": {"num_predict": 1}}
        assert client.post("/api/generate", json=body).json()["model"] == "law"
        assert client.post("/models/unload", json={"model": "law"}).status_code == 404
        client.post("/lora-adapters?model=q8", json=[{"id": 0, "scale": 0.25}])
        client.post("/models/unload", json={"model": "q8"})
        assert client.get("/lora-adapters?model=q8").json()[0]["scale"] == 0.25
