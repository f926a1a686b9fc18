"""Running other `stretto` commands as child processes, none of which outlives its parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import psutil

PROGRAM = (sys.executable, "-P", "-m", "stretto")

_PARENT_VARIABLE = "STRETTO_PARENT"
_WATCH_SECONDS = 0.5


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """Turn keywords into long flags. True is a bare flag, and None, False and "" are left out."""
    arguments = []
    for name, value in flags.items():
        if value is None or value is False or value == "":
            continue
        arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments.append(str(value))
    return arguments


@contextmanager
def started(arguments: Sequence[str], output: IO[bytes] | int) -> Iterator[subprocess.Popen[str]]:
    """Start a command. It and its own children are killed when the block ends."""
    environment = os.environ | {_PARENT_VARIABLE: str(os.getpid()), "PYTHONIOENCODING": "utf-8"}
    environment["STRETTO_TUNE"] = "0"  # A choice must not change between runs that are compared.
    environment.pop("STRETTO_API_KEY", None)
    with subprocess.Popen(
        [*PROGRAM, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env=environment,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C must not look like the child's failure.
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)


def run(arguments: Sequence[str], timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command. If it fails, even silently, the last line of `stderr` gives the reason."""
    with started(arguments, subprocess.PIPE) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
            failed_silently = process.returncode > 0 and not stderr.strip()
            if process.returncode < 0 or failed_silently:
                stderr += f"{describe_exit(process.returncode)}\n"
        except subprocess.TimeoutExpired:
            _kill_tree(process.pid)
            stdout, stderr = process.communicate()
            stderr += f"stopped after {timeout:g} s; raise --timeout\n"
    return subprocess.CompletedProcess([*PROGRAM, *arguments], process.returncode, stdout, stderr)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with exit status {status}"


def last_line(stderr: str) -> str:
    """Extract a command's error message from all that it wrote."""
    return stderr.strip().rpartition("\n")[2].removeprefix("stretto: ")


def end_with_parent() -> None:
    """In a child of `started`, exit when the parent does. A killed parent cannot clean up."""
    parent = os.environ.pop(_PARENT_VARIABLE, "")
    if parent.isdigit():
        threading.Thread(target=_watch_parent, args=(int(parent),), daemon=True).start()


def _watch_parent(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    _kill_tree(os.getpid())


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()
