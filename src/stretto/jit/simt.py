"""The operations of the vector language that only a GPU has: threads, warps and tensor cores.

Indices are i32 here. An operation of a warp needs all of its 32 threads, and a barrier needs all
threads of the block. LLVM ends the process on an intrinsic that its target lacks, so whatever
Turing lacks has a second form.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from stretto.jit.flow import when, while_
from stretto.jit.maths import maximum, minimum
from stretto.jit.module import current, target
from stretto.jit.nvptx import TURING, WIDEST_ACCESS, current_ptx
from stretto.jit.values import (
    Index,
    Pointer,
    Type,
    Value,
    Var,
    coerce,
    emit,
    f16,
    f32,
    i32,
    join,
    select,
    u32,
    vector_ir,
)

WARP = 32
LOWEST_KEY = -(2**31)  # No `sort_key` is this low, or one above it.
_MAX_I32 = 2**31 - 1
_ALL_LANES = "i32 -1"

Combine: TypeAlias = Callable[[Value, Value], Value]


def _call(name: str, result: str, *arguments: object) -> str:
    """Call an intrinsic, whose arguments are written with their types, and name its result."""
    texts = [str(argument) for argument in arguments]
    types = ", ".join(text.rpartition(" ")[0] for text in texts)
    current().declare(f"declare {result} @llvm.{name}({types})")
    call = f"call {result} @llvm.{name}({', '.join(texts)})"
    if result != "void":
        return current().compute(call)
    current().do(call)
    return ""


def thread_index() -> Value:
    """The thread's number in its block."""
    return Value(i32, 1, _call("nvvm.read.ptx.sreg.tid.x", "i32"))


def lane_index() -> Value:
    """The thread's number in its warp."""
    return thread_index() % WARP


def warp_index() -> Value:
    """The warp's number in its block."""
    return thread_index() // WARP


def block_index(axis: int) -> Value:
    """The block's number along an axis of the grid."""
    return Value(i32, 1, _call(f"nvvm.read.ptx.sreg.ctaid.{'xyz'[axis]}", "i32"))


def grid_size(axis: int) -> Value:
    """The number of blocks along an axis of the grid."""
    return Value(i32, 1, _call(f"nvvm.read.ptx.sreg.nctaid.{'xyz'[axis]}", "i32"))


def steps(
    first: Index, stop: Index, step: Index = 1, *, may_unroll: bool = True
) -> Iterator[Value]:
    """Like `flow.loop`, with an i32 counter."""
    counter = Var(coerce(first, i32))
    with while_(lambda: counter < stop, may_unroll=may_unroll):
        yield counter.get()
        counter += step


def shares(count: Index) -> Iterator[Value]:
    """Deal the numbers below `count` to the block's threads, and loop over this thread's."""
    return steps(thread_index(), count, current_ptx().threads)


def shared(type: Type, count: int) -> Pointer:
    """Reserve `count` values of the block's shared memory. They hold whatever was left there."""
    module = current_ptx()
    name = module.name("@shared")
    size = count * type.size + -count * type.size % WIDEST_ACCESS
    module.shared_bytes += size
    module.declare(f"{name} = internal addrspace(3) global [{size} x i8] undef, align 16")
    return Pointer(type, module.compute(f"addrspacecast ptr addrspace(3) {name} to ptr"))


def barrier() -> None:
    """Wait for the block's other threads, and for what they have written."""
    _call("nvvm.barrier.cta.sync.aligned.all", "void", "i32 0")


def add_atomically(at: Pointer, amount: int) -> Value:
    """Add to an i32 that the block's threads share, and return what was there before."""
    return emit(i32, 1, f'atomicrmw add {at}, i32 {amount} syncscope("block") monotonic')


def count_bits(word: Value) -> Value:
    return Value(i32, 1, _call("ctpop.i32", "i32", word))


def _shuffle(mode: str, value: Value, operand: Index) -> Value:
    if value.lanes > 1:
        return join([_shuffle(mode, each, operand) for each in value.split(1)])
    arguments = (_ALL_LANES, value.view(i32), coerce(operand, i32), f"i32 {WARP - 1}")
    return Value(i32, 1, _call(f"nvvm.shfl.sync.{mode}.i32", "i32", *arguments)).view(value.type)


def exchange(value: Value, distance: int) -> Value:
    """The 32-bit value of the lane whose number differs from this one's in the bit `distance`."""
    return _shuffle("bfly", value, distance)


def read_lane(value: Value, lane: Index) -> Value:
    """The 32-bit value that another lane of the warp has."""
    return _shuffle("idx", value, lane)


def ballot(condition: Value) -> Value:
    """A u32 with one bit for each lane of the warp, which is set if the condition holds there."""
    return Value(u32, 1, _call("nvvm.vote.ballot.sync", "i32", _ALL_LANES, condition))


def warp_reduce(value: Value, combine: Combine = operator.add, lanes: int = WARP) -> Value:
    """Combine the values of each `lanes` neighbouring lanes. All of them get the result."""
    for level in range(lanes.bit_length() - 1):
        value = combine(value, exchange(value, 1 << level))
    return value


