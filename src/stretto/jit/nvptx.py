"""The vector language's targets for NVIDIA GPUs. A kernel is traced to PTX for the driver to load.

A trace describes one thread, and a vector's lanes are that thread's registers. `simt.py` has the
operations between threads. Unlike on a CPU, a vector in memory must be aligned to its size, or to
16 bytes if it is larger, so that it moves in the fewest instructions.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from stretto.jit import compiler
from stretto.jit.cache import cached_object
from stretto.jit.module import Module, current
from stretto.jit.targets import Dot, Target, Tile
from stretto.jit.values import Pointer, Type, u8

WIDEST_ACCESS = 16  # bytes
MAX_SHARED_BYTES = 48 << 10  # that a block may declare on every GPU


def _target(name: str) -> Target:
    no_tile = Tile(1, 1)  # A GPU's kernels have tiles of their own.
    return Target(
        name,
        ("ptx70",),
        lanes=1,
        dot=Dot.SIGNED,
        integer_tile=no_tile,
        float_tile=no_tile,
        registers=255,
        triple="nvptx64-nvidia-cuda",
    )


# Turing lacks `cp.async` and the larger shapes of `mma`. Every later GPU takes Ampere's PTX.
TURING = _target("sm_75")
AMPERE = _target("sm_80")


def ptx_target(capability: tuple[int, int]) -> Target | None:
    """The target for a GPU of this compute capability, or None if the GPU is too old."""
    if capability < (7, 5):
        return None
    return TURING if capability < (8, 0) else AMPERE


class PtxKernel(Protocol):
    """A frozen dataclass of the constants that the code is specialised for. Its repr is its key."""

    @property
    def threads(self) -> int:
        """The threads in a block."""
        ...

    def trace(self) -> None: ...

    def __hash__(self) -> int: ...


class PtxModule(Module):
    """The IR of one kernel for a GPU."""

    exported_as = "ptx_kernel "

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(target)
        self.threads = threads
        self.shared_bytes = 0
        self.parameters: list[Parameter] = []  # in the order of their first use
        self.signature: list[str] = []

    def alignment(self, size: int) -> int:
        return min(size & -size, WIDEST_ACCESS)

    def text(self) -> str:
        # Without "minctasm", ptxas saves registers by keeping few loads in flight.
        attributes = (
            'attributes #0 = { nounwind convergent "no-builtins" '
            f'"nvvm.maxntid"="{self.threads}" "nvvm.minctasm"="1" }}'
        )
        triple = f'target triple = "{self.target.triple}"'
        return "\n".join([triple, *self._declarations, *self._functions, attributes])


def current_ptx() -> PtxModule:
    """The module of the GPU kernel that is being traced."""
    module = current()
    assert isinstance(module, PtxModule)
    return module


@dataclass(frozen=True)
class Parameter:
    """An array that a kernel is launched with, by its number among the launch's arrays.

    No other parameter may overlap it. Unless it `is_written`, it is read through the read-only
    cache.
    """

    number: int
    is_written: bool = False

    def pointer(self, type: Type = u8) -> Pointer:
        module = current_ptx()
        name = f"%array{self.number}"
        if self not in module.parameters:
            module.parameters.append(self)
            module.signature.append(f"ptr {'' if self.is_written else 'noalias readonly '}{name}")
        return Pointer(type, name)


@dataclass(frozen=True)
class Ptx:
    """A compiled kernel."""

    name: str  # of its entry point
    text: str
    threads: int
    parameters: tuple[int, ...]  # the number of each array that it takes, in order


@cache
def compile_ptx(kernel: PtxKernel, target: Target) -> Ptx:
    """The kernel's PTX, from the cache on disk if it is there."""
    name = type(kernel).__name__

    def build() -> tuple[Any, bytes]:
        module = PtxModule(target, kernel.threads)
        with module.function(name, module.signature, exported=True):
            kernel.trace()
        assert module.shared_bytes <= MAX_SHARED_BYTES, f"{name} has too much shared memory"
        numbers = [parameter.number for parameter in module.parameters]
        return numbers, compiler.compile_ptx(module.text(), target).encode()

    numbers, text = cached_object(kernel, target, build)
    return Ptx(name, text.decode(), kernel.threads, tuple(numbers))
