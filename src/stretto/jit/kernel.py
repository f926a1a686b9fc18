"""A kernel is traced and compiled to a native function that computes one tile of a job."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.jit import compiler, memory
from stretto.jit.cache import cached_object
from stretto.jit.module import Module
from stretto.jit.primitives import CACHE_LINE
from stretto.jit.targets import Target
from stretto.jit.values import Pointer, Type, Value, i64, u8

Argument: TypeAlias = NDArray[Any] | int


class Frame:
    """What a kernel is given: named arguments, and scratch memory that is its worker's alone.

    A kernel declares both by using them while it is traced. Each argument is one 64-bit word.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.scratch_bytes = 0

    def integer(self, name: str) -> Value:
        """An argument that is the same number in every run."""
        if name not in self.names:
            self.names.append(name)
        return Pointer(i64, "%arguments")[self.names.index(name)]

    def pointer(self, name: str, type: Type = u8) -> Pointer:
        """An argument that is an array."""
        return Pointer.at(self.integer(name), type)

    def count(self, name: str) -> Value:
        """An integer that may change between runs: the argument is an array that holds it."""
        return self.pointer(name, i64)[0]

    def scratch(self, type: Type, count: int) -> Pointer:
        """Reserve `count` values, aligned to a cache line. They hold whatever was left there."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * type.size // CACHE_LINE) * CACHE_LINE
        return (Pointer(u8, "%scratch") + start).cast(type)


class Kernel(Protocol):
    """A frozen dataclass of the constants that the code is specialised for. Its repr is its key."""

    def trace(self, tile: Value, frame: Frame) -> None: ...

    def __hash__(self) -> int: ...


_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Compiled:
    """A kernel's loaded code: `void kernel(i64 *arguments, i64 tile, u8 *scratch)`."""

    address: int
    names: tuple[str, ...]  # of its arguments, in their order
    scratch_bytes: int

    def pack(self, arguments: Mapping[str, Argument]) -> list[int]:
        """The arguments as the kernel reads them. The caller keeps their arrays alive."""
        if set(arguments) != set(self.names):
            raise TypeError(f"the kernel takes {sorted(self.names)}, not {sorted(arguments)}")
        values = (arguments[name] for name in self.names)
        return [value if isinstance(value, int) else value.ctypes.data for value in values]

    def bind(self, **arguments: Argument) -> Callable[[int], None]:
        """A function that computes the given tile on the calling thread, without the GIL."""
        packed = np.array(self.pack(arguments), np.int64)
        scratch = memory.allocate(self.scratch_bytes)
        native = _SIGNATURE(self.address)
        packed_address = packed.ctypes.data
        scratch_address = scratch.ctypes.data

        def call(tile: int, _kept_alive: object = (arguments, packed, scratch)) -> None:
            native(packed_address, tile, scratch_address)

        return call


def trace(kernel: Kernel, target: Target) -> tuple[Module, Frame]:
    """Run the kernel's Python code, which writes its IR and declares its arguments."""
    module = Module(target)
    frame = Frame()
    with module.function("kernel", ["ptr %arguments", "i64 %tile", "ptr %scratch"], exported=True):
        kernel.trace(Value(i64, 1, "%tile"), frame)
    return module, frame


@cache
def compile_kernel(kernel: Kernel, target: Target) -> Compiled:
    """The kernel's code in this process, from the cache on disk if it is there."""

    def build() -> tuple[Any, bytes]:
        module, frame = trace(kernel, target)
        return [frame.names, frame.scratch_bytes], compiler.compile_object(module.text(), target)

    (names, scratch_bytes), code = cached_object(kernel, target, build)
    return Compiled(compiler.link(code, "kernel"), tuple(names), scratch_bytes)
