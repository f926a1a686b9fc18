"""Running the `stretto` command as a user does."""

import os
import subprocess
import sys

from click.testing import CliRunner

from stretto.backends.gpu import checks
from stretto.cli.gpu import gpu


def command(*arguments):
    return [sys.executable, "-m", "stretto", *map(str, arguments)]


def stretto(*arguments, input="", status=0, **environment):
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 300}
    environment = os.environ | {"PYTHONUTF8": "1"} | {k: str(v) for k, v in environment.items()}
    done = subprocess.run(command(*arguments), input=input, env=environment, **options)
    assert done.returncode == status, done.stderr
    return done


def refusal(*arguments, status=1, **options):
    """The one line that a mistake earns."""
    done = stretto(*arguments, status=status, **options)
    assert done.stdout == ""
    lines = [line for line in done.stderr.splitlines() if "% of " not in line]
    assert len(lines) == 1, lines
    (line,) = lines
    assert "--verbose shows where" not in line
    return line


def gpu_command(monkeypatch, *arguments, cases, formats="q8_0"):
    """`stretto gpu` in this process, with only the named ones of its checks."""
    every_case = checks.op_cases
    monkeypatch.setattr(
        checks, "op_cases", lambda folder: [c for c in every_case(folder) if c.name in cases]
    )
    return CliRunner().invoke(gpu, ["--formats", formats, *map(str, arguments)])