def block_reduce(value: Value, combine: Combine = operator.add) -> Value:
    """Combine the values of all threads of a block, whose size is a power of two."""
    value = warp_reduce(value, combine)
    warps = current_ptx().threads // WARP
    if warps == 1:
        return value
    of_warps = shared(value.type, warps)
    barrier()  # In a loop, the last round's values may not have been read yet.
    with when(lane_index().equals(0)):
        of_warps[warp_index()] = value
    barrier()
    return warp_reduce(of_warps[lane_index() % warps], combine, warps)


def sort_key(x: Value) -> Value:
    """An i32 that sorts as the f32 does. Both zeros have one key, and even NaN has a place."""
    bits = (x + 0.0).view(i32)
    return maximum(select(bits < 0, bits ^ _MAX_I32, bits), LOWEST_KEY + 2)


def block_argmax(key: Value, index: Value) -> Value:
    """The `index` of the thread with the highest i32 `key`. A tie goes to the lowest index."""
    highest = block_reduce(key, maximum)
    return block_reduce(select(key.equals(highest), index, _MAX_I32), minimum)


def dot_bytes(a: Value, b: Value, start: Value) -> Value:
    """`start` plus the dot product of the four signed bytes of two words (dp4a)."""
    return Value(i32, 1, _call("nvvm.idp4a.s.s", "i32", a, b, start))


class Fragments(NamedTuple):
    """A thread's words of the operands of `mma`, for four bytes of the shared dimension.

    Lane `4 * g + t` holds bytes 4t to 4t + 3 of A's rows g and g + 8, and of B's column g. Its four
    sums are those of row g and then of row g + 8, each for columns 2t and 2t + 1.
    """

    upper: Value  # of A's row g
    lower: Value  # of A's row g + 8
    column: Value  # of B


def _mma(shape: str, sums: Value, operands: Sequence[object]) -> Value:
    result = f"{{ {', '.join([sums.type.ir] * sums.lanes)} }}"
    name = _call(f"nvvm.mma.{shape}", result, *operands, *sums.split(1))
    fields = (f"extractvalue {result} {name}, {lane}" for lane in range(sums.lanes))
    return join([emit(sums.type, 1, field) for field in fields])


def _operands(parts: Sequence[Fragments]) -> list[Value]:
    rows = [word for part in parts for word in (part.upper, part.lower)]
    return [*rows, *(part.column for part in parts)]


def mma_bytes(sums: Value, parts: Sequence[Fragments]) -> Value:
    """Add A @ B to 16 by 8 sums of i32, for signed bytes. One or two parts each have 16 of K."""
    if target() is not TURING:
        return _mma(f"m16n8k{16 * len(parts)}.row.col.s8", sums, _operands(parts))
    upper, lower = sums.split(2)
    for part in parts:
        upper = _mma("m8n8k16.row.col.s8", upper, [part.upper, part.column])
        lower = _mma("m8n8k16.row.col.s8", lower, [part.lower, part.column])
    return join([upper, lower])


def mma_halves(sums: Value, first: Fragments, second: Fragments) -> Value:
    """Add A @ B to 16 by 8 sums of f32, for f16. Each of the two parts has 8 of K."""
    assert sums.type is f32

    def multiply(sums: Value, *parts: Fragments) -> Value:
        words = (current().compute(f"bitcast {word} to <2 x half>") for word in _operands(parts))
        operands = [f"<2 x half> {word}" for word in words]
        return _mma(f"m16n8k{8 * len(parts)}.row.col.f32.f32", sums, operands)

    if target() is TURING:
        return multiply(multiply(sums, first), second)
    return multiply(sums, first, second)


def start_copy(to_shared: Pointer, from_global: Pointer) -> None:
    """Begin to copy 16 bytes. They may be read after `finish_copies` and a barrier."""
    if target() is TURING:
        to_shared.cast(u32)[0] = from_global.cast(u32).load(0, WIDEST_ACCESS // u32.size)
        return
    addresses = []
    for pointer, space in ((to_shared, "ptr addrspace(3)"), (from_global, "ptr addrspace(1)")):
        addresses.append(f"{space} {current().compute(f'addrspacecast {pointer} to {space}')}")
    _call("nvvm.cp.async.cg.shared.global.16", "void", *addresses)


def finish_copies() -> None:
    """Wait for all copies that this thread has begun."""
    if target() is not TURING:
        _call("nvvm.cp.async.commit.group", "void")
        _call("nvvm.cp.async.wait.group", "void", "i32 0")


def round_to_halves(x: Value) -> Value:
    """The nearest f16. It is cheaper than `to_half`, as it does not saturate."""
    halves = vector_ir("half", x.lanes)
    name = current().compute(f"fptrunc {x} to {halves}")
    return emit(f16, x.lanes, f"bitcast {halves} {name} to {vector_ir('i16', x.lanes)}")
