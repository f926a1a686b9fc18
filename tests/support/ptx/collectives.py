"""The instructions that the lanes of a warp execute together. The scheduler has gathered them."""

from stretto.jit.flow import loop, when
from stretto.jit.maths import lane_sum
from stretto.jit.primitives import widen
from stretto.jit.values import Pointer, Var, constant, f32, f64, i32, select, u16, u32, vector
from tests.support.ptx.arithmetic import OPERATORS
from tests.support.ptx.handlers import TYPES, bits_of, handles
from tests.support.ptx.state import LANES

_UNDEFINED = 0xFFFFFFFF
# For each shape and size of element: the registers of D (and C), and those of B.
_MMA_REGISTERS = {
    ("m8n8k16", 1): (2, 1),
    ("m16n8k16", 1): (4, 1),
    ("m16n8k32", 1): (4, 2),
    ("m16n8k8", 2): (4, 1),
    ("m16n8k16", 2): (4, 2),
}


def _write_results(warp, count):
    """Results wait in the warp's state, since a destination may also be a source."""
    for number in range(count):
        warp.write(number, warp.state.results.load(number * LANES, LANES))


@handles(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def shuffle(warp, mode):
    lane = vector(range(LANES), i32)
    offset = warp.read(2, "s32") & 31
    control = warp.read(3, "s32")
    segment = control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment
    source = {
        "up": lane - offset,
        "down": lane + offset,
        "bfly": lane ^ offset,
        "idx": lane & segment | offset & ~segment,
    }[mode]
    is_in_range = source >= limit if mode == "up" else source <= limit
    results = warp.state.results
    results[0] = select(is_in_range, source, lane).to(u32)
    for each in loop(LANES):
        other = results[each]
        is_present = (warp.mask & warp.plane(4)[each]) >> other & 1
        results[each] = select(is_present.equals(1), warp.plane(1)[other], _UNDEFINED)
    _write_results(warp, 1)


@handles(r"vote\.sync\.(ballot\.b32|all\.pred|any\.pred)")
def vote(warp, mode):
    members = warp.read(2, "b32") & warp.mask
    ballot = members & bits_of(warp.read(1, "pred"))
    results = {"ballot.b32": ballot, "all.pred": ballot.equals(members), "any.pred": ballot > 0}
    warp.write(0, results[mode])


@handles(r"redux\.sync\.(add|min|max)\.([su]32)")
@handles(r"redux\.sync\.(and|or|xor)\.(b32)")
def reduce_lanes(warp, name, type):
    values = warp.plane(1).cast(TYPES[type])
    for lane in loop(LANES):
        total = Var(values[lane])
        for other in warp.active_lanes():
            is_member = (warp.plane(2)[lane] >> other.to(u32) & 1).equals(1)
            with when(is_member & ~other.equals(lane)):
                total.set(OPERATORS[name](total.get(), values[other]))
        warp.state.results[lane] = total.to(u32)
    _write_results(warp, 1)


@handles(r"bar\.warp\.sync")
def order_warp(warp):
    """Order the warp's accesses to memory. A part of a warp is not credited with that."""
    alive = warp.state.masks[0]
    with when((warp.plane(0)[0] & warp.mask).equals(alive)):
        warp.launch.clock.set(warp.launch.clock + 1)
        warp.state.sync_time.set(warp.launch.clock)


@handles(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def load_matrices(warp, count, is_transposed):
    """Each eight lanes have located the rows of one matrix."""
    for lane in loop(LANES):
        for matrix in range(int(count)):
            rows = warp.state.located + 8 * matrix
            if is_transposed:
                low, high = (Pointer.at(rows[lane % 4 * 2 + n], u16)[lane // 4] for n in (0, 1))
                word = low.to(u32) | high.to(u32) << 16
            else:
                word = Pointer.at(rows[lane // 4], u32)[lane % 4]
            warp.plane(matrix)[lane] = word


@handles(r"mma\.sync\.aligned\.(m8n8k16|m16n8k16|m16n8k32)\.row\.col\.s32\.([su]8)\.([su]8)\.s32")
@handles(r"mma\.sync\.aligned\.(m16n8k8|m16n8k16)\.row\.col\.f32\.(f16|bf16)\.(f16|bf16)\.f32")
def multiply_matrices(warp, shape, a_name, b_name):
    """D = A B + C. Four neighbouring lanes hold a row of A, or a column of B, in each register.

    Floats are summed in f64 and rounded once. A GPU rounds more often, in an undocumented way.
    """
    size = TYPES[a_name].size
    results, depth = _MMA_REGISTERS[shape, size]
    halves = results // 2  # of eight rows each
    first_a = results
    first_b = first_a + halves * depth
    first_c = first_b + depth
    result_type, sum_type = (i32, i32) if size == 1 else (f32, f64)

    def line(operand, number, name):
        elements = warp.plane(operand).load(4 * number, 4).view(TYPES[name])
        return (elements if size == 1 else widen(elements)).to(sum_type)

    for lane in loop(LANES):
        for number in range(results):
            column = lane % 4 * 2 + number % 2
            products = constant(0, sum_type)
            for k in range(depth):
                a = line(first_a + k * halves + number // 2, lane // 4, a_name)
                products = products + a * line(first_b + k, column, b_name)
            start = warp.plane(first_c + number).cast(result_type)[lane]
            total = (lane_sum(products) + start.to(sum_type)).to(result_type)
            warp.state.results.cast(result_type)[lane + number * LANES] = total
    _write_results(warp, results)
