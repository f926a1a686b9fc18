"""The commands, each in a process of its own."""

import csv
import json
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import tiny
from tests.support.commands import refusal, stretto

LETTERS = [word for token in range(100, 108) for word in ("-l", f"{token}+50")]  # "a" to "h"
OPTIONS = {"logit_bias": dict.fromkeys(range(100, 108), 50), "max_tokens": 12, "seed": 3}


def test_help_imports_nothing_heavy():
    code = "import sys, stretto.cli; print({'numpy', 'llvmlite', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_run_prints_only_the_answer(model_path, llm):
    flags = (*LETTERS, "-n", 12, "--seed", 3, "--device", "cpu", "--spec-type", "none")
    done = stretto("run", model_path, "Sum up:", *flags, input="\ufeffa\r\nb")
    expected = llm.chat([{"role": "user", "content": "Sum up:\n\na\nb"}], **OPTIONS)
    assert done.stdout == expected.text + "\n"
    assert "tok/s" in done.stderr
    raw = stretto("run", "-m", model_path, "--raw", *flags, input="Once")
    assert raw.stdout == llm.generate("Once", **OPTIONS).text + "\n"


def test_run_names_its_default_model():
    said = stretto("run", "Why is that?", "--offline", status=1).stderr
    assert "using HuggingFaceTB/SmolLM2-360M-Instruct" in said


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("run", "absent.gguf", "Hi"), 1, "absent.gguf' does not exist"),
        (("run", "MODEL"), 1, "no prompt"),
        (("run", "MODEL", "word " * 40, "-c", 64), 1, "the context holds 64"),
        (("run", "MODEL", "Hi", "--device", "tpu"), 1, "device must be auto, cpu, gpu"),
        (("run", "MODEL", "Hi", "--temp", "hot"), 2, "--temp"),
        (("run", "MODEL", "Hi", "--bogus"), 2, "--bogus"),
        (("serve", "MODEL", "-m", "MODEL"), 2, "name one model"),
        (("rm", "some/model"), 1, "not in the cache"),
        (("bench", "-m", "MODEL", "--peer", "absent"), 1, "not a program"),
        (("bench", "-m", "MODEL", "-p", "1,x"), 2, "'x'"),
    ],
)
def test_a_mistake_earns_one_line(arguments, status, message, model_path):
    assert message in refusal(
        *(model_path if a == "MODEL" else a for a in arguments), status=status
    )


def test_verbose_shows_a_traceback():
    assert "Traceback" in stretto("inspect", "absent.gguf", "--verbose", status=1).stderr


def test_a_port_in_use(model_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in refusal("serve", model_path, "--port", port)


def test_dry_run_and_inspect(model_path):
    resolved = json.loads(
        stretto("serve", "-m", model_path, "-t", 3, "--temp", 0, "--dry-run").stdout
    )
    assert (resolved["threads"], resolved["temperature"], resolved["port"]) == (3, 0, 8080)
    facts = json.loads(stretto("inspect", model_path, "--json", "-c", 64).stdout)
    assert (facts["architecture"], facts["layers"], facts["ctx_size"]) == ("llama", 2, 64)
    assert facts["tool_calls"].startswith("generic (JSON): <tool_call>")
    assert "Q8_0" in stretto("inspect", model_path).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in peer is a script")
def test_bench_runs_a_grid_beside_a_peer(model_path, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\necho \'[{{"avg_ts": 50}}]\'\n')
    peer.chmod(0o755)
    grid = ("-p", "8,40", "-n", 4, "-d", "0,64", "-t", 1, "-r", 2)
    results = json.loads(
        stretto("bench", "-m", model_path, *grid, "-o", "json", "--peer", peer).stdout
    )
    cells = [(r["n_prompt"], r["n_gen"], r["n_depth"]) for r in results]
    assert cells == [(*size, depth) for depth in (0, 64) for size in ((8, 0), (40, 0), (0, 4))]
    for result in results:
        assert result["ratio"] == pytest.approx(np.median(result["samples_ts"]) / 50)
        assert result["avg_ts"] == pytest.approx(np.mean(result["samples_ts"]))
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 12
    assert calls[-1].startswith(f"-m {model_path} -p 0 -n 4 -t 1 ")


def test_bench_as_a_table(model_path):
    flags = ("bench", "-m", model_path, "-p", 4, "-n", 2, "-r", 1)
    assert [
        r["test"] for r in csv.DictReader(stretto(*flags, "-o", "csv").stdout.splitlines())
    ] == ["pp4", "tg2"]
    *_, reading, writing = stretto(*flags).stdout.splitlines()
    assert "GOPS" in reading
    assert "GB/s" in writing


def test_quality_follows_the_definitions(model_path, llm, tmp_path):
    from stretto import LLM

    text = "It was the best of lines,\nit was the worst. " * 3
    (tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    other = tiny.write_model(tmp_path, "Q4_0")
    flags = ("--text", tmp_path / "text.txt", "-c", 32, "--chunks", 2, "--json")
    report = json.loads(stretto("quality", other, "--against", model_path, *flags).stdout)
    chunks = np.reshape(llm.tokenize(text)[:64], (2, 32))
    with LLM(other) as coarse:
        q, p = (
            np.concatenate([m.logits(c)[16:31] for c in chunks]).astype("f8") for m in (coarse, llm)
        )
    q, p = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (q, p))
    assert report["perplexity"] == pytest.approx(
        np.exp(-q[range(30), chunks[:, 17:].ravel()].mean())
    )
    assert report["kl_mean"] == pytest.approx((np.exp(p) * (p - q)).sum(axis=1).mean())
    assert report["top1"] == (p.argmax(axis=1) == q.argmax(axis=1)).mean()


def test_bench_profiles_each_op(model_path):
    arguments = "bench", "-m", model_path, "-p", 40, "-n", 8, "-r", 1, "--profile"
    reading, writing = json.loads(stretto(*arguments, "-o", "json").stdout)
    for result, limited in ((reading, {"Linear"}), (writing, {"Linear", "Attention"})):
        rows = {row["op"]: row for row in result["profile"]}
        assert {name for name, row in rows.items() if row["limit_ms"]} == limited
        assert (rows["Linear"]["jobs"], rows["Attention"]["jobs"]) == (2 * 6 + 1, 2)
        assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert "excludes" in refusal(*arguments, "-o", "csv", status=2)
