"""Instruction sets: what each offers to a kernel, and which of them this processor runs."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

import llvmlite.binding as llvm

from stretto.base import machine
from stretto.base.errors import InputError
from stretto.base.tuning import Tuning, stored_tuning


def object_triple(triple: str) -> str:
    """On Windows, ELF objects with its calling convention: LLVM loads those most reliably."""
    return f"{triple}-elf" if "windows" in triple else triple


class Dot(Enum):
    """The best way that a target has to multiply bytes and add the products."""

    VNNI = auto()  # four unsigned-by-signed products into 32 bits
    SIGNED = auto()  # four signed-by-signed products into 32 bits
    PAIRS = auto()  # two unsigned-by-signed products into 16 bits, saturating
    PLAIN = auto()  # ordinary 16-bit arithmetic


class MatrixUnit(Enum):
    """Instructions that multiply small matrices of bytes. They give the sums that `Dot` gives."""

    AMX = auto()  # up to 16 rows by 16 columns, in tile registers
    I8MM = auto()  # 2 rows by 2 columns, in vector registers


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
    matrix_unit: MatrixUnit | None = None  # for matmuls of many rows
    streamed_rows: int = 0  # in one pass of a step with few rows, if more than the integer tile's
    streams: int = 4  # the most panels that one core reads side by side
    prefetch_distance: int = 3072  # bytes ahead, in all streams together
    prefetch_level: int = 1  # of the cache that weights are fetched into; 4 is non-temporal
    fused_multiply_add: bool = True
    converts_halves: bool = True  # whether it has instructions between f16 and f32
    triple: str = object_triple(llvm.get_process_triple())

    @property
    def integer_pass_rows(self) -> int:
        """The most rows in one pass of a small step over quantised weights."""
        return max(self.integer_tile.rows, self.streamed_rows)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_ptx(self) -> bool:
        """Whether it is an NVIDIA GPU's. Those targets are in `nvptx.py`."""
        return self.triple.startswith("nvptx")


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512BW = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512 = (*_AVX512BW, "avx512vnni")

# Fastest first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "amx",
            (*_AVX512, "amx-tile", "amx-int8"),
            lanes=16,
            dot=Dot.VNNI,
            integer_tile=Tile(6, 32),
            float_tile=Tile(12, 32),
            registers=32,
            streamed_rows=8,
            matrix_unit=MatrixUnit.AMX,
        ),
        Target(
            "avx512",
            _AVX512,
            lanes=16,
            dot=Dot.VNNI,
            integer_tile=Tile(6, 32),
            float_tile=Tile(12, 32),
            registers=32,
            streamed_rows=8,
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
            "avx512bw",
            _AVX512BW,
            lanes=16,
            dot=Dot.PAIRS,
            integer_tile=Tile(6, 32),
            float_tile=Tile(12, 32),
            registers=32,
            streamed_rows=8,
        ),
        Target(
            "avx2",
            _AVX2,
            lanes=8,
            dot=Dot.PAIRS,
            integer_tile=Tile(4, 16),
            float_tile=Tile(6, 16),
            registers=16,
        ),
        Target(
            "i8mm",
            ("neon", "dotprod", "i8mm"),
            lanes=4,
            dot=Dot.SIGNED,
            integer_tile=Tile(4, 16),
            float_tile=Tile(5, 16),
            registers=32,
            matrix_unit=MatrixUnit.I8MM,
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
    if features := machine.arm_features():  # which LLVM does not report
        return frozenset({"neon", *features})
    try:
        return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    except RuntimeError:  # LLVM cannot read them on every system.
        return frozenset()


def supported_targets() -> list[Target]:
    """The targets that this processor can run, fastest first."""
    return [target for target in TARGETS.values() if _host_features().issuperset(target.features)]


def choose_target(name: str, tuning: Tuning | None = None) -> Target:
    """The target called `name`, or the fastest for "native". One that would trap is refused.

    It has the choices of `tuning`, by default those that are stored for this processor. "native"
    takes a matrix unit only after the tuner has found it right and faster on this processor.
    """
    tuning = tuning or stored_tuning(name) or Tuning()
    supported = supported_targets()
    for target in supported:
        is_native = name == "native" and (tuning.uses_matrix_unit or not target.matrix_unit)
        if not is_native and name != target.name:
            continue
        if target.matrix_unit is not MatrixUnit.AMX or machine.request_amx():
            return _tuned(target, tuning)
    others = [target.name for target in supported if target.name != name]
    choices = ", ".join(["native", *others])
    raise InputError(f"CPU target {name!r} cannot run here; choose from {choices}", "cpu_target")


def _tuned(target: Target, tuning: Tuning) -> Target:
    tile = target.integer_tile
    return replace(
        target,
        integer_tile=Tile(tuning.tile_rows or tile.rows, tile.columns),
        streamed_rows=tuning.streamed_rows or target.streamed_rows,
        streams=tuning.streams or target.streams,
        prefetch_distance=tuning.prefetch_distance or target.prefetch_distance,
        prefetch_level=tuning.prefetch_level or target.prefetch_level,
    )
