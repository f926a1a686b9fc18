"""The cores and the memory that this process may use, within its affinity and its container."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from pathlib import Path

import psutil

ROOT = Path("/")
CAN_PIN = hasattr(os, "sched_setaffinity")

# For cgroups v2 and v1: the files of the limit and of the usage, and the prefix in memory.stat.
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

# The files under /dev through which Linux's drivers offer a GPU: those of Mesa and AMD, NVIDIA's
# for cards and for Tegra, Windows's for WSL, Qualcomm's, Arm's and Imagination's.
_GPU_DEVICE_FILES = ("dri/*", "nvidia*", "nvhost*", "nvgpu", "dxg", "kgsl*", "mali*", "pvr*")

_IDENTITY_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
# Linux's system call on x86-64, its request for a kind of registers, and the number of AMX's.
_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18

_memory_limit: list[int] = []  # empty, or the one size that `limit_memory` has set


def default_threads() -> int:
    """Return one thread for each physical core that affinity allows, within the CPU quota.

    macOS cannot keep a thread on one kind of core, so there only the performance cores count.
    """
    cores = _apple_performance_cores() or physical_cores()
    return max(1, int(min(cores, _cpu_quota())))


def max_threads() -> int:
    """Return one thread for each logical CPU that affinity allows, within the CPU quota."""
    return max(1, int(min(len(allowed_cpus()) or os.cpu_count() or 1, _cpu_quota())))


def allowed_cpus() -> list[int]:
    """List the logical CPUs that affinity allows, or none where the system cannot tell.

    One CPU of each physical core comes before the second CPU of any.
    """
    return [cpu for turn in zip_longest(*_cores()) for cpu in turn if cpu is not None]


def confine(cpus: Collection[int] = ()) -> None:
    """Restrict the calling thread, and threads that it starts, to `cpus` or the main thread's."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # A container may have lost those CPUs since they were listed.
            os.sched_setaffinity(0, cpus or os.sched_getaffinity(os.getpid()))


def limit_memory(size: int) -> None:
    """Cap `available_memory`, in a process that starts beside others that will take the rest."""
    _memory_limit[:] = [size]


def return_free_memory() -> None:
    """Give the heap's free pages back to the system. glibc keeps them unless it is asked."""
    if sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none, and needs none.
        if trim:
            trim(0)


def available_memory() -> int:
    """Return the bytes that can be allocated without swapping. The page cache counts as free."""
    available = min([psutil.virtual_memory().available, *_memory_limit])
    for group in _control_groups("memory"):
        for limit_file, usage_file, prefix in _CGROUP_MEMORY_FILES:
            limit = read_text(group / limit_file)
            usage = read_text(group / usage_file)
            if limit.isdigit() and usage.isdigit():
                stat = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
                keys = (f"{prefix}active_file", f"{prefix}inactive_file")
                page_cache = sum(int(stat.get(key, 0)) for key in keys)
                available = min(available, int(limit) - int(usage) + page_cache)
    return max(0, available)


def may_have_gpu() -> bool:
    """False if there is certainly no GPU. Asking the GPUs' libraries would take half a second."""
    if sys.platform != "linux" or (ROOT / "proc/driver/nvidia").exists():
        return True  # NVIDIA's library makes its device files when it is first used.
    return any(any((ROOT / "dev").glob(pattern)) for pattern in _GPU_DEVICE_FILES)


def cpu_name() -> str:
    for line in read_text(ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def cpu_identity() -> str:
    """What tells one kind of processor from another. Virtual machines give many the same name."""
    first_cpu = read_text(ROOT / "proc/cpuinfo").partition("\n\n")[0]
    facts = [line for line in first_cpu.splitlines() if line.startswith(_IDENTITY_FIELDS)]
    return "\n".join(facts) or platform.machine()


def arm_features() -> set[str]:
    """Which of the int8 extensions a 64-bit ARM processor has, as LLVM names them."""
    if platform.machine().lower() not in ("aarch64", "arm64"):
        return set()
    if platform.system() == "Darwin":
        found = {"dotprod": True, "i8mm": _apple_setting("hw.optional.arm.FEAT_I8MM") > 0}
    else:
        listed = read_text(ROOT / "proc/cpuinfo").split()
        found = {"dotprod": "asimddp" in listed, "i8mm": "i8mm" in listed}
    return {name for name, is_there in found.items() if is_there}


def request_amx() -> bool:
    """Ask Linux to save AMX's registers for this process. Returns whether they may be used."""
    if sys.platform != "linux":
        return True
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return not ctypes.CDLL(None).syscall(*arguments)


def physical_cores() -> int:
    return len(_cores()) or psutil.cpu_count(logical=False) or 1


def _apple_performance_cores() -> int:
    """Count the cores of the fastest kind in a Mac. Any other machine has 0."""
    return _apple_setting("hw.perflevel0.physicalcpu") if platform.system() == "Darwin" else 0


def _apple_setting(name: str) -> int:
    """Read one of macOS's numbers about the hardware, or 0 if it has none of that name."""
    number = ctypes.c_int32(0)
    size = ctypes.c_size_t(ctypes.sizeof(number))
    arguments = (name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if ctypes.CDLL(None).sysctlbyname(*arguments) else number.value


def _cores() -> list[list[int]]:
    """Group the logical CPUs that the main thread's affinity allows by their physical core."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(os.getpid())):
        siblings = read_text(
            ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        )
        cores.setdefault(siblings or cpu, []).append(cpu)
    return list(cores.values())


def _cpu_quota() -> float:
    """Return how many cores' worth of time the tightest cgroup grants."""
    cores = math.inf
    for group in _control_groups("cpu"):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        if not quota:  # cgroups v1
            quota = read_text(group / "cpu.cfs_quota_us")
            period = read_text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, int(quota) / int(period))
    return cores


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, v1 and v2, and of their ancestors."""
    for line in read_text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(name.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def read_text(path: Path) -> str:
    """The text of one of the system's files, or nothing if this system lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
