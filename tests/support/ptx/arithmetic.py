"""The instructions that each thread executes on its own registers."""

import operator

from stretto.jit.maths import maximum, minimum
from stretto.jit.values import (
    Type,
    boolean,
    constant,
    emit,
    f32,
    i8,
    i16,
    i32,
    select,
    u8,
    u16,
    u32,
)
from tests.support.ptx.handlers import TYPES, handles, intrinsic, u64
from tests.support.ptx.state import LANES, WINDOW

INTEGER = r"([su](?:16|32|64))"
PACKED_INTEGER = r"([su](?:16|32|64|16x2))"
BITS = r"(b16|b32|b64)"
FLOAT = r"(f32|f64|f32x2|f16|f16x2|bf16|bf16x2)"
ANY = r"([busf](?:16|32|64))"

OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": minimum,
    "max": maximum,
}
_ROUNDINGS = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _as_bits(name):
    """The type that moves a value of this type without looking at it."""
    return "b" + name[1:] if name[0] == "f" else name


def _double_width(type):
    bits = 16 * type.size
    return Type(f"{type.name[0]}{bits}", f"i{bits}", 2 * type.size)


@handles(r"mov\.(pred|[busf](?:16|32|64))")
def move(warp, type):
    warp.write(0, warp.read(1, _as_bits(type)))


@handles(r"pack\.b(32|64)\.([24])")
def pack(warp, bits, count):
    width = int(bits) // int(count)
    first, *others = (part.to(TYPES[f"b{bits}"]) for part in warp.sources(f"b{width}", int(count)))
    for number, part in enumerate(others, 1):
        first = first | part << number * width
    warp.write(0, first)


@handles(r"unpack\.b(32|64)\.([24])")
def unpack(warp, bits, count):
    width = int(bits) // int(count)
    whole = warp.read(int(count), f"b{bits}")
    for number in range(int(count)):
        warp.write(number, (whole >> number * width).to(TYPES[f"b{width}"]))


@handles(r"cvta\.(to\.)?(global|shared|local|const)\.u64")
def convert_address(warp, from_generic, space):
    address = warp.read(1, "u64")
    base = 0 if space == "global" else WINDOW
    warp.write(0, address - base if from_generic else address + base)


@handles(rf"selp\.{ANY}")
def choose(warp, type):
    warp.write(0, select(warp.read(3, "pred"), *warp.sources(_as_bits(type), 2)))


# Integers


@handles(rf"(add|sub|min|max)\.{PACKED_INTEGER}")
@handles(r"(and|or|xor)\.(pred|b16|b32|b64)")
def binary(warp, name, type):
    warp.write(0, OPERATORS[name](*warp.sources(type, 2)))


@handles(r"(min|max)\.relu\.(s32|s16x2)")
def rectified(warp, name, type):
    warp.write(0, maximum(OPERATORS[name](*warp.sources(type, 2)), 0))


@handles(r"not\.(pred|b16|b32|b64)")
def invert(warp, type):
    warp.write(0, ~warp.read(1, type))


@handles(r"(neg|abs)\.(s16|s32|s64)")
def integer_sign(warp, name, type):
    x = warp.read(1, type)
    warp.write(0, -x if name == "neg" else maximum(x, -x))


@handles(rf"(mul|mad)\.(lo|hi|wide)\.{INTEGER}")
def multiply(warp, name, part, type):
    a, b = warp.sources(type, 2)
    bits = 8 * a.type.size
    wide = _double_width(a.type)
    if part == "lo":
        product = a * b
    elif part == "hi":
        product = (a.to(wide) * b.to(wide) >> bits).to(a.type)
    else:
        type = f"{type[0]}{2 * bits}"
        product = a.to(TYPES[type]) * b.to(TYPES[type])
    warp.write(0, product + warp.read(3, type) if name == "mad" else product)


@handles(rf"(div|rem)\.{INTEGER}")
def divide(warp, name, type):
    """A GPU does not trap. Dividing by zero gives all ones here, and the manual leaves it open."""
    a, b = warp.sources(type, 2)
    is_signed = a.type.is_signed
    would_trap = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)
    divisor = select(would_trap, 1, b)
    result = emit(a.type, LANES, f"{'s' if is_signed else 'u'}{name} {a}, {divisor.name}")
    result = select(would_trap, -result, result)
    warp.write(0, select(b.equals(0), -1, result))


def _shift(x, amount, direction):
    """Shift by any amount. LLVM leaves those of the whole width or more undefined."""
    last = 8 * x.type.size - 1
    shifted = direction(x, minimum(amount, last).to(x.type))
    return shifted if x.type.is_signed else select(amount > last, 0, shifted)


@handles(rf"(shl)\.{BITS}")
@handles(r"(shr)\.([bus](?:16|32|64))")
def shift(warp, name, type):
    direction = operator.lshift if name == "shl" else operator.rshift
    warp.write(0, _shift(warp.read(1, type), warp.read(2, "u32"), direction))


