"""The thread pool, the object cache, and the choice of target and threads."""

import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

from stretto import StrettoError
from stretto.base import machine
from stretto.jit import compiler, targets
from stretto.jit.dispatch import SlotField
from stretto.jit.flow import loop
from stretto.jit.kernel import compile_kernel
from stretto.jit.pool import Task, TaskList, ThreadPool
from stretto.jit.primitives import Atomic
from stretto.jit.values import Var, i64

NATIVE = targets.choose_target("native")


@dataclass(frozen=True)
class AddSum:
    """out[tile] += sum(x) + offset: wrong if a tile runs twice, never, or too early."""

    offset: int

    def trace(self, tile, frame):
        total = Var(self.offset)
        for i in loop(frame.integer("size")):
            total += frame.pointer("x", i64)[i]
        Atomic(frame.pointer("out", i64) + tile).add(total)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_each_tile_runs_once_and_after_the_task_before(threads, rng):
    stages, counts = np.zeros((7, 50), np.int64), np.zeros((6, 1), np.int64)
    tasks = [
        Task(AddSum(1), {"x": stages[n], "out": stages[n + 1], "size": 50}, units=counts[n])
        for n in range(6)
    ]
    with closing(ThreadPool(threads)) as pool:
        task_list = TaskList(pool, tasks, NATIVE)
        for run in range(1500):
            stages[:], counts[:, 0] = 0, rng.integers(0, 51, 6)
            if run % 100 == 0:
                time.sleep(0.01)  # The workers fall asleep.
            task_list.run()
            for n, count in enumerate(counts[:, 0]):
                assert stages[n + 1].tolist() == [stages[n].sum() + 1] * count + [0] * (50 - count)


def test_closing_joins_the_workers():
    before, cell = set(threading.enumerate()), np.zeros(1, np.int64)
    pool = ThreadPool(4)
    tasks = TaskList(pool, [Task(AddSum(1), {"x": cell, "out": cell, "size": 0})], NATIVE)
    assert len(set(threading.enumerate()) - before) == 3
    pool.close()
    assert set(threading.enumerate()) <= before
    with pytest.raises(RuntimeError, match="closed"):
        tasks.run()


def counting(pool, tiles):
    """A task list that adds 1 to each of some cells, and those cells."""
    cells = np.zeros(tiles, np.int64)
    task = Task(AddSum(1), {"x": cells, "out": cells, "size": 0}, tiles)
    return TaskList(pool, [task], NATIVE), cells


def test_task_lists_come_and_go_while_another_thread_uses_the_pool():
    def use(tiles):
        for _ in range(200):
            tasks, cells = counting(pool, tiles)
            tasks.run()
            tasks.run()
            tasks.close()
            assert cells.tolist() == [2] * tiles
            cells = weakref.ref(cells)
            assert cells() is None
        with pytest.raises(RuntimeError, match="closed"):
            tasks.run()

    with closing(ThreadPool(4)) as pool, ThreadPoolExecutor(2) as callers:
        list(callers.map(use, [3, 40]))


def test_closing_a_task_list_waits_for_a_worker_that_still_reads_it():
    with closing(ThreadPool(2)) as pool, ThreadPoolExecutor(1) as closer:
        tasks, _ = counting(pool, 1)
        pool._slots[1, SlotField.EPOCH] = 1  # as if the worker had stalled in a past run
        closed = closer.submit(tasks.close)
        has_waited = not wait([closed], timeout=0.05).done
        pool._slots[1, SlotField.EPOCH] = 0
        closed.result()
    assert has_waited


def result_of_fresh_load(offset):
    cell = np.zeros(1, np.int64)
    compile_kernel.__wrapped__(AddSum(offset), NATIVE).bind(x=cell, out=cell, size=0)(0)
    return cell[0]


