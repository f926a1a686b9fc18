"""Sweeps: their grids, their reports, and what an interruption or a crash leaves."""

import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from stretto.base.errors import InputError
from stretto.base.files import read_text
from stretto.base.settings import Settings
from stretto.bench import children
from stretto.bench.peer import Peer
from stretto.bench.sweep.grid import Cell, Grid, GridModel, combinations, prepare_models, read_grid
from stretto.bench.sweep.report import open_report
from stretto.bench.sweep.runner import seconds_left
from tests.support.commands import command, refusal, stretto
from tests.support.tiny import FIXTURES

needs_scripts = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in peer is a script")


def peer_script(folder, body=""):
    path = folder / "llama-bench"
    path.write_text(
        f'#!/bin/sh\necho "$@" >> {folder}/calls\n{body}\necho \'[{{"avg_ts": 50}}]\'\n'
    )
    path.chmod(0o755)
    return path


@needs_scripts
@pytest.mark.slow
def test_a_sweep_outlives_a_crash_and_a_kill(model_path, tmp_path):
    """The peer crashes the first cell, and holds the third while the sweep is killed."""
    first_time = f"""
        [ -e {tmp_path}/again ] || case "$*" in
          *"-p 2 "*) kill -KILL $PPID; exit;;
          *"-p 4 "*) echo > {tmp_path}/reached; sleep 300;;
        esac"""
    peer_script(tmp_path, first_time)
    grid, path = tmp_path / "grid.toml", tmp_path / "out/report.json"
    keys = f"models = ['{model_path}', 'absent.gguf']\nn_prompt = [2, 3, 4]\nn_gen = 0\n"
    keys += "threads = 1\nrepetitions = 9\npeer = 'llama-bench'\n"
    grid.write_bytes(keys.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = ("sweep", grid, "-r", 1, "-o", path)
    with subprocess.Popen(command(*arguments), stderr=subprocess.DEVNULL) as sweep:
        while not (tmp_path / "reached").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                sweep.wait(0.05)
        family = psutil.Process(sweep.pid).children(recursive=True)
        sweep.kill()
    assert len(family) >= 2
    assert_ended(family)
    crashed, measured = json.loads(path.read_text())["runs"]
    assert (crashed["returncode"], crashed["parsed"]) == (-signal.SIGKILL, [])
    assert "signal 9" in crashed["stderr"]

    (tmp_path / "again").touch()
    said = stretto(*arguments, "--plot", tmp_path / "charts", status=1).stderr
    assert "1 of 6 cells are done" in said
    assert "[2/6] tiny.gguf -t 1 -b 2048 -ub 512 -p 2 -n 0; about 0:" in said
    assert "3 of 6 cells failed" in said.splitlines()[-1]
    report, frozen = json.loads(path.read_text()), json.loads(read_text(FIXTURES / "sweep-v1.json"))
    runs = report["runs"]
    assert runs[0] == measured | {"run_index": 0}
    assert [(r["params"]["n_prompt"], r["returncode"]) for r in runs] == [
        *((3, 0), (2, 0), (4, 0)),
        *((2, 1), (3, 1), (4, 1)),
    ]
    assert f"{tmp_path}/absent.gguf' does not exist" in runs[-1]["stderr"]
    (result,) = runs[1]["parsed"]
    assert (result["n_prompt"], result["peer_samples_ts"]) == (2, [50])
    assert json.loads(runs[1]["stdout"]) == [result]
    for now, then in ((report, frozen), (report["system"], frozen["system"])):
        assert now.keys() >= then.keys()
    assert runs[1].keys() >= frozen["runs"][0].keys()
    assert runs[1]["params"].keys() >= frozen["runs"][0]["params"].keys()
    assert sorted(report["plots"]) == sorted(map(str, (tmp_path / "charts").iterdir()))
    assert len(report["plots"]) == 4


def assert_ended(processes):
    """An orphan stays a zombie where the first process reaps none."""
    for _ in range(600):
        processes = psutil.wait_procs(processes, 0.1)[1]
        if all(is_zombie(process) for process in processes):
            return
    pytest.fail(f"still running: {processes}")


def is_zombie(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_that_takes_too_long_is_stopped(model_path):
    done = children.run(["serve", str(model_path), "--port", "0"], timeout=0.01)
    assert done.returncode != 0
    assert children.last_line(done.stderr) == "stopped after 0.01 s; raise --timeout"


def test_a_grid_of_version_1():
    path = FIXTURES / "grid-v1.toml"
    grid = Grid(**read_grid(path))
    assert grid.model_fields_set == set(Grid.model_fields)
    assert [(each.path, each.repo) for each in prepare_models(grid)] == [
        (str(FIXTURES / "tiny-Q4_0.gguf"), None),
        (str(FIXTURES / "tiny-Q8_0.gguf"), None),
        ("owner/repo:Q4_0", "owner/repo"),
        ("owner/repo:Q8_0", "owner/repo"),
    ]
    cells = {(c["threads"], c["ubatch_size"], c["n_depth"], c["n_gen"]) for c in combinations(grid)}
    assert cells == {
        (t, u, d, n) for t in (1, 2) for u in (16, 32) for d in (0, 32) for n in (0, 4)
    }


def test_each_cell_is_run_once(model_path):
    folder = model_path.parent / "source"
    grid = Grid(models=[str(model_path), str(folder), f"{folder}:F16"], quants=["Q4_0", "f16"])
    assert [each.quant for each in prepare_models(grid)] == ["Q8_0", "Q4_0", "F16"]
    grid = Grid(threads=[-1, Settings().placement.workers], n_prompt=[0, 8, 8], n_gen=[0])
    assert [cell["n_prompt"] for cell in combinations(grid)] == [8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads = [1, 'two']", r'threads\[1\] should be a valid integer, not "two"'),
        ("n_gen = true", "n_gen"),
        ("n_prompt = -1", "n_prompt"),
        ("batch_size = []", "batch_size"),
        ("batch_size = 0", "batch_size must be"),
        ("repetitions = 2026-01-01", "repetitions"),
        ("cache_type_k = 'q1'", "cache_type_k"),
        ("thread = 1", "'thread' is not a key of a sweep; did you mean threads?"),
        ("quants = 'a'\nquantizations = 'b'", "quantizations sets quants a second time"),
        ("version = 2", "upgrade Stretto"),
        ("threads = [", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_grid_names_its_key(text, message, tmp_path):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        combinations(Grid(**read_grid(tmp_path / "grid.toml")))


def test_another_file_is_never_overwritten(model_path, tmp_path):
    foreign = tmp_path / "foreign.json"
    foreign.write_text('{"bench_binary": "llama-bench", "runs": []}')
    assert "is not a report of" in refusal("sweep", model_path, "-o", foreign, "--fresh")
    assert "llama-bench" in foreign.read_text()


def test_a_report_resumes_only_under_its_own_conditions(monkeypatch):
    path = FIXTURES / "sweep-v1.json"
    frozen = json.loads(read_text(path))
    settings = frozen["settings"]
    monkeypatch.setattr("stretto.__version__", frozen["bench_binary"].partition("-")[2])
    with pytest.raises(InputError, match="cpu_name 'Example CPU'"):
        open_report(path, settings, fresh=False)
    monkeypatch.setattr("stretto.bench.sweep.report.describe_system", lambda: frozen["system"])
    assert open_report(path, settings, fresh=False)["runs"] == frozen["runs"][:2]
    with pytest.raises(InputError, match="repetitions 1, not 3"):
        open_report(path, settings | {"repetitions": 3}, fresh=False)
    assert open_report(path, settings | {"repetitions": 3}, fresh=True)["runs"] == []


def test_the_estimate_follows_measured_cells_and_the_size_of_a_model():
    (flags,) = combinations(Grid(threads=[1]))
    small, large = (Cell(GridModel("", None, None, size), flags) for size in (10**9, 10**10))
    assert seconds_left([], [small]) is None
    assert seconds_left([(small, 7)], [small, small]) == pytest.approx(14)
    assert seconds_left([(small, 7)], [large]) == pytest.approx(70, rel=0.1)


@needs_scripts
@pytest.mark.parametrize(
    ("ours", "more", "theirs"),
    [
        (("f16", "f16"), [], "-ctk f16 -ctv f16 -r 1 -o json"),
        (("q8_0", "f16"), [], "-ctk q8_0 -ctv f16 -r 1 -o json -fa 1"),
        (("qjl", "tcq3"), ["-fa", "on"], "-ctk q4_0 -ctv q4_0 -r 1 -o json -fa on"),
    ],
)
def test_a_peer_gets_cache_types_that_it_knows(ours, more, theirs, tmp_path):
    settings = Settings(cache_type_k=ours[0], cache_type_v=ours[1])
    file, plan = SimpleNamespace(path="m"), SimpleNamespace(threads=1, gpu=None)
    model = SimpleNamespace(settings=settings, file=file, plan=plan)
    Peer(str(peer_script(tmp_path)), more).tokens_per_second(model, 8, 0, 0)
    assert (tmp_path / "calls").read_text().endswith(f"{theirs}\n")


@needs_scripts
@pytest.mark.slow
def test_the_table_of_bench_names_both_caches(model_path, tmp_path):
    flags = ("-p", 2, "-n", 0, "-r", 1, "-ctk", "f16,turbo4", "--peer", peer_script(tmp_path))
    lines = stretto("bench", model_path, *flags).stdout.splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    shown = [(row[heading.index("type")], row[heading.index("peer type")]) for row in rows]
    assert shown == [("f16", "f16"), ("turbo4/f16", "q4_0/f16")]


@needs_scripts
@pytest.mark.parametrize(
    ("refused", "asked"), [("-d", "-n 0 .* -gp 64,8"), ("-gp", "-n 8 .* -d 64")]
)
def test_a_peer_gets_the_depth_in_its_own_spelling(refused, asked, tmp_path):
    file, plan = SimpleNamespace(path="m"), SimpleNamespace(threads=1, gpu=None)
    model = SimpleNamespace(settings=Settings(), file=file, plan=plan)
    script = peer_script(
        tmp_path, f'case "$*" in *" {refused} "*) echo "-gp <pp,tg>"; exit 1;; esac'
    )
    Peer(str(script)).tokens_per_second(model, 0, 8, 64)
    assert re.search(f"{asked}$", (tmp_path / "calls").read_text())
