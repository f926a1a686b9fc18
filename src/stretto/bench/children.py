"""Other `stretto` commands as child processes, none of which outlives its parent."""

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
_PARENT = "STRETTO_PARENT"


def words(flags: Mapping[str, Any]) -> list[str]:
    """Keywords as long flags. None, False and "" are left out."""
    result = []
    for name, value in flags.items():
        if value is not None and value is not False and value != "":
            result += [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return result


@contextmanager
def started(arguments: Sequence[str], output: IO[bytes] | int) -> Iterator[subprocess.Popen[str]]:
    """The child and its own children are ended with the block."""
    environment = os.environ | {_PARENT: str(os.getpid()), "PYTHONIOENCODING": "utf-8"}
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
                _kill_family(process.pid)


def run(arguments: Sequence[str], timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    """After a failure, the last line of `stderr` says why, even if the child could not."""
    with started(arguments, subprocess.PIPE) as process:
        try:
            out, said = process.communicate(timeout=timeout)
            if process.returncode < 0 or (process.returncode and not said.strip()):
                said += f"{ending(process.returncode)}\n"
        except subprocess.TimeoutExpired:
            _kill_family(process.pid)
            out, said = process.communicate()
            said += f"stopped after {timeout:g} s; raise --timeout\n"
    return subprocess.CompletedProcess([*PROGRAM, *arguments], process.returncode, out, said)


def ending(status: int) -> str:
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with exit status {status}"


def last_line(said: str) -> str:
    return said.strip().rpartition("\n")[2].removeprefix("stretto: ")


def end_with_parent() -> None:
    """In a child: a parent that is killed outright cannot clean up, so watch for that."""
    if (parent := os.environ.pop(_PARENT, "")).isdigit():
        threading.Thread(target=_watch, args=(int(parent),), daemon=True).start()


def _watch(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    _kill_family(os.getpid())


def _kill_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for process in (*head.children(recursive=True), head):
            with suppress(psutil.NoSuchProcess):
                process.kill()
