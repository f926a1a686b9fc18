"""Describing this machine for reports, and the names by which thresholds files know it."""

import json
import os
import platform
import subprocess
import sys
from typing import Any

import psutil

from stretto.base import machine

_SPELLINGS = (("win32", "windows"), ("darwin", "macos"), ("x64", "x86_64"), ("arm64", "aarch64"))


def platform_name() -> str:
    """Return `sys.platform`, but "android" also before Python 3.13, which reports Linux there."""
    return "android" if hasattr(sys, "getandroidapilevel") else sys.platform


def architecture() -> str:
    """Return the processor's architecture as Node.js spells it, such as x64 or arm64."""
    name = platform.machine().lower()
    return spellings("x64" if name == "amd64" else name)[0]


def spellings(name: str) -> tuple[str, ...]:
    """Return every name of a platform or an architecture, with Node.js's first."""
    return next((names for names in _SPELLINGS if name in names), (name,))


def describe_system() -> dict[str, Any]:
    """Describe the machine for a sweep's report."""
    return {
        "hostname": platform.node(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu_count": os.cpu_count(),
        "cpu_name": machine.cpu_name(),
        "cpu_info": {"lscpu": _lscpu()},
        "total_ram_bytes": psutil.virtual_memory().total,
    }


def describe_hardware() -> dict[str, Any]:
    """Describe the machine for a gate's report."""
    return {
        "platform": platform_name(),
        "arch": architecture(),
        "cpu": machine.cpu_name(),
        "cpuCount": os.cpu_count(),
        "totalMemoryBytes": psutil.virtual_memory().total,
    }


def _lscpu() -> Any:
    """Return the fields of `lscpu`, or without that program the few that every system knows."""
    try:
        english = os.environ | {"LC_ALL": "C"}
        done = subprocess.run(["lscpu", "-J"], capture_output=True, env=english, check=True)
        return json.loads(done.stdout)["lscpu"]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError):
        facts = {
            "Architecture:": platform.machine(),
            "CPU(s):": str(os.cpu_count()),
            "Model name:": machine.cpu_name(),
        }
        return [{"field": field, "data": data} for field, data in facts.items()]
