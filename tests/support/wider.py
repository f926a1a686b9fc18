"""Runs the kernels of newer x86 targets on AVX2, with the instructions that it lacks spelled out.

Their tiles, panels and register widths stay, and LLVM splits the vectors that are too wide.
"""

from dataclasses import replace

from stretto.jit import matrix_units, primitives
from stretto.jit.flow import loop, when
from stretto.jit.module import current, target
from stretto.jit.targets import TARGETS
from stretto.jit.values import Pointer, constant, i32, i64, join, u8, u16

AVX2 = TARGETS["avx2"]
STAND_INS = {
    name: replace(TARGETS[name], features=AVX2.features)
    for name in ("amx", "avx512", "avxvnni", "avx512bw")
}

_intrinsic, _pin = primitives._intrinsic, primitives._pin


def _vpdpbusd(total, unsigned, signed):
    unsigned, signed = unsigned.view(i32), signed.view(i32)
    for shift in (0, 8, 16, 24):
        total += (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
    return total


def _vpdpwssd(total, a, b):
    a, b = a.view(i32), b.view(i32)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


_HALF_WIDTH = {
    "x86.avx512.pshuf.b.512": "x86.avx2.pshuf.b",
    "x86.avx512.pmaddubs.w.512": "x86.avx2.pmadd.ub.sw",
    "x86.avx512.pmaddw.d.512": "x86.avx2.pmadd.wd",
}


def _spelled_out(name, type, lanes, *arguments):
    if name.startswith("x86.avx512.vpdpwssd"):
        return _vpdpwssd(*arguments)
    if name.startswith("x86.avx512.vpdpbusd"):
        return _vpdpbusd(*arguments)
    if name in _HALF_WIDTH:
        halves = zip(*(each.split(each.lanes // 2) for each in arguments), strict=True)
        return join([_intrinsic(_HALF_WIDTH[name], type, lanes // 2, *half) for half in halves])
    return _intrinsic(name, type, lanes, *arguments)


def _pinned(register):
    return register if target().lanes > AVX2.lanes else _pin(register)


class Amx:
    """AMX as Intel's manual defines it, with the registers on the stack of one function.

    Where the processor would raise an exception, this traps.
    """

    def __call__(self, name, *operands):
        getattr(self, name)(*operands)

    def _require(self, condition):
        current().declare("declare void @llvm.trap()")
        with when(~condition):
            current().do("call void @llvm.trap()")

    def _rows(self, tile):
        return self.config[48 + tile].to(i64)

    def _words(self, tile):
        return self.config.cast(u16)[8 + tile].to(i64) // 4

    def _at(self, tile, row):
        return self.tiles + (tile * 16 + row) * 16

    def ldtilecfg(self, record):
        self.tiles = Pointer(i32, current().variable(f"[{8 * 16 * 16} x i32]"))
        self.config = Pointer(u8, current().variable("[64 x i8]"))
        self.config[0] = record.load(0, 64)
        self._require(self.config[0].equals(1))
        for reserved in (*range(1, 16), *range(32, 48), *range(56, 64)):
            self._require(self.config[reserved].equals(0))
        for tile in range(8):
            rows, words = self._rows(tile), self._words(tile)
            self._require((rows <= 16) & (words <= 16) & rows.equals(0).equals(words.equals(0)))
            self.tilezero(tile)

    def tilerelease(self):
        self.config[0] = constant(0, u8, 64)

    def tilezero(self, tile):
        for row in loop(16):
            self._at(tile, row)[0] = constant(0, i32, 16)

    def tileloadd64(self, tile, at, stride):
        for row in loop(self._rows(tile)):
            for word in loop(self._words(tile)):
                self._at(tile, row)[word] = (at.cast(u8) + row * stride).cast(i32)[word]

    def tilestored64(self, tile, at, stride):
        for row in loop(self._rows(tile)):
            for word in loop(self._words(tile)):
                (at.cast(u8) + row * stride).cast(i32)[word] = self._at(tile, row)[word]

    def tdpbsud(self, result, signed, unsigned):
        assert len({result, signed, unsigned}) == 3
        self._require(self._rows(result).equals(self._rows(signed)))
        self._require(self._words(result).equals(self._words(unsigned)))
        self._require(self._words(signed).equals(self._rows(unsigned)))
        for row in loop(self._rows(result)):
            for quad in loop(self._words(signed)):
                total = self._at(result, row)
                codes = self._at(unsigned, quad).load(0, 16)
                total[0] = _vpdpbusd(total.load(0, 16), codes, self._at(signed, row)[quad])


def stand_in(name, monkeypatch):
    monkeypatch.setattr(primitives, "_intrinsic", _spelled_out)
    monkeypatch.setattr(primitives, "_pin", _pinned)
    monkeypatch.setattr(matrix_units, "_amx", Amx())
    return STAND_INS[name]
