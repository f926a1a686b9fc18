"""Commands that are killed while they write, or that find the disk full."""

import signal
import subprocess
import sys

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")
KILLED = """
import os, pathlib, signal
replace = pathlib.Path.replace
def die(path, target):
    if target.name.endswith({ending!r}):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = die
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"


def after(prelude, *arguments):
    code = f"{prelude}\nfrom stretto.cli import main; main()"
    line = [sys.executable, "-B", "-c", code, *map(str, arguments)]
    return subprocess.run(line, input="", capture_output=True, text=True, timeout=300)


def kill_while_writing(ending, *arguments):
    done = after(KILLED.format(ending=ending), *arguments)
    assert done.returncode == -signal.SIGKILL, done.stderr


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".tmp", ".part", ".safetensors")]
