"""Runs the kernels of newer x86 targets on AVX2, with the instructions that it lacks spelled out.

Their tiles, panels and register widths stay, and LLVM splits the vectors that are too wide.
"""

from dataclasses import replace

from stretto.jit import primitives
from stretto.jit.module import target
from stretto.jit.targets import TARGETS
from stretto.jit.values import i32, join

AVX2 = TARGETS["avx2"]
STAND_INS = {name: replace(TARGETS[name], features=AVX2.features) for name in ("avx512", "avxvnni")}

_intrinsic, _pin = primitives._intrinsic, primitives._pin


def _vpdpbusd(total, unsigned, signed):
    unsigned, signed = unsigned.view(i32), signed.view(i32)
    for shift in (0, 8, 16, 24):
        total += (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
    return total


def _vpdpwssd(total, a, b):
    a, b = a.view(i32), b.view(i32)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def _spelled_out(name, type, lanes, *arguments):
    if target() in STAND_INS.values() and name.startswith("x86.avx512.vpdpwssd"):
        return _vpdpwssd(*arguments)
    if target() in STAND_INS.values() and name.startswith("x86.avx512.vpdpbusd"):
        return _vpdpbusd(*arguments)
    if target() in STAND_INS.values() and name == "x86.avx512.pshuf.b.512":
        halves = zip(*(each.split(32) for each in arguments), strict=True)
        return join([_intrinsic("x86.avx2.pshuf.b", type, 32, *half) for half in halves])
    return _intrinsic(name, type, lanes, *arguments)


def _pinned(register):
    return register if target() == STAND_INS["avx512"] else _pin(register)


def stand_in(name, monkeypatch):
    monkeypatch.setattr(primitives, "_intrinsic", _spelled_out)
    monkeypatch.setattr(primitives, "_pin", _pinned)
    return STAND_INS[name]
