"""Typed vectors and pointers. Using one emits the instruction that it reads as.

A vector may have any number of lanes: LLVM spreads it over registers. A scalar is a vector of one
lane and broadcasts, as Python's numbers do. Nothing is reassociated or contracted, so a float sum
has exactly the order in which it is written.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from stretto.jit.module import current


@dataclass(frozen=True)
class Type:
    """The type of one lane."""

    name: str
    ir: str  # LLVM's name for it, which has no sign
    size: int  # bytes

    @property
    def is_float(self) -> bool:
        return self.ir in ("float", "double")

    @property
    def is_signed(self) -> bool:
        return self.name.startswith("i")


boolean = Type("bool", "i1", 1)
i8, u8 = Type("i8", "i8", 1), Type("u8", "i8", 1)
i16, u16 = Type("i16", "i16", 2), Type("u16", "i16", 2)
i32, u32 = Type("i32", "i32", 4), Type("u32", "i32", 4)
i64 = Type("i64", "i64", 8)
f32, f64 = Type("f32", "float", 4), Type("f64", "double", 8)
# Halves are storage only: see `widen` and `to_half` in primitives.
f16, bf16 = Type("f16", "i16", 2), Type("bf16", "i16", 2)


def vector_ir(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value:
    """A vector that will exist at run time. Its operators emit instructions and return values."""

    def __init__(self, type: Type, lanes: int, name: str) -> None:
        self.type = type
        self.lanes = lanes
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @property
    def ir(self) -> str:
        return vector_ir(self.type.ir, self.lanes)

    def __str__(self) -> str:
        return f"{self.ir} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known yet: use `when` or `select`")

    def _binary(self, other: Operand, floats: str, signed: str, unsigned: str = "") -> Value:
        """Emit the opcode for this kind of type. Unsigned ones default to the signed opcode."""
        a, b = unify(self, other)
        if a.type.is_float:
            opcode = floats
        elif a.type.is_signed:
            opcode = signed
        else:
            opcode = unsigned or signed
        if not opcode or a.type in (f16, bf16):
            raise TypeError(f"{a.type.name} lacks this operation")
        return emit(boolean if "cmp" in opcode else a.type, a.lanes, f"{opcode} {a}, {b.name}")

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: Index) -> Value:
        """The quotient of two integers, neither of them negative."""
        return self._binary(other, "", "udiv")

    def __mod__(self, other: Index) -> Value:
        return self._binary(other, "", "urem")

    def __and__(self, other: Index) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: Index) -> Value:
        return self._binary(other, "", "or")

    def __xor__(self, other: Index) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Index) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Index) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oge", "icmp sge", "icmp uge")

    def equals(self, other: Operand) -> Value:
        """Lanewise equality. `==` keeps its Python meaning, so that values can be keys."""
        return self._binary(other, "fcmp oeq", "icmp eq")

    def __radd__(self, other: float) -> Value:
        return self + other

    def __rmul__(self, other: float) -> Value:
        return self * other

    def __rsub__(self, other: float) -> Value:
        return constant(other, self.type) - self

    def __rtruediv__(self, other: float) -> Value:
        return constant(other, self.type) / self

    def __neg__(self) -> Value:
        return emit(self.type, self.lanes, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def to(self, type: Type) -> Value:
        """The same number in another type. Floats are cut towards zero."""
        old = self.type
        if {old, type} & {f16, bf16}:
            raise TypeError("convert halves with `widen` and `to_half`")
        if old.ir == type.ir:
            return Value(type, self.lanes, self.name)
        if old.is_float and type.is_float:
            opcode = "fpext" if type.size > old.size else "fptrunc"
        elif old.is_float:
            opcode = "fptosi"
        elif type.is_float:
            opcode = "sitofp" if old.is_signed else "uitofp"
        elif type.size < old.size:
            opcode = "trunc"
        else:
            opcode = "sext" if old.is_signed else "zext"
        return emit(type, self.lanes, f"{opcode} {self} to {vector_ir(type.ir, self.lanes)}")

    def view(self, type: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * self.type.size // type.size
        return emit(type, lanes, f"bitcast {self} to {vector_ir(type.ir, lanes)}")

    def broadcast(self, lanes: int) -> Value:
        """A scalar in each of so many lanes. A vector of that width stays as it is."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot broadcast {self.lanes} lanes to {lanes}")
        wide = vector_ir(self.type.ir, lanes)
        first = emit(self.type, lanes, f"insertelement {wide} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        if len(lanes) == 1:
            return self[lanes[0]]
        second = f"{self.ir} poison" if other is None else other
        return emit(self.type, len(lanes), f"shufflevector {self}, {second}, {vector(lanes, i32)}")

    def __getitem__(self, which: int | slice) -> Value:
        if isinstance(which, slice):
            return self.shuffle(range(self.lanes)[which])
        if self.lanes == 1:
            return self
        return emit(self.type, 1, f"extractelement {self}, i32 {which}")

    def interleave(self, other: Value) -> Value:
        """A vector of twice the width: self[0], other[0], self[1], other[1], and so on."""
        both = join([self, other])
        return both.shuffle([lane + side for lane in range(self.lanes) for side in (0, self.lanes)])

    def split(self, lanes: int) -> list[Value]:
        """Cut the vector into vectors of `lanes` lanes."""
        return [self[first : first + lanes] for first in range(0, self.lanes, lanes)]


# What operators take: a value of run time, or a Python number, which becomes a constant.
Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int


class Var(Value):
    """A value that loops and branches may change. Each use reads its latest state."""

    def __init__(self, initial: Index) -> None:
        initial = index(initial)
        super().__init__(initial.type, initial.lanes, current().variable(initial.ir))
        self.set(initial)

    @property
    def name(self) -> str:
        return current().compute(f"load {self.ir}, ptr {self._name}")

    def get(self) -> Value:
        """The present state, which later changes leave alone."""
        return Value(self.type, self.lanes, self.name)

    def set(self, value: Operand) -> None:
        current().do(f"store {coerce(value, self.type).broadcast(self.lanes)}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


class Stored(Var):
    """A variable that lies at an address, and so takes no register between its uses."""

    def __init__(self, at: Pointer, lanes: int) -> None:
        self._at = at
        Value.__init__(self, at.type, lanes, at.name)

    @property
    def name(self) -> str:
        return self._at.load(0, self.lanes).name

    def set(self, value: Operand) -> None:
        self._at[0] = coerce(value, self.type).broadcast(self.lanes)


@dataclass(frozen=True)
class Pointer:
    """The address of an array. Offsets count elements, and nothing checks them."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @staticmethod
    def at(address: Value, type: Type) -> Pointer:
        return Pointer(type, current().compute(f"inttoptr {address} to ptr"))

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        step = index(offset).to(i64)
        return Pointer(
            self.type, current().compute(f"getelementptr {self.type.ir}, {self}, {step}")
        )

    def cast(self, type: Type) -> Pointer:
        return Pointer(type, self.name)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """This address, or `other` if `condition` holds."""
        return Pointer(self.type, current().compute(f"select {condition}, {other}, {self}"))

    def load(self, offset: Index, lanes: int) -> Value:
        """A vector of `lanes` values from `offset` on. On a CPU it need not be aligned."""
        ir = vector_ir(self.type.ir, lanes)
        alignment = current().alignment(lanes * self.type.size)
        return emit(self.type, lanes, f"load {ir}, {self + offset}, align {alignment}")

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        """Store every lane of `value`, from `offset` on."""
        stored = coerce(value, self.type)
        alignment = current().alignment(stored.lanes * self.type.size)
        current().do(f"store {stored}, {self + offset}, align {alignment}")


def emit(type: Type, lanes: int, instruction: str) -> Value:
    """Append an instruction to the kernel that is being traced, and return its result."""
    return Value(type, lanes, current().compute(instruction))


def _literal(number: float, type: Type) -> str:
    """A number as LLVM writes it: integers wrap to signed, and floats are the bits of a double."""
    if not type.is_float:
        if number != int(number):
            raise TypeError(f"{number} is not an {type.name}")
        span = 2 if type is boolean else 1 << 8 * type.size
        return str((int(number) + span // 2) % span - span // 2)
    if type is f32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def constant(number: float, type: Type, lanes: int = 1) -> Value:
    """The same number in each lane."""
    literal = _literal(number, type)
    return Value(type, lanes, literal if lanes == 1 else f"splat ({type.ir} {literal})")


def vector(numbers: Sequence[float], type: Type) -> Value:
    """A constant with one of the numbers in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], type)
    elements = ", ".join(f"{type.ir} {_literal(number, type)}" for number in numbers)
    return Value(type, len(numbers), f"<{elements}>")


