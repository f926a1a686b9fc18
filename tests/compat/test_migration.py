"""Other servers' launch lines, profiles and variables, as `serve --dry-run` resolves them."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from stretto import StrettoError
from stretto.cli import stretto as group
from stretto.cli.serve import serve
from stretto.compat.flags import devices, values
from stretto.compat.flags.manual import manual
from stretto.compat.flags.parser import FlagParser
from stretto.compat.flags.rows import Alias, Native
from stretto.compat.flags.table import FLAGS
from tests.support.commands import refusal, stretto

PROFILE = {
    "argv": [
        *("${BIN}/llama-server", "--model", "${MODEL}", "-md", "${HEAD}", "--spec-type"),
        *("draft-mtp", "--port", "${PORT:-9000}", "-c", 512, "--jinja", "--temp", "0.5"),
    ],
    "environment": {
        "LD_PRELOAD": "${SHIM}",
        "GGML_MOE_EXPERT_PROFILE": "${ASSETS}/ranks.bin",
        "GGML_MOE_HYBRID_PROFILE_ADAPT": "occurrence",
        "GGML_MOE_HYBRID_ADMISSION": "off",
        "GGML_MOE_HYBRID_LOG": 1,
        "GGML_MOE_SOURCE_GPU_MISS_FRACTION": "0.25",
        "LLAMA_ARG_TEMPERATURE": "0.1",
    },
    "benchmark_affinity": True,
}


@pytest.fixture
def resolved(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("p.json").write_text(json.dumps({"chat": PROFILE, "bare": {"argv": ["-m", "b.gguf"]}}))
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)

    def resolve(line, gpus=0, **environment):
        with monkeypatch.context() as patch:
            patch.setattr(devices, "hardware_gpus", lambda: gpus)
            patch.setattr("stretto.cli.serve.hardware_gpus", lambda: gpus)
            for name, value in environment.items():
                patch.setenv(name, value)
            group(["serve", "--dry-run", *shlex.split(line)], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return resolve


def test_the_manual_is_the_table():
    assert (Path(__file__).parents[2] / "docs/migrating.md").read_text() == manual() + "\n"


def test_the_table_agrees_with_the_command():
    ours = FlagParser(serve.get_params(click.Context(serve))).options
    rows = [row for rows in FLAGS.values() for row in rows]
    spellings = [spelling for row in rows for spelling in row.spellings]
    assert len(spellings) == len(set(spellings))
    for row in rows:
        shared = [spelling for spelling in row.spellings if spelling in ours]
        if isinstance(row, Alias) and row.target not in row.spellings:
            assert row.target.split()[0] in ours
        if not isinstance(row, Alias) or row.target not in row.spellings:
            assert shared == row.spellings * isinstance(row, Native)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max-ctx 99 --chunk 7 --model-name x", {"ctx_size": 99, "ubatch_size": 7, "alias": "x"}),
        ("--draft d/model.safetensors --draft 5", {"model_draft": "d", "spec_draft_n_max": 5}),
        ("--ds4-expert-top-k 4 --adaptive-experts", {"expert_top_k": 4, "adaptive_experts": 0.8}),
        ("--max-tokens 5 --default-max-tokens 9", {"max_tokens": 9}),
        ("--ctx_size=64 -t3 -afoo -n -2 -np -1", {"ctx_size": 64, "threads": 3, "parallel": 8}),
        ("-c 1 --ctx-size 2 -r a -r '-- b'", {"ctx_size": 2, "stop": ["a", "-- b"]}),
        ("--no-mmap --mlock --fit", {"load_mode": "mlock", "fit": "on"}),
        ("--spec-type ngram-mod,draft-eagle3", {"spec_type": "draft-eagle3,lookup,ngram"}),
        ("--spec-type ngram-map-k4v,draft-mtp", {"spec_type": "draft-mtp,lookup"}),
        ("--reasoning-budget 0", {"think_max_tokens": 0, "reasoning": "off"}),
        ("--reasoning-budget -1", {"think_max_tokens": None, "reasoning": "auto"}),
        ("-ot '.ffn_.*_exps.=CPU'", {"n_cpu_moe": int(values.ALL_LAYERS)}),
        ("--moe-cache-cpu-share 0.75", {"moe_gpu_miss_fraction": 0.25}),
        ("--moe-hybrid off --no-webui", {"moe_gpu_miss_fraction": 1, "ui": False}),
        ("--no-cache-prompt --device none", {"cache_prompt": False, "device": "cpu"}),
    ],
)
def test_another_name_for_one_of_ours(line, expected, resolved):
    assert resolved(f"m.gguf {line}").items() >= expected.items()


def test_a_repository_and_its_file(resolved):
    assert resolved("-hf some/repo -hff sub/Name-q5_k_m.gguf")["model"] == "some/repo:Q5_K_M"


def test_flags_without_effect_change_nothing_and_are_listed(resolved):
    line = "--ds4-prefill sparse --mirostat 0 --adaptive-target -0.01"
    plain, idle = resolved("m.gguf"), resolved(f"{line} --peer-access -fa m.gguf")
    named = ["--ds4-prefill", "--mirostat", "--adaptive-target", "--peer-access", "-fa"]
    assert list(idle["without_effect"]) == named
    assert idle | {"without_effect": {}} == plain


@pytest.mark.parametrize(
    ("line", "gpus", "visible", "device"),
    [
        ("--target-device cuda:0", 0, None, "cpu"),
        ("--target-device hip:1", 2, None, "gpu:1"),
        ("-dev Vulkan0", 1, None, "gpu:0"),
        ("-dev gpu:0", 0, None, "gpu:0"),
        ("-sm none -mg 1 -ts 1,1", 2, None, "gpu:1"),
        ("-ts 0,1", 2, None, "gpu:1"),
        ("-ts 3,1 -sm row -mg 0", 0, None, "auto"),
        ("-dev CUDA0", 3, "2,1", "gpu:2"),
        ("-ngl 99", 2, "1", "gpu:1"),
        ("-ngl 99", 2, "0", "auto"),
        ("-ngl 0", 2, "1", "auto"),
        ("-ngl 99", 2, "", "cpu"),
    ],
)
def test_one_device(line, gpus, visible, device, resolved):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert resolved(f"m.gguf {line}", gpus, **environment)["device"] == device


@pytest.mark.parametrize(
    ("line", "gpus", "expected"),
    [
        (
            "--target-devices cuda:0,hip:1 --target-layer-split 1,2",
            2,
            ("gpu:0,gpu:1", "1,2", "layer"),
        ),
        (
            "--target-devices cuda:0,ray:0 --target-split-mode tensor",
            0,
            ("cpu,ray:0", None, "tensor"),
        ),
        ("-ngl 99 -ts 3,0,1,5", 3, ("gpu:0,gpu:2", "3,1", "layer")),
        ("-ngl 999 -sm row", 2, ("gpu:0,gpu:1", None, "tensor")),
        ("-dev CUDA1,CUDA0 -ts 1/2", 2, ("gpu:1,gpu:0", "1,2", "layer")),
        ("-ngl 99 -ts 1,1", 1, (None, None, "layer")),
        ("-ngl 0 -ts 1,1", 2, (None, None, "layer")),
    ],
)
def test_several_devices(line, gpus, expected, resolved):
    found = resolved(f"m.gguf {line} -devd CUDA0", gpus)
    names = ("target_devices", "target_layer_split", "target_split_mode", "draft_device")
    assert tuple(found[name] for name in names) == (*expected, "gpu:0" if gpus else "cpu")


def test_a_profile_ranks_between_the_environment_and_the_command_line(resolved):
    process = {"MODEL": "e.gguf", "HEAD": "e.gguf", "DFLASH27B_DRAFT_SWA": "64"}
    process |= {"GGML_MOE_SOURCE_GPU_MISS_FRACTION": "0.5", "DFLASH_SPLIT_FAST_ROLLBACK": "1"}
    before = dict(os.environ)
    found = resolved("--max-ctx 64 --launch p.json:chat --set HEAD=h --set ASSETS=a", **process)
    expected = {"model": "e.gguf", "model_draft": "h", "port": 9000, "ctx_size": 64}
    expected |= {"temperature": 0.5, "moe_gpu_miss_fraction": 0.25, "draft_swa": 64}
    expected |= {"moe_expert_profile": "a/ranks.bin", "moe_profile_adapt": "on"}
    assert found.items() >= (expected | {"cpu_strict": True}).items()
    idle = {"--jinja", "LD_PRELOAD", "GGML_MOE_HYBRID_LOG", "DFLASH_SPLIT_FAST_ROLLBACK"}
    assert found["without_effect"].keys() >= idle
    assert dict(os.environ) == before


def test_a_variable_is_needed_only_where_it_is_used(resolved):
    found = resolved("other.gguf --launch p.json:chat --spec-type lookup --moe-expert-profile x")
    assert (found["model"], found["model_draft"]) == ("other.gguf", None)


def test_variables_of_the_process(resolved):
    variables = {"LLAMA_ARG_MODEL": "e.gguf", "LLAMA_ARG_UBATCH": "8", "LLAMA_ARG_UI": "false"}
    variables |= {"GGML_MOE_HYBRID": "off", "GGML_MOE_HYBRID_ADMISSION": "demand"}
    found = resolved("", **variables, LLAMA_API_KEY="k")
    expected = {"model": "e.gguf", "ubatch_size": 8, "ui": False, "api_key": True}
    expected |= {"moe_gpu_miss_fraction": 1, "moe_profile_adapt": "on"}
    assert found.items() >= expected.items()
    found = resolved("m.gguf --moe-hybrid on", **variables)
    assert (found["model"], found["moe_gpu_miss_fraction"]) == ("m.gguf", 0.17)
    with pytest.raises(click.UsageError, match="GGML_MOE_HYBRID must be one of"):
        resolved("m.gguf", GGML_MOE_HYBRID="maybe")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("m --flash-atn on", "did you mean --flash-attn"),
        ("m --ngl 9", "did you mean -ngl"),
        ("m -ngll 9", "did you mean -ngl"),
        ("m --max-ctx", "--max-ctx needs a value"),
        ("m --draft --ddtree", "--draft needs a value"),
        ("m --max-ctx big", "--max-ctx takes a whole number"),
        ("m --jinja=1", "takes no value"),
        ("m --ds4-prefill fast", "exact, dense, sparse"),
        ("m --mirostat 2", "--mirostat is not supported: .*set it to 0"),
        ("m --samplers 'top_k;penalties' --repeat-penalty 2", "list penalties first"),
        ("m --control-vector a.gguf", "--control-vector is not supported"),
        ("m --lora-scaled a.gguf 0.5", "PATH:SCALE"),
        ("m --spec-draft-moe-expert-cache-size 8", "not supported"),
        ("m -ot 'blk.1[0-9].ffn_.*_exps=CPU'", "--n-cpu-moe"),
        ("m --chat-template nosuch", "chatml"),
        ("m --chat-template-kwargs [1]", "JSON object"),
        ("m --ssl-cert-file p.json", "PEM"),
        ("m -C 0", "hexadecimal"),
        ("m -ts a,b", "proportions"),
        ("m --max-ctx 8 -c 16", "--max-ctx contradicts -c"),
        ("m --fast-rollback --no-fast-rollback", "contradicts --no-fast-rollback"),
        ("m --reasoning on --reasoning-budget 0", "contradicts --reasoning-budget"),
        ("m --moe-hybrid off --moe-gpu-miss-fraction 0.2", "contradicts --moe-gpu-miss-fraction"),
        ("m --target-devices cpu,cpu -sm none", "-sm none contradicts --target-devices"),
        ("m -ngl 20 -dev CUDA0,CUDA1", "-ngl 20 contradicts -dev"),
        ("m -hf a/b", "name one model"),
        ("m --set A=1", "--set needs --launch"),
        ("--launch p.json:chat --set MODEL", "NAME=VALUE"),
        ("--launch p.json:chat --set HEAD=h", "unset ASSETS, MODEL;"),
        ("--launch p.json:chta", "did you mean 'chat'.*chat, bare"),
        ("--launch p.json", "p.json:NAME"),
        ("--launch absent.json:chat", "cannot read absent.json"),
    ],
)
def test_a_mistake_is_named(line, said, resolved):
    with pytest.raises((click.UsageError, StrettoError), match=said):
        resolved(line)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"a": ', "not valid JSON"),
        ('{"argv": []}', "should hold profiles"),
        ('{"a": {"argv": "llama-server -m m"}}', "argv should be a valid list"),
        ('{"a": {"argv": ["x", null]}}', "argv\\[1\\] should be text or a number"),
        ('{"a": {"argv": [], "environment": []}}', "environment should be an object"),
        ('{"a": {"argv": [], "benchmark_affinity": "no"}}', "affinity should be true or false"),
        ('{"a": {"argv": ["taskset", "1", "bin/llama-server"]}}', "never runs a program"),
        ('{"a": {"argv": ["x", "--launch", "q.json:a"]}}', "on the command line"),
    ],
)
def test_a_wrong_launch_file(text, said, resolved):
    Path("q.json").write_text(text, "utf-8-sig")
    with pytest.raises(StrettoError, match=said):
        resolved("--launch q.json:a")


def test_a_mistake_is_the_only_line_and_a_notice_comes_once():
    line = ("serve", "absent.gguf", "--jinja", "--jinja", "--port", 0)
    assert "does not exist" in refusal(*line)
    assert stretto(*line, "--dry-run").stderr.count("--jinja") == 1


def test_help_is_short_and_light():
    program = "from stretto.cli import main; import sys\ntry: main()\nfinally: print(*sys.modules)"
    line = [sys.executable, "-c", program, "serve", "--launch", "absent", "--help"]
    *short, modules = subprocess.check_output(line, text=True).splitlines()
    assert len(short) < 80
    assert not {"numpy", "llvmlite", "starlette", "wgpu", "jinja2"} & set(modules.split())
    named = set(" ".join(short).replace(",", " ").split())
    assert all(named & set(each.opts) for each in serve.params if isinstance(each, click.Option))
    assert "Pin each worker" in stretto("serve", "--help-all").stdout