@handles(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(warp, direction, mode):
    low, high, amount = warp.sources("b32", 3)
    amount = (amount & 31 if mode == "wrap" else minimum(amount, 32)).to(u64)
    both = high.to(u64) << 32 | low.to(u64)
    warp.write(0, (both << amount >> 32 if direction == "l" else both >> amount).to(u32))


def _ones(type, count):
    return ~_shift(constant(-1, type, LANES), count, operator.lshift)


@handles(r"bfe\.([su])(32|64)")
def extract_field(warp, sign, bits):
    x = warp.read(1, sign + bits)
    position = warp.read(2, "u32") & 255
    length = warp.read(3, "u32") & 255
    ones = _ones(TYPES[f"u{bits}"], length).to(x.type)
    shifted = _shift(x, position, operator.rshift)
    field = shifted & ones
    if sign == "s":
        top = _shift(shifted, length - 1, operator.rshift) & 1
        field = select(top.equals(1) & (length > 0), field | ~ones, field)
    warp.write(0, field)


@handles(r"bfi\.(b32|b64)")
def insert_field(warp, type):
    field, base = warp.sources(type, 2)
    position = warp.read(3, "u32") & 255
    ones = _shift(_ones(base.type, warp.read(4, "u32") & 255), position, operator.lshift)
    warp.write(0, base & ~ones | _shift(field, position, operator.lshift) & ones)


@handles(r"prmt\.b32")
def permute_bytes(warp):
    a, b, selectors = warp.sources("b32", 3)
    result = constant(0, u32)
    for number in range(4):
        selector = selectors >> 4 * number
        byte = select((selector & 4).equals(0), a, b) >> (selector & 3) * 8 & 255
        byte = select((selector & 8).equals(0), byte, (byte >> 7) * 255)
        result = result | byte << 8 * number
    warp.write(0, result)


@handles(r"lop3\.b32")
def truth_table(warp):
    a, b, c, table = warp.sources("b32", 4)
    result = constant(0, u32)
    for row in range(8):
        matching = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result = result | matching & -(table >> row & 1)
    warp.write(0, result)


@handles(r"(popc|clz|brev)\.(b32|b64)")
def count_bits(warp, name, type):
    x = warp.read(1, type)
    if name == "clz":
        warp.write(0, intrinsic("ctlz", x, constant(0, boolean)))
    else:
        warp.write(0, intrinsic("ctpop" if name == "popc" else "bitreverse", x))


def _field(x, number, type):
    return (x >> 8 * type.size * number).to(type).to(i32)


@handles(r"dp(4)a()\.([su])32\.([su])32")
@handles(r"dp(2)a\.(lo|hi)\.([su])32\.([su])32")
def dot_product(warp, count, half, a_sign, b_sign):
    a, b = warp.sources("b32", 2)
    a_type = {"4s": i8, "4u": u8, "2s": i16, "2u": u16}[count + a_sign]
    b_type = i8 if b_sign == "s" else u8
    first = 2 if half == "hi" else 0
    total = warp.read(3, "s32")
    for number in range(int(count)):
        total = total + _field(a, number, a_type) * _field(b, first + number, b_type)
    warp.write(0, total)


@handles(r"setp\.(eq|ne|lt|le|gt|ge)\.([bus](?:16|32|64))")
@handles(r"setp\.(lo|ls|hi|hs)\.(u(?:16|32|64))")
def compare_integers(warp, test, type):
    a, b = warp.sources(type, 2)
    test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test)
    sign = "" if test in ("eq", "ne") else "s" if a.type.is_signed else "u"
    warp.write(0, emit(boolean, LANES, f"icmp {sign}{test} {a}, {b.name}"))


# Floating point


@handles(r"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.(f32|f64|f16|bf16)")
def compare_floats(warp, test, unordered, type):
    a, b = warp.sources(type, 2)
    condition = {"num": "ord", "nan": "uno"}.get(test, (unordered or "o") + test)
    warp.write(0, emit(boolean, LANES, f"fcmp {condition} {a}, {b.name}"))


@handles(rf"(add|sub|mul|div)\.rn\.{FLOAT}")
def float_binary(warp, name, type):
    warp.write(0, OPERATORS[name](*warp.sources(type, 2)), type)


@handles(r"fma\.rn\.(f32|f64|f32x2)")
def fused_multiply_add(warp, type):
    warp.write(0, intrinsic("fma", *warp.sources(type, 3)))


@handles(rf"(neg|abs|sqrt\.rn|rcp\.rn)\.{FLOAT}")
def float_unary(warp, name, type):
    x = warp.read(1, type)
    if name in ("neg", "rcp.rn"):
        result = -x if name == "neg" else 1.0 / x
    else:
        result = intrinsic("fabs" if name == "abs" else "sqrt", x)
    warp.write(0, result, type)


@handles(rf"(min|max)(\.NaN)?\.{FLOAT}")
def float_extreme(warp, name, keeps_nan, type):
    llvm_name = f"{name}imum" if keeps_nan else f"{name}imumnum"
    warp.write(0, intrinsic(llvm_name, *warp.sources(type, 2)), type)


@handles(r"copysign\.(f32|f64)")
def copy_sign(warp, type):
    sign, magnitude = warp.sources(type, 2)
    warp.write(0, intrinsic("copysign", magnitude, sign))


# Conversions


@handles(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
@handles(r"cvt\.rn\.(f32|f64)\.([su](?:8|16|32|64))")
@handles(r"cvt\.rn\.(f32)\.(f64)")
@handles(r"cvt\.(f32|f64)\.(f16|bf16|f32)")
def convert(warp, to, source):
    warp.write(0, warp.read(1, source).to(TYPES[to]))


@handles(r"cvt\.rn\.(f16|bf16)\.(f32|[su]8|[su]16)")
def convert_to_half(warp, to, source):
    warp.write(0, warp.read(1, source).to(f32), to)


@handles(r"cvt\.rn\.(f16x2|bf16x2)\.f32")
def convert_to_halves(warp, to):
    high, low = warp.sources("f32", 2)
    warp.write(0, low.interleave(high), to)


@handles(r"cvt\.(r[nzmp]i)\.([su](?:8|16|32|64)|f32|f64)\.(f16|f32|f64)")
def convert_to_whole(warp, rounding, to, source):
    """Integers saturate, and NaN becomes 0."""
    whole = intrinsic(_ROUNDINGS[rounding], warp.read(1, source))
    if to[0] != "f":
        whole = intrinsic(f"fpto{to[0]}i.sat", whole, result=TYPES[to])
    warp.write(0, whole)
