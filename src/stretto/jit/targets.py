"""Instruction sets: what each offers to a kernel, and which of them this processor runs."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

import llvmlite.binding as llvm

from stretto.base import machine
from stretto.base.errors import InputError


def object_triple(triple: str) -> str:
    """On Windows, ELF objects with its calling convention: LLVM loads those most reliably."""
    return f"{triple}-elf" if "windows" in triple else triple


class Dot(Enum):
    """The best way that a target has to multiply bytes and add the products."""

    VNNI = auto()  # four unsigned-by-signed products into 32 bits
    SIGNED = auto()  # four signed-by-signed products into 32 bits
    PAIRS = auto()  # two unsigned-by-signed products into 16 bits, saturating
    PLAIN = auto()  # ordinary 16-bit arithmetic


@dataclass(frozen=True)
class Tile:
    """A matmul's register tile: the block of sums that stays in registers (BLIS's MR and NR)."""

    rows: int  # of activations
    columns: int  # output features


@dataclass(frozen=True)
class Target:
    """An instruction set, and the sizes that kernels are tuned to for it."""

    name: str
    features: tuple[str, ...]  # as LLVM names them
    lanes: int  # 32-bit values in a register
    dot: Dot
    integer_tile: Tile  # for quantised weights
    float_tile: Tile
    registers: int  # for vectors
    prefetch_distance: int = 6144  # bytes: what one core streams while a miss is served
    fused_multiply_add: bool = True
    converts_halves: bool = True  # whether it has instructions between f16 and f32
    triple: str = object_triple(llvm.get_process_triple())

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_ptx(self) -> bool:
        """Whether it is an NVIDIA GPU's. Those targets are in `nvptx.py`."""
        return self.triple.startswith("nvptx")


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Fastest first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx512",
            _AVX512,
            lanes=16,
            dot=Dot.VNNI,
            integer_tile=Tile(6, 32),
            float_tile=Tile(12, 32),
            registers=32,
        ),
        Target(
            "avxvnni",
            (*_AVX2, "avxvnni"),
            lanes=8,
            dot=Dot.VNNI,
            integer_tile=Tile(6, 16),
            float_tile=Tile(6, 16),
            registers=16,
        ),
        Target(
            "avx2",
            _AVX2,
            lanes=8,
            dot=Dot.PAIRS,
            integer_tile=Tile(4, 16),
            float_tile=Tile(6, 16),
            registers=16,
            prefetch_distance=1536,
        ),
        Target(
            "neon",
            ("neon", "dotprod"),
            lanes=4,
            dot=Dot.SIGNED,
            integer_tile=Tile(4, 16),
            float_tile=Tile(5, 16),
            registers=32,
        ),
        Target(
            "generic",
            (),
            lanes=4,
            dot=Dot.PLAIN,
            integer_tile=Tile(4, 8),
            float_tile=Tile(4, 8),
            registers=16,
            fused_multiply_add=False,
            converts_halves=False,
        ),
    )
}


@cache
def _host_features() -> frozenset[str]:
    if machine.has_arm_dot_product():  # which LLVM does not report
        return frozenset(TARGETS["neon"].features)
    try:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot read them on every system.
        return frozenset()


def supported_targets() -> list[Target]:
    """The targets that this processor can run, fastest first."""
    return [target for target in TARGETS.values() if _host_features().issuperset(target.features)]


def choose_target(name: str) -> Target:
    """The target called `name`, or the fastest for "native". One that would trap is refused."""
    supported = supported_targets()
    for target in supported:
        if name in ("native", target.name):
            return target
    choices = ", ".join(["native", *(target.name for target in supported)])
    raise InputError(f"CPU target {name!r} cannot run here; choose from {choices}", "cpu_target")
