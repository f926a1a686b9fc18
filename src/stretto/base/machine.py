"""Which cores and how much memory this process may really use."""

import math
import os
import platform
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import psutil

ROOT = Path("/")
_memory_limit: list[int] = []
CAN_PIN = hasattr(os, "sched_setaffinity")


def default_threads() -> int:
    """One thread for each physical core that affinity allows, within the container's quota."""
    return max(1, int(min(_physical_cores(), _cpu_quota())))


def allowed_cpus() -> list[int]:
    """One of each physical core comes before a second of any. Empty where the system cannot say."""
    return [cpu for turn in zip_longest(*_cores()) for cpu in turn if cpu is not None]


def confine(cpus: Collection[int] = ()) -> None:
    """The calling thread and those that it starts; by default to what the main thread may use."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # A container has lost those CPUs since they were listed.
            os.sched_setaffinity(0, cpus or os.sched_getaffinity(os.getpid()))


def limit_memory(size: int) -> None:
    """For a process that starts beside others, which will take the rest."""
    _memory_limit[:] = [size]


def available_memory() -> int:
    """Bytes that can be allocated without swapping. Reclaimable file pages count as free."""
    available = min([psutil.virtual_memory().available, *_memory_limit])
    for group in _control_groups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _read(group / limit_file), _read(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                files = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                available = min(available, int(limit) - int(usage) + files)
    return max(0, available)


def cpu_name() -> str:
    for line in _read(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def has_arm_dot_product() -> bool:
    if platform.machine().lower() not in ("aarch64", "arm64"):
        return False
    return platform.system() == "Darwin" or "asimddp" in _read(ROOT / "proc/cpuinfo").split()


def _physical_cores() -> int:
    return len(_cores()) or psutil.cpu_count(logical=False) or 1


def _cores() -> list[list[int]]:
    """The CPUs of each physical core that the main thread's affinity allows."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    cores: dict[str | int, list[int]] = {}
    for n in sorted(os.sched_getaffinity(os.getpid())):
        siblings = _read(ROOT / f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list")
        cores.setdefault(siblings or n, []).append(n)
    return list(cores.values())


def _cpu_quota() -> float:
    """The cores' worth of time that the tightest control group grants."""
    cores = math.inf
    for group in _control_groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) / int(period))
    return cores


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's control groups (versions 1 and 2) and their ancestors."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(name.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
