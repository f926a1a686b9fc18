"""What is read from the system: cores, quotas, memory and the processor's features."""

import os

import pytest

from stretto.base import machine
from stretto.base.topology import Placement, place_workers
from stretto.jit import targets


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


def test_workers_on_equal_cores_are_left_to_the_system(system):
    system({"sys/devices/system/node/node0/cpulist": "0-15"})
    assert place_workers(3) == [Placement()] * 3


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "0-5,8-13"},
        {
            f"sys/devices/system/cpu/cpu{n}/cpu_capacity": "1024" if n % 8 > 5 else "446"
            for n in range(16)
        },
    ],
    ids=["intel", "arm"],
)
def test_workers_take_efficiency_cores_last_and_are_marked_there(system, files):
    fast = Placement((6, 7, 14, 15))
    slow = Placement((*range(6), *range(8, 14)), is_slow=True)
    system(files)
    assert place_workers(2) == [Placement()] * 2
    assert place_workers(8) == [fast] * 2 + [slow] * 6
    assert place_workers(10) == [fast] * 4 + [slow] * 6
    assert place_workers(2, [0, 6]) == [Placement((6,)), Placement((0,), is_slow=True)]
    assert place_workers(2, [0, 1]) == [Placement((0,)), Placement((1,))]


def test_workers_are_spread_over_the_allowed_nodes(system):
    lists = {0: "0-3,8-11", 1: "4-7,12-15", 2: ""}
    files = {f"sys/devices/system/node/node{n}/cpulist": text for n, text in lists.items()}
    system(files, allowed=[0, 1, 2, 4, 5])
    assert place_workers(4) == [Placement((0, 1, 2), 0)] * 2 + [Placement((4, 5), 1)] * 2
    system(files, allowed=[4, 5])
    assert place_workers(2) == [Placement()] * 2


@pytest.mark.parametrize(
    "file", ["dev/dri/renderD128", "dev/nvidia0", "dev/dxg", "proc/driver/nvidia/version"]
)
def test_a_gpu_is_looked_for_only_where_a_driver_offers_one(system, monkeypatch, file):
    monkeypatch.setattr("sys.platform", "linux")
    system({"dev/null": ""})
    assert not machine.may_have_gpu()
    system({file: ""})
    assert machine.may_have_gpu()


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
