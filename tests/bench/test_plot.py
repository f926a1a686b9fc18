"""What the charts show, read back from their figures."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from stretto.base.errors import InputError
from stretto.bench.sweep.charts import draw, figures
from stretto.bench.sweep.points import against, points_of
from stretto.bench.sweep.report import read_runs
from tests.support.commands import stretto
from tests.support.tiny import FIXTURES


def result(speed, model="a.gguf", **changes):
    sizes = {"n_threads": 1, "n_batch": 64, "n_ubatch": 32, "n_prompt": 0, "n_gen": 8}
    return {"model_filename": model, "avg_ts": speed} | sizes | changes


def points_in(document):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "r.json")
        path.write_text(json.dumps(document))
        return points_of(read_runs(path), path.name)


def points(*results):
    """From a report as llama-bench's sweeps have it: without a version."""
    runs = [{"returncode": 0, "parsed": [each]} for each in results]
    return points_in({"_comment": 1, "runs": [*runs, {"returncode": 1, "parsed": None}]})


def lines(panel):
    return {line.get_label(): list(line.get_ydata()) for line in panel.lines}


def test_lines_are_medians_that_keep_tests_depths_and_threads_apart():
    charts = dict(
        figures(
            points(
                *(result(speed) for speed in (9, 10, 90)),
                result(20, n_threads=2),
                result(30, n_threads=2, n_batch=128),
                result(4, n_depth=512),
                result(500, n_prompt=8, n_gen=0),
            )
        )
    )
    assert list(charts) == ["throughput_vs_threads", "throughput_vs_batch", "latency_vs_threads"]
    prefill, decode = charts["throughput_vs_threads"].axes
    assert lines(prefill) == {"a, depth 0": [500]}
    assert lines(decode) == {"a, depth 0": [10, 25], "a, depth 512": [4]}
    assert lines(charts["latency_vs_threads"].axes[1])["a, depth 0"] == [100, 40]
    by_batch, by_micro_batch = charts["throughput_vs_batch"].axes
    assert lines(by_batch)["a, depth 0"] == [20, 30]
    assert lines(by_micro_batch)["a, depth 0"] == [25]


def test_every_model_has_its_own_name_and_look(tmp_path):
    names = ["x/m.gguf", "C:\\y\\m.gguf", "_$\\frac$\n模型.gguf", *(f"{n}.gguf" for n in range(22))]
    many = points(*(result(1000 / (1 + n), name) for n, name in enumerate(names)))
    _, figure = next(figures(many))
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts][:4] == ["x/m", "y/m", "frac$ 模型", "0"]
    assert len({(h.get_color(), h.get_marker()) for h in legend.legend_handles}) == 25
    assert figure.axes[0].get_yscale() == "log"
    assert len(draw(points(result(1, "_$x^^$.gguf")), tmp_path)) == 3  # not valid as mathtext


def test_another_report_can_stand_as_the_peer():
    ours = points(result(30), result(50, n_threads=2), result(7, "b.gguf"))
    theirs = points(result(10, "other/A.gguf"), result(100, n_threads=2), result(1, n_gen=99))
    (panel,) = dict(figures(against(ours, theirs, "t.json")))["ours_vs_peer"].axes
    assert [bar.get_width() for bar in panel.patches] == [3, 0.5]
    assert [text.get_text() for text in panel.get_yticklabels()] == ["a, 1 thread", "a, 2 threads"]
    with pytest.raises(InputError, match="no cell with the same"):
        against(ours, points(result(1, "c.gguf")), "t.json")


def test_a_report_of_version_1_is_drawn(tmp_path):
    done = stretto("plot", FIXTURES / "sweep-v1.json", "-o", tmp_path / "new")
    assert "1 of 3 cells failed" in done.stderr
    written = sorted((tmp_path / "new").iterdir())
    assert sorted(done.stdout.splitlines()) == list(map(str, written))
    assert [path.read_bytes()[1:4] for path in written] == [b"PNG"] * 4


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"runs": [{"parsed": [result("9")]}]}, r"runs\[0\].parsed\[0\].avg_ts should be"),
        ({"runs": [{"parsed": [result(float("nan"))]}]}, "avg_ts should be a finite"),
        ({"runs": [3]}, r"runs\[0\] should be an object"),
        ([result(1, n_threads=True)], r"\[0\].n_threads"),
        ({"variants": []}, "lacks runs"),
        ({"runs": [], "report_version": 2}, "upgrade Stretto"),
        ({"runs": []}, "nothing to draw"),
    ],
)
def test_a_mistake_in_a_report_names_its_key(document, message):
    with pytest.raises(InputError, match=message):
        points_in(document)


def test_without_matplotlib(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; from stretto.cli import main; main()"
    arguments = [sys.executable, "-c", code, "plot", FIXTURES / "sweep-v1.json", "-o", tmp_path]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "stretto: charts need matplotlib: pip install 'stretto[plot]'\n"