def index(value: Index) -> Value:
    """A Python integer as an i64 constant. A value stays as it is."""
    return value if isinstance(value, Value) else constant(value, i64)


def coerce(value: Operand, type: Type) -> Value:
    """A Python number as a constant of `type`. A value must have that type already."""
    if not isinstance(value, Value):
        return constant(value, type)
    if value.type != type:
        raise TypeError(f"expected {type.name}, got {value.type.name}")
    return value


def unify(*operands: Operand, lanes: int = 1) -> list[Value]:
    """The operands in one type and one width."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = values[0].type
    lanes = max(lanes, *(value.lanes for value in values))
    return [
        coerce(operand, type).broadcast(lanes)
        if isinstance(operand, Value)
        else constant(operand, type, lanes)
        for operand in operands
    ]


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """In each lane, `chosen` if `condition` holds and else `otherwise`. Both are computed."""
    a, b = unify(chosen, otherwise, lanes=condition.lanes)
    return emit(a.type, a.lanes, f"select {condition}, {a}, {b}")


def join(parts: Sequence[Value]) -> Value:
    """Concatenate equally wide vectors, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    if low.lanes == 1:
        return emit(low.type, 2, f"insertelement {low.broadcast(2)}, {high}, i32 1")
    return low.shuffle(range(2 * low.lanes), high)
