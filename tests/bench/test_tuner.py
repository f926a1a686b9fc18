"""The tuner's decisions, on scripted times, and how commands run it by themselves."""

import itertools
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from stretto.base import machine
from stretto.base.settings import Settings
from stretto.base.tuning import Tuning, should_tune, store_tuning, stored_tuning
from stretto.bench import children, trials, tuner
from stretto.cli import tune
from stretto.formats.model_file import open_model
from stretto.jit.targets import choose_target
from stretto.planning.fitting import make_plan
from tests.support.commands import stretto

DEFAULT = choose_target("native", Tuning())


@pytest.fixture(autouse=True)
def own_tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("stretto.base.tuning.cache_folder", lambda: tmp_path)
    monkeypatch.delenv("STRETTO_TUNE")


def tuned_by(seconds, monkeypatch, bits=lambda target: 0, cpu_share=1):
    class Scripted:
        def result(self, workload, target, threads):
            return np.array([bits(target)])

        def close(self):
            pass

    cpu_seconds = []

    def sample(self, workload, target, threads):
        taken = seconds(workload, target, threads)
        cpu_seconds.append(taken * threads * cpu_share)
        return taken

    def process_time():
        """Like a real one, it lags behind by as much as a sample."""
        return sum(cpu_seconds[:-1])

    monkeypatch.setattr(tuner, "Trials", Scripted)
    monkeypatch.setattr(tuner._Search, "_seconds", sample)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(process_time=process_time))
    monkeypatch.setattr(machine, "default_threads", lambda: 8)
    monkeypatch.setattr(machine, "max_threads", lambda: 16)
    chosen = tuner.tune("native", lambda finding: None)
    assert stored_tuning("native") == chosen
    return chosen


def test_noise_keeps_every_default(monkeypatch, rng):
    assert tuned_by(lambda *setup: rng.uniform(0.8, 1.2), monkeypatch) == Tuning()


def test_a_steady_gain_that_is_tiny_keeps_the_default(monkeypatch):
    def seconds(workload, target, threads):
        return 0.99 if target.streams == 2 else 1

    assert tuned_by(seconds, monkeypatch) == Tuning()


def test_clear_gains_are_chosen_through_noise(monkeypatch, rng):
    def seconds(workload, target, threads):
        gains = (target.streams == 8) + (target.prefetch_level == 2) + (threads == 16)
        return 0.8**gains * rng.uniform(0.95, 1.05)

    assert tuned_by(seconds, monkeypatch) == Tuning(streams=8, prefetch_level=2, threads=16)


def test_faster_decode_is_not_bought_with_slower_prefill(monkeypatch):
    def seconds(workload, target, threads):
        return threads if workload is trials.DECODE else 1 / threads

    assert tuned_by(seconds, monkeypatch).threads is None


def test_a_candidate_with_other_bits_is_never_chosen(monkeypatch):
    def seconds(workload, target, threads):
        return 0.5 if target.streams == 8 else 1

    assert tuned_by(seconds, monkeypatch, bits=lambda target: target.streams) == Tuning()


def test_a_busy_processor_stores_nothing(monkeypatch):
    with pytest.raises(tuner.BusyError, match="too busy"):
        tuned_by(lambda *setup: 1, monkeypatch, cpu_share=0.6)
    assert should_tune("native")


def test_the_trials_run_real_kernels_with_finite_results(monkeypatch):
    monkeypatch.setattr(trials, "_REGION_BYTES", 16 << 20)
    real = trials.Trials()
    real.prepare(trials.VERIFY, DEFAULT, 2)()
    values = real.result(trials.VERIFY, DEFAULT, 2).view(np.float32)
    real.close()
    assert np.isfinite(values).all()
    assert len(np.unique(values[:8])) > 8 * 800
    assert not values[8:].any()


def test_a_model_uses_the_stored_choices(model_path):
    store_tuning("native", Tuning(threads=3, streams=2, tile_rows=3))
    plan = make_plan(open_model(model_path), Settings())
    assert (plan.threads, plan.target.streams, plan.target.integer_tile.rows) == (3, 2, 3)
    assert choose_target("generic").streams == DEFAULT.streams


def test_choices_belong_to_one_processor_and_a_damaged_file_to_none(tmp_path, monkeypatch):
    store_tuning("native", Tuning(streams=2))
    with monkeypatch.context() as patch:
        patch.setattr(machine, "cpu_identity", lambda: "another")
        assert stored_tuning("native") is None
    (path,) = (tmp_path / "tuning").iterdir()
    path.write_bytes(path.read_bytes().replace(b": 2", b": 9"))
    assert choose_target("native") == DEFAULT
    assert should_tune("native")
    monkeypatch.setenv("STRETTO_TUNE", "0")
    assert not should_tune("native")


def test_a_request_ends_the_tuning_of_an_idle_server(monkeypatch):
    monkeypatch.setattr(tune, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(children, "PROGRAM", (sys.executable, "-c", "import time; time.sleep(600)"))
    attempts = itertools.count(1)
    is_busy = threading.Event()
    has_retried = threading.Event()
    processes = []
    started = children.started

    @contextmanager
    def watched(arguments, output):
        assert output is subprocess.DEVNULL
        with started(arguments, output) as process:
            processes.append(process)
            (is_busy if next(attempts) == 1 else has_retried).set()
            yield process
        is_busy.clear()

    monkeypatch.setattr(children, "started", watched)
    with tune.tuning_when_idle("native", is_busy.is_set):
        assert has_retried.wait(60)
        assert processes[0].poll() is not None
    assert processes[1].poll() is not None


def test_forget(tmp_path):
    store_tuning("native", Tuning(streams=2))
    stretto("tune", "--forget", STRETTO_CACHE=tmp_path)
    assert stored_tuning("native") is None
