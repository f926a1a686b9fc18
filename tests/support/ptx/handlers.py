"""Finding and compiling the handler of an opcode, and what a handler sees of its warp."""

import hashlib
import re
from functools import cache
from typing import NamedTuple

from stretto.base.files import cache_folder, read_checked, write_checked
from stretto.jit import compiler
from stretto.jit.flow import loop, when
from stretto.jit.module import Module, current
from stretto.jit.primitives import widen
from stretto.jit.targets import choose_target
from stretto.jit.values import (
    Pointer,
    Type,
    Value,
    bf16,
    boolean,
    constant,
    emit,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    select,
    u8,
    u16,
    u32,
    vector_ir,
)
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.state import LANES, LAUNCH, WARP, Fields, Word

u64 = Type("u64", "i64", 8)
TYPES = {
    **{f"s{8 * each.size}": each for each in (i8, i16, i32, i64)},
    **{f"{sign}{8 * each.size}": each for each in (u8, u16, u32, u64) for sign in "ub"},
    **{each.name: each for each in (f16, bf16, f32, f64)},
}
_UNSIGNED = {each.size: each for each in (u8, u16, u32, u64)}
_HANDLERS = []


def intrinsic(name, *arguments, result=None):
    """Call one of LLVM's intrinsics. It is overloaded by its result and its first argument."""
    first = arguments[0]
    type = result or first.type
    ir = vector_ir(type.ir, first.lanes)
    suffixes = [
        f"v{first.lanes}{'f' if each.is_float else 'i'}{8 * each.size}"
        for each in ([result, first.type] if result else [type])
    ]
    callee = f"{ir} @llvm.{name}.{'.'.join(suffixes)}"
    current().declare(f"declare {callee}({', '.join(each.ir for each in arguments)})")
    return emit(type, first.lanes, f"call {callee}({', '.join(map(str, arguments))})")


def lanes_of(bits):
    return emit(boolean, LANES, f"bitcast {bits} to <{LANES} x i1>")


def bits_of(lanes):
    return emit(u32, 1, f"bitcast {lanes} to i32")


def plane_at(warp, operand):
    """The low plane of a register or a constant."""
    is_constant = operand >= 1 << 32
    return (warp.pointer + operand).unless(is_constant, Pointer.at(operand, u8)).cast(u32)


def _narrow(x, type):
    """An f32 rounded to the nearest f16 or bf16, as its bits."""
    if type is f16:
        halves = current().compute(f"fptrunc {x} to {vector_ir('half', x.lanes)}")
        cast = f"bitcast {vector_ir('half', x.lanes)} {halves} to {vector_ir('i16', x.lanes)}"
        rounded = emit(u16, x.lanes, cast)
    else:
        bits = x.view(u32)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(u16)
    return select(x.equals(x), rounded, 0x7FFF)


class Warp:
    """The warp that executes an instruction. Operands are numbered as the PTX lists them.

    Halves are read and written as f32. A packed type such as `f16x2` has two values for each lane.
    """

    def __init__(self, is_wide):
        self.state = Fields(WARP, Pointer(u8, "%warp"))
        self.launch = Fields.at(LAUNCH, self.state.launch)
        self.mask = Value(u32, 1, "%mask")
        self.is_wide = is_wide  # whether the destination is a 64-bit register
        self.operand_count = 0

    def word(self, number):
        self.operand_count = max(self.operand_count, number + 1)
        return Pointer(i64, "%record")[Word.OPERANDS + number]

    def plane(self, number):
        return plane_at(self.state, self.word(number))

    def is_active(self, lane):
        return (self.mask >> lane.to(u32) & 1).equals(1)

    def active_lanes(self):
        for lane in loop(LANES):
            with when(self.is_active(lane)):
                yield lane

    def read(self, number, name):
        plane = self.plane(number)
        bits = plane.load(0, LANES)
        if name == "pred":
            return (bits & 1).equals(1)
        type = TYPES[name.removesuffix("x2")]
        size = type.size * (2 if name.endswith("x2") else 1)
        if size == 8:
            bits = bits.to(u64) | plane.load(LANES, LANES).to(u64) << 32
        value = bits.to(_UNSIGNED[size]).view(type)
        return widen(value) if type in (f16, bf16) else value

    def sources(self, name, count):
        return [self.read(number, name) for number in range(1, 1 + count)]

    def write(self, number, value, name=""):
        """Write the active lanes. An integer that is narrower than its register is extended."""
        type = TYPES.get(name.removesuffix("x2"))
        if type in (f16, bf16):
            value = _narrow(value, type)
        elif value.type is f32:
            value = select(value.equals(value), value.view(u32), constant(0x7FFFFFFF, u32))
        elif value.type is f64:
            value = value.view(u64)
        if value.lanes > LANES:
            value = value.view(_UNSIGNED[2 * value.type.size])
        planes = [value.to(u32)]
        if self.is_wide:
            planes.append((value.to(u64) >> 32).to(u32))
        active = lanes_of(self.mask)
        target = self.plane(number)
        for offset, bits in zip((0, LANES), planes, strict=False):
            target[offset] = select(active, bits, target.load(offset, LANES))


def handles(pattern):
    """Register a function of a `Warp` and the groups of `pattern`, which matches whole opcodes."""

    def register(function):
        _HANDLERS.append((re.compile(pattern), function))
        return function

    return register


def native(parameters, body):
    """The address of the function that `body` traces."""
    target = choose_target("native")
    module = Module(target)
    with module.function("kernel", parameters, exported=True):
        body()
    text = module.text()
    # Keyed by the IR, the objects outlive edits to Stretto's own kernels.
    key = hashlib.sha256(repr((text, target, compiler.LLVM_VERSION)).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"ptx-{key[:40]}.o"
    code = read_checked(path)
    if not code:
        code = compiler.compile_object(text, target)
        write_checked(path, code)
    return compiler.link(code, "kernel")


class Handler(NamedTuple):
    address: int
    operand_count: int


@cache
def handler(opcode, is_wide):
    matches = [(each, found) for pattern, each in _HANDLERS if (found := pattern.fullmatch(opcode))]
    if not matches:
        raise Fault(Kind.UNKNOWN, f"the instruction {opcode}")
    ((function, found),) = matches
    warps = []

    def body():
        warps.append(Warp(is_wide))
        function(warps[0], *found.groups())

    address = native(["ptr %record", "i32 %mask", "ptr %warp"], body)
    return Handler(address, warps[0].operand_count)
