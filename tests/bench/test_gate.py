"""The gate: its floors, its verdict, and its servers."""

import json
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from stretto.base.errors import InputError, StrettoError
from stretto.base.settings import Settings
from stretto.bench.gate.baseline import Baseline
from stretto.bench.gate.divergence import ceilings
from stretto.bench.gate.floors import floor_of, lookup_keys, read_floors
from stretto.bench.gate.throughput import Workload, time_server
from stretto.bench.gate.variants import choose_drafter, select
from stretto.bench.gate.verdict import judge, verdict_table
from stretto.formats.model_file import open_model
from stretto.store.resolve import resolve
from tests.support.commands import command, refusal, stretto
from tests.support.tiny import FIXTURES

THRESHOLDS, FROZEN = FIXTURES / "thresholds-v1.json", FIXTURES / "gate-v1.json"


@pytest.mark.parametrize(
    ("machine", "variant", "floor"),
    [
        ("linux x64 cpu", "mtp_only", 2.5),
        ("linux x64 cpu", "qjl_tcq_forced", 1),
        ("linux x86_64 cuda", "mtp_only", 3),
        ("linux x64 cuda", "baseline_f16_kv", 4),
        ("linux arm64 cuda", "mtp_only", None),
        ("win32 x64 cpu", "mtp_only", 6),
        ("windows x86_64 rocm", "mtp_only", 7),
        ("android aarch64 cpu", "mtp_only", 8),
        ("darwin arm64 metal", "mtp_only", 9),
        ("darwin x64 metal", "mtp_only", 10),
        ("linux x64 vulkan", "turbo4_polar_kv", 0),
    ],
)
def test_the_floor_of_each_machine(machine, variant, floor):
    floors = read_floors(THRESHOLDS)
    assert floor_of(floors, lookup_keys(*machine.split()), variant)[0] == floor


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"cpu": {"default": "3"}}', 'cpu.default should be a valid number, not "3"'),
        ('{"cpu": {"mtp_only": true}}', "cpu.mtp_only"),
        ('{"cpu": {"mtp_only": NaN}}', "cpu.mtp_only"),
        ('{"cpu": 3}', "cpu should be an object"),
        (
            '{"cuda": {"mtp_onyl": 3}}',
            "in cuda: 'mtp_onyl' is not a variant; did you mean mtp_only",
        ),
        ("[]", "the top level should be an object"),
        ('{"version": 2}', "upgrade Stretto"),
        ("{", "not valid JSON"),
    ],
)
def test_a_mistake_in_the_thresholds_names_its_key(text, message, tmp_path):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_floors(tmp_path / "t.json")


def test_ceilings_and_selections():
    usual = {"turbo4_polar_kv": 0.008, "mtp_turbo4_polar": 0.008, "turbo3_polar_kv": 0.02}
    assert ceilings([]) == usual
    assert ceilings(["mtp_turbo4_polar=3", "turbo4=2", "1"]) == dict(
        zip(usual, (2, 3, 1), strict=True)
    )
    for wrong in ("turbo5=1", "turbo4", "-1", "nan"):
        with pytest.raises(InputError, match="--max-kl"):
            ceilings([wrong])
    quick = [variant.name for variant in select([], quick=True)]
    assert quick == ["baseline_f16_kv", "turbo4_polar_kv", "mtp_only"]


def verdict(name, *, earlier=FROZEN, require_all=False, **changes):
    """Of the frozen report with one row changed, against the frozen report itself."""
    report = json.loads(FROZEN.read_text())
    report["variants"] = [
        row | changes if row["name"] == name else row for row in report["variants"]
    ]
    earlier = earlier and Baseline.read(earlier, 20, 20)
    return judge(report, earlier, require_all=require_all)


def test_each_limit_fails_the_gate_only_when_it_is_passed():
    def failures(name, **changes):
        return "; ".join(verdict(name, **changes)["failures"])

    rows = {row["name"]: row for row in json.loads(FROZEN.read_text())["variants"]}
    turbo, qjl = "turbo4_polar_kv", "qjl_tcq_forced"
    speed, kl = rows[qjl]["avgTokPerSec"], rows[qjl]["klMean"]
    assert failures(qjl, thresholdTokPerSec=speed) == ""
    assert "below its floor" in failures(qjl, thresholdTokPerSec=speed + 0.01)
    assert failures(turbo, earlier=None, klMean=0.008) == ""
    assert "above its ceiling of 0.008" in failures(turbo, earlier=None, klMean=0.0081)
    assert failures(qjl, earlier=None, klMean=9.0) == ""
    assert failures(qjl, avgTokPerSec=0.81 * speed, klMean=1.19 * kl) == ""
    assert failures(qjl, avgTokPerSec=0.79 * speed).endswith("tokens a second")
    assert failures(qjl, klMean=1.21 * kl + 1e-4).endswith("KL")
    assert failures(qjl, ok=False, error="no memory") == f"{qjl} failed: no memory"
    skipped = {"ok": False, "skipped": True, "skipReason": "none"}
    assert failures(qjl, **skipped) == ""
    assert failures(qjl, require_all=True, **skipped) == f"{qjl} was skipped: none"
    shown = [line for line in verdict_table(verdict(qjl, klMean=9.0)) if "FAIL" in line]
    assert [qjl in line and f"{kl:.4f}" in line for line in shown] == [True]