@pytest.mark.parametrize("damage", ["none", "empty", "cut", "flipped", "another"])
def test_a_cached_object_is_reused_unless_it_is_damaged(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    assert result_of_fresh_load(5) == 5
    (path,) = tmp_path.glob("kernels/*")
    assert result_of_fresh_load(6) == 6
    (other,) = set(tmp_path.glob("kernels/*")) - {path}
    whole = path.read_bytes()
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    forms = {"empty": b"", "cut": whole[:-9], "flipped": flipped, "another": other.read_bytes()}
    path.write_bytes(forms.get(damage, whole))
    compiled, original = [], compiler.compile_object
    monkeypatch.setattr(compiler, "compile_object", lambda *a: compiled.append(a) or original(*a))
    assert result_of_fresh_load(5) == 5
    assert len(compiled) == (damage != "none")
    assert path.read_bytes() == whole


def test_a_new_object_clears_only_the_old_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    for name, days in (("old.o", 91), ("recent.o", 89), ("other", 91)):
        (path := tmp_path / "kernels" / name).touch()
        os.utime(path, (time.time() - days * 86400,) * 2)
    assert result_of_fresh_load(8) == 8
    assert {"old.o", "recent.o", "other"} - {p.name for p in path.parent.iterdir()} == {"old.o"}


def test_kernels_run_without_a_usable_cache_folder(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "file"))
    assert result_of_fresh_load(7) == 7
    assert "cannot cache kernels" in caplog.text


def test_two_processes_share_a_cold_cache_and_a_third_compiles_nothing(model_path, tmp_path):
    command = [sys.executable, "-m", "stretto", "run", model_path, "Hi", "-n", "9", "--seed", "1"]
    options = {"env": os.environ | {"STRETTO_CACHE": str(tmp_path)}, "stdin": subprocess.DEVNULL}
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    first, second = (process.communicate()[0] for process in both)
    assert [process.returncode for process in both] == [0, 0]
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/*")}
    assert first == second == subprocess.check_output(command, **options)
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/*")}


def test_a_target_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "_host_features", lambda: frozenset(targets._AVX2))
    assert targets.choose_target("native").name == "avx2"
    with pytest.raises(StrettoError, match=r"'avx512' cannot run here.*native, avx2, generic"):
        targets.choose_target("avx512")


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a machine whose 16 processors are 8 cores."""

    def write(files, allowed=range(16)):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        for name, text in (
            {siblings.format(n): f"{n % 8},{n % 8 + 8}" for n in range(16)} | files
        ).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)

    return write


def test_every_core_is_taken_before_a_second_thread_of_any(system):
    system({}, allowed=[0, 1, 8, 10, 11])
    assert machine.allowed_cpus() == [0, 1, 10, 11, 8]


V1, V2 = {"proc/self/cgroup": "3:cpu,cpuacct:/a\n4:memory:/a"}, {"proc/self/cgroup": "0::/a/b"}
V1_QUOTA = {
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
}


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(16), 8),
        ({}, [0, 8, 3], 2),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"}, range(16), 8),
        (V2 | {"sys/fs/cgroup/a/cpu.max": "350000 100000"}, range(16), 3),
        (V1 | V1_QUOTA, range(16), 1),
    ],
)
def test_default_threads(system, files, allowed, threads):
    system(files, allowed)
    assert machine.default_threads() == threads


@pytest.mark.parametrize(
    ("features", "name"), [("fp asimd asimddp", "neon"), ("fp asimd", "generic")]
)
def test_arm_processors_are_recognised(system, monkeypatch, features, name):
    system({"proc/cpuinfo": f"Features\t: {features}"})
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr(targets.llvm, "get_host_cpu_features", lambda: {"neon": True})
    monkeypatch.setattr(targets, "_host_features", targets._host_features.__wrapped__)
    assert targets.choose_target("native").name == name


def test_a_containers_page_cache_counts_as_available(system):
    group = {"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 300"}
    system(V2 | {f"sys/fs/cgroup/a/{name}": text for name, text in group.items()})
    assert machine.available_memory() == 400
