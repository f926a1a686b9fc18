"""NVIDIA's header, assembler and disassembler, from the wheels in the `test` extra."""

import re
import subprocess
import tempfile
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path
from typing import NamedTuple

from tests.support.system import lacks

ARCHITECTURES = (75, 80, 89, 90, 120)


@cache
def _file(package, name):
    try:
        return next(path.locate() for path in files(package) if path.name == name)
    except PackageNotFoundError:
        lacks(f"the package {package}")


@cache
def header():
    """The text of `cuda.h` without its comments."""
    text = _file("nvidia-cuda-runtime-cu12", "cuda.h").read_text()
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    local_bytes: int  # of the stack frame, and of the loads and stores that spill registers

    def disassembly(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            return _run(_file("nvidia-cuda-nvdisasm", "nvdisasm"), "--print-code", path)


def ptxas(text, architecture):
    """Assemble a module of one kernel, as the driver of such a card would."""
    program = _file("nvidia-cuda-nvcc-cu12", "ptxas")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(text)
        log = _run(program, "-v", "-Werror", f"-arch=sm_{architecture}", "-o", cubin, source)
        (registers,) = re.findall(r"Used (\d+) registers", log)
        sizes = re.findall(r"(\d+) bytes (?:stack frame|spill)", log)
        assert len(sizes) == 3, log
        return Assembled(cubin.read_bytes(), int(registers), sum(map(int, sizes)))