def test_an_earlier_report_is_checked(tmp_path, caplog):
    path = tmp_path / "earlier.json"
    path.write_text(FROZEN.read_text().replace('"digest": "', '"digest": "0'))
    assert verdict("qjl_tcq_forced", earlier=path, klMean=9.0)["passed"]
    assert "KL is not compared" in caplog.text
    path.write_text('{"variants": []}')
    assert "nothing could be compared" in verdict("", earlier=path)["failures"][0]
    for row, message in (
        ({"name": "dflash"}, r"variants\[0\].name: 'dflash' is not a variant"),
        ({"name": "mtp_only", "avgTokPerSec": "1"}, r"variants\[0\].avgTokPerSec"),
    ):
        path.write_text(json.dumps({"variants": [row]}))
        with pytest.raises(InputError, match=message):
            Baseline.read(path, 20, 20)


def test_a_head_wins_over_a_named_drafter(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen35", tmp_path / "model")
    shutil.copy(FIXTURES / "drafters/qwen35/model-mtp.safetensors", folder)
    file = open_model(resolve(f"{folder}:BF16"))
    drafter = choose_drafter(file, Settings(model_draft=folder / "peer.gguf"))
    assert (drafter.source, drafter.spec_type, drafter.path) == ("head", "draft-mtp", file.path)


@pytest.mark.slow
def test_the_gate_on_real_servers(model_path, tmp_path):
    thresholds, path = tmp_path / "floors.json", tmp_path / "report.json"
    thresholds.write_bytes(THRESHOLDS.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ("--thresholds", thresholds, "--report", path, "--backend", "vulkan", "-md", model_path)
    flags += ("--variants", "turbo4_polar_kv,all_mtp_qjl_tcq", "--max-kl", 0, "--device", "cpu")
    flags += ("-n", 12, "-r", 2, "-t", 1, "-c", 256)
    done = stretto("gate", model_path, *flags, status=1, STRETTO_API_KEY="not for these")
    report, frozen = json.loads(path.read_text()), json.loads(FROZEN.read_text())
    turbo, qjl = report["variants"]
    assert report.keys() >= frozen.keys()
    assert qjl.keys() >= frozen["variants"][-1].keys()
    assert "--device cpu" in (arguments := " ".join(qjl["args"]))
    assert "--spec-type draft-simple --cache-type-k qjl --cache-type-v tcq3" in arguments
    assert (turbo["speculation"], qjl["speculation"]["source"]) == (None, "model-draft")
    for row in (turbo, qjl):
        speeds = [run["tokens"] / run["elapsedSec"] for run in row["runs"]]
        assert row["avgTokPerSec"] == pytest.approx(sum(speeds) / 2)
    assert 0 < turbo["klMean"] < qjl["klMean"]
    assert [each["name"] for each in report["klViolations"]] == [turbo["name"]]
    violation = {"name": qjl["name"], "backend": "vulkan", "thresholdTokPerSec": 1e9}
    assert report["thresholdViolations"] == [violation | {"avgTokPerSec": qjl["avgTokPerSec"]}]
    assert done.stdout.count("FAIL") == 2


@pytest.mark.slow
def test_a_skip_passes_unless_nothing_ran(model_path, tmp_path):
    flags = ("gate", model_path, "--report", tmp_path / "r.json", "--quick", "--no-kl", "-n", 4)
    assert "nothing ran" in stretto(*flags, "--variants", "mtp_only", status=1).stderr
    stretto(*flags, "--variants", "mtp_only,baseline_f16_kv", "-t", 1)
    skipped, ran = json.loads((tmp_path / "r.json").read_text())["variants"]
    assert (skipped["skipped"], ran["ok"], len(ran["runs"])) == (True, True, 1)
    assert "-md" in skipped["skipReason"]


def test_mistakes_show_before_a_server_starts(model_path, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    assert "1024 or more" in refusal("gate", model_path, "--text", tmp_path / "short.txt")
    assert "is an input" in refusal("gate", model_path, "--report", model_path)


@pytest.mark.slow
def test_a_server_that_fails_says_why_and_is_gone(model_path, tmp_path):
    before, load = psutil.Process().children(), Workload(1, 4, 4, 300)
    with pytest.raises(StrettoError, match=r"exit status 1: .* does not exist"):
        time_server([str(tmp_path / "absent.gguf"), "--port", "0"], load, tmp_path / "log")
    with pytest.raises(StrettoError, match=r"answered 400: .* the context holds 32"):
        time_server([str(model_path), "--port", "0", "-c", "32"], load, tmp_path / "log")
    assert psutil.Process().children() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_leaves_no_server(model_path, tmp_path):
    arguments = command("gate", model_path, "-r", 10**6, "--no-kl", "--report", tmp_path / "r.json")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as gate:
        try:
            parent = psutil.Process(gate.pid)
            while not any(map(psutil.Process.net_connections, servers := parent.children())):
                with pytest.raises(subprocess.TimeoutExpired):
                    gate.wait(0.05)
            gate.send_signal(signal.SIGINT)
            assert gate.wait(60) == 130
        finally:
            gate.kill()
    assert not any(server.is_running() for server in servers)
