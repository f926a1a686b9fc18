"""The operations of the vector language whose instructions depend on the target."""

import hashlib
from collections.abc import Callable, Sequence

from stretto.jit.module import current, target
from stretto.jit.targets import Dot, Target
from stretto.jit.values import (
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    bf16,
    boolean,
    coerce,
    constant,
    emit,
    f16,
    f32,
    i8,
    i16,
    i32,
    i64,
    join,
    select,
    u8,
    u16,
    u32,
    unify,
    vector,
    vector_ir,
)

CACHE_LINE = 64
NO_CACHE = 4  # as the `level` of a prefetch: non-temporal, for data that is used once
LARGEST_HALF = 65504.0
_HALF_NAN = 0x7E00
# The instruction that looks up 16 bytes, by the size of a register in bytes.
_BYTE_SHUFFLES = {
    16: "aarch64.neon.tbl1.v16i8",
    32: "x86.avx2.pshuf.b",
    64: "x86.avx512.pshuf.b.512",
}
# Likewise, those that multiply bytes or 16-bit words, and add neighbouring products.
_BYTE_MULTIPLY_ADDS = {32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}
_WORD_MULTIPLY_ADDS = {32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}


def _intrinsic(name: str, type: Type, lanes: int, *arguments: Value) -> Value:
    result = vector_ir(type.ir, lanes)
    current().declare(f"declare {result} @llvm.{name}({', '.join(a.ir for a in arguments)})")
    return emit(type, lanes, f"call {result} @llvm.{name}({', '.join(map(str, arguments))})")


def _lanewise(name: str, *arguments: Value) -> Value:
    """Call an intrinsic that LLVM overloads for each type of vector."""
    first = arguments[0]
    suffix = first.type.name if first.lanes == 1 else f"v{first.lanes}{first.type.name}"
    return _intrinsic(f"{name}.{suffix}", first.type, first.lanes, *arguments)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the target can."""
    x, y, z = unify(a, b, c)
    return _lanewise("fma", x, y, z) if target().fused_multiply_add else x * y + z


def sqrt(x: Value) -> Value:
    return _lanewise("sqrt", x)


def absolute(x: Value) -> Value:
    return _lanewise("fabs", x)


def any_lane(mask: Value) -> Value:
    """Whether the mask is true in at least one lane."""
    return _intrinsic(f"vector.reduce.or.v{mask.lanes}i1", boolean, 1, mask)


def widen(x: Value) -> Value:
    """f16, bf16 or f32 as f32, exactly."""
    if x.type == f32:
        return x
    if x.type == bf16:
        return (x.view(u16).to(u32) << 16).view(f32)
    if target().converts_halves:
        halves = vector_ir("half", x.lanes)
        name = current().compute(f"bitcast {x} to {halves}")
        return emit(f32, x.lanes, f"fpext {halves} {name} to {vector_ir('float', x.lanes)}")
    # In integers: move the fields into place, and raise the exponent's bias from 15 to 127.
    # Infinities and NaNs, whose exponent is 31, need twice that to reach 255.
    bits = x.view(u16).to(u32)
    magnitude = (bits & 0x7FFF) << 13
    normal = magnitude + select(magnitude >= 31 << 23, constant(224 << 23, u32), 112 << 23)
    subnormal = (magnitude + (113 << 23)).view(f32) - 2.0**-14
    unsigned = select(magnitude < 1 << 23, subnormal.view(u32), normal)
    sign = bits >> 15 << 31
    return (unsigned | sign).view(f32)


def load_widened(at: Pointer, lanes: int) -> Value:
    """Bytes as i32, with one widening load for each register. LLVM would shuffle one wide load."""
    if target().is_ptx:
        return at.load(0, lanes).to(i32)
    step = min(lanes, target().lanes)
    registers = [at.load(first, step).to(i32) for first in range(0, lanes, step)]
    return join([_pin(each) if step == target().lanes else each for each in registers])


def to_half(x: Value) -> Value:
    """The nearest finite f16, ties to even. NaN stays NaN."""
    x = select(x > LARGEST_HALF, LARGEST_HALF, select(x < -LARGEST_HALF, -LARGEST_HALF, x))
    if target().converts_halves:
        halves = vector_ir("half", x.lanes)
        name = current().compute(f"fptrunc {x} to {halves}")
        return emit(f16, x.lanes, f"bitcast {halves} {name} to {vector_ir('i16', x.lanes)}")
    # In integers: lower the exponent's bias from 127 to 15, and round 13 bits away, ties to even.
    magnitude = absolute(x)
    bits = magnitude.view(u32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (magnitude + 0.5).view(u32) & 0x7FF  # the last place of 0.5 is the least f16
    half = select(magnitude < 2.0**-14, subnormal, select(x.equals(x), normal, _HALF_NAN))
    sign = x.view(u32) >> 31 << 15
    return (half | sign).to(u16).view(f16)


def wants_signed_bytes(target: Target) -> bool:
    """Whether `ByteDot` takes 8-bit codes as signed. Narrower codes are the same either way."""
    return target.dot is not Dot.VNNI


class ByteDot:
    """In each 32-bit lane, a running sum of the products of four codes with four signed bytes.

    Codes have `bits` bits, and the signed bytes lie in [-127, 127]; with 7 bits, either may also
    reach 128 in magnitude. The sum is exact. `start` is called when its value is first needed, so
    that it holds no register before.
    """

    def __init__(self, bits: int, start: Callable[[], Value]) -> None:
        self._bits = bits
        self._total = start
        self._pairs: Value | None = None  # 16-bit sums that have not been widened yet
        self._pending = 0  # how many additions those hold
        largest_pair = 2 * 127 * min(2**bits - 1, 128)
        self._capacity = (2**15 - 1) // largest_pair  # how many they can hold

    def add(self, codes: Value, activations: Value) -> None:
        """Add the products of each lane's four codes with the four bytes of `activations`."""
        activations = activations.broadcast(codes.lanes)
        if target().dot in (Dot.VNNI, Dot.SIGNED):
            dot = _vnni if target().dot is Dot.VNNI else _sdot
            self._set(_by_register(dot, self._total().broadcast(codes.lanes), codes, activations))
            return
        # All multiplications come before their additions. In turns, Zen 3 takes 8% longer.
        pairs = _by_register(_pin, _by_register(self._multiply_pairs, codes, activations))
        if self._pairs is not None:
            pairs = _by_register(_pin, (self._pairs.view(i16) + pairs.view(i16)).view(i32))
        self._pairs = pairs
        self._pending += 1
        if self._pending == self._capacity:
            self.total()

    def total(self) -> Value:
        """The sums so far, as i32."""
        if self._pairs is not None:
            widened = _by_register(_pin, _by_register(_add_pairs, self._pairs))
            self._set(_by_register(_pin, widened + self._total()))
            self._pairs = None
            self._pending = 0
        return self._total()

    def total_times(self, factor: Value) -> Value:
        """The sums so far, each times its lane of `factor`, which must fit in 16 bits."""
        if self._pairs is None or target().dot is not Dot.PAIRS:
            return self.total() * factor
        in_both_halves = factor & 0xFFFF | factor << 16  # Widening the pairs multiplies for free.
        widened = _by_register(_pin, _by_register(_multiply_words, self._pairs, in_both_halves))
        return widened + self._total() * factor

    def _set(self, total: Value) -> None:
        self._total = lambda: total

    def _multiply_pairs(self, codes: Value, activations: Value) -> Value:
        """Multiply the bytes, and add neighbouring products into 16 bits."""
        if target().dot is Dot.PLAIN:
            w = codes.view(i16)
            x = activations.view(i16)
            low_products = (w << 8 >> 8) * (x << 8 >> 8)
            return (low_products + (w >> 8) * (x >> 8)).view(i32)
        w = codes.view(i8)
        x = activations.view(i8)
        if self._bits == 8:  # Offset codes would saturate: move their signs to the activations.
            x = _with_sign(x, w)
            w = select(w < 0, -w, w)
        return _intrinsic(_BYTE_MULTIPLY_ADDS[w.lanes], i16, w.lanes // 2, w, x).view(i32)


def _with_sign(x: Value, sign: Value) -> Value:
    """Each byte of `x`, negated where `sign` is negative. Where that is 0, it may be anything."""
    if x.lanes == 32:
        return _intrinsic("x86.avx2.psign.b", i8, 32, x, sign)
    return select(sign < 0, -x, x)  # AVX-512 has a masked subtraction instead.


def _by_register(operation: Callable[..., Value], *operands: Value) -> Value:
    """Apply an operation of one register's width to each register of wider operands."""
    registers = zip(*(operand.split(target().lanes) for operand in operands), strict=True)
    return join([operation(*group) for group in registers])


def _pin(register: Value) -> Value:
    """Have this sum computed here. Left alone, LLVM defers the additions and spills the terms."""
    constraint = "v" if target().is_x86 else "w"
    call = f'call {register.ir} asm sideeffect "", "={constraint},0"({register})'
    return emit(register.type, register.lanes, call)


def _vnni(total: Value, codes: Value, activations: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
    return _pin(_intrinsic(name, i32, total.lanes, total, codes.view(i8), activations.view(i8)))


def _sdot(total: Value, codes: Value, activations: Value) -> Value:
    name = "aarch64.neon.sdot.v4i32.v16i8"
    return _intrinsic(name, i32, 4, total, codes.view(i8), activations.view(i8))


def _add_pairs(pairs: Value) -> Value:
    """The sum of the two 16-bit halves of each 32-bit lane."""
    if target().dot is Dot.PLAIN:
        return (pairs << 16 >> 16) + (pairs >> 16)
    return _multiply_words(pairs, constant(0x10001, i32, pairs.lanes))


def _multiply_words(a: Value, b: Value) -> Value:
    """In each 32-bit lane, the sum of the products of the 16-bit halves. Only x86 has it."""
    return _intrinsic(_WORD_MULTIPLY_ADDS[4 * a.lanes], i32, a.lanes, a.view(i16), b.view(i16))


def has_word_dot(target: Target) -> bool:
    """Whether `add_word_products` exists. ARM multiplies 16-bit integers no faster than f32."""
    return target.dot in (Dot.VNNI, Dot.PAIRS)


def add_word_products(total: Value, a: Value, b: Value) -> Value:
    """In each i32 lane, `total` plus the products of the two i16 of `a` with those of `b`."""

    def add(total: Value, a: Value, b: Value) -> Value:
        words = a.view(i16), b.view(i16)
        if target().dot is Dot.VNNI:
            name = f"x86.avx512.vpdpwssd.{32 * total.lanes}"
            return _intrinsic(name, i32, total.lanes, total, *words)
        name = _WORD_MULTIPLY_ADDS[4 * total.lanes]
        return _pin(total + _intrinsic(name, i32, total.lanes, *words))

    return _by_register(add, *unify(total, a, b))


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Replace each byte of 32-bit lanes by its entry in a table of at most 16."""
    entries = [*table, *[0] * (16 - len(table))]

    def shuffle(register: Value) -> Value:
        size = 4 * register.lanes
        name = _BYTE_SHUFFLES[size]
        return _intrinsic(name, u8, size, vector(entries * (size // 16), u8), register.view(u8))

    if target().is_ptx:
        return join([_look_up_by_permuting(entries, word) for word in indices.split(1)])
    if target().dot is not Dot.PLAIN and indices.lanes % target().lanes == 0:
        return _by_register(shuffle, indices).view(indices.type)
    # Without a byte shuffle, each bit of an index halves the entries that it may still name.
    codes = indices.view(u8)
    choices = [constant(entry, u8, codes.lanes) for entry in entries]
    for bit in (1, 2, 4, 8):
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [select((codes & bit).equals(0), if_0, if_1) for if_0, if_1 in pairs]
    return choices[0].view(indices.type)


def _look_up_by_permuting(entries: Sequence[int], indices: Value) -> Value:
    """`look_up_bytes` for one word, by PTX's `prmt`, whose nibbles each pick one of eight bytes."""

    def permute(*operands: Operand) -> Value:
        return _intrinsic("nvvm.prmt", u32, 1, *(coerce(each, u32) for each in operands))

    packed = bytes(entry % 256 for entry in entries)
    words = [int.from_bytes(packed[first : first + 4], "little") for first in range(0, 16, 4)]
    nibbles = permute((indices | indices >> 4).to(u32), 0, 0x4420)
    lower = permute(words[0], words[1], nibbles & 0x7777)
    upper = permute(words[2], words[3], nibbles & 0x7777)
    return permute(lower, upper, (nibbles & 0x8888) >> 1 | 0x3210).to(indices.type)


def table(numbers: tuple[float, ...], type: Type) -> Pointer:
    """The address of an array of constants in the kernel's object."""
    name = f"@{type.name}table{hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]}"
    current().declare(f"{name} = private constant {vector(numbers, type)}, align 4")
    return Pointer(type, name)


def look_up_words(words: tuple[int, ...], indices: Value) -> Value:
    """words[index] in each lane."""
    stored = table(words, u32)
    return join([stored[lane] for lane in indices.split(1)])


def prefetch(address: Pointer, size: int = CACHE_LINE, *, level: int = 1) -> None:
    """Ask for `size` bytes in the cache of that level. Any address is safe."""
    current().declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
    for offset in range(0, size, CACHE_LINE):
        line = address.cast(i8) + offset
        current().do(f"call void @llvm.prefetch.p0({line}, i32 0, i32 {4 - level}, i32 1)")


def keep_order() -> None:
    """Stop the compiler from moving memory operations past this point. It costs no instruction."""
    current().do('fence syncscope("singlethread") seq_cst')


def pause() -> None:
    """Tell the core that this is a spin loop."""
    if target().is_x86:
        current().declare("declare void @llvm.x86.sse2.pause()")
        current().do("call void @llvm.x86.sse2.pause()")
    elif target().triple.startswith(("aarch64", "arm64")):
        current().declare("declare void @llvm.aarch64.hint(i32)")
        current().do("call void @llvm.aarch64.hint(i32 1)")


class Atomic:
    """A 64-bit integer that threads share, with sequentially consistent operations."""

    def __init__(self, address: Pointer) -> None:
        self._address = address

    def load(self) -> Value:
        return emit(i64, 1, f"load atomic i64, {self._address} seq_cst, align 8")

    def exchange(self, value: Index) -> Value:
        """Store `value` and return what was there before."""
        return emit(i64, 1, f"atomicrmw xchg {self._address}, {coerce(value, i64)} seq_cst")

    def add(self, value: Index) -> Value:
        """Add `value` and return what was there before."""
        return emit(i64, 1, f"atomicrmw add {self._address}, {coerce(value, i64)} seq_cst")

    def replace(self, expected: Value, value: Value) -> Value:
        """Store `value` if `expected` is still there, and tell whether it was."""
        pair = current().compute(f"cmpxchg {self._address}, {expected}, {value} seq_cst seq_cst")
        return emit(boolean, 1, f"extractvalue {{i64, i1}} {pair}, 1")
