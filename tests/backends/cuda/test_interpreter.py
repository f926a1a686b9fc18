"""The PTX interpreter computes what the manual says, and catches a planted fault of each kind."""

from functools import partial

import numpy as np
import pytest

from tests.support.cuda.driver import FakeCuda
from tests.support.cuda.launching import real_library, run_warp
from tests.support.cuda.toolkit import ptxas
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.machine import run
from tests.support.ptx.samples import kernel

NAN = "0f7FC00000"
LANE = np.arange(32)


@pytest.fixture(params=["interpreter", "hardware"])
def warp(request):
    """Runs one warp. A real GPU, where there is one, shows whether the manual was read right."""
    return partial(run_warp, FakeCuda() if request.param == "interpreter" else real_library())


def bits(value):
    return int(np.float32(value).view(np.uint32))


def literal(value):
    return f"0f{bits(value):08X}" if isinstance(value, float) else str(value)


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("mul.hi.s32", [-2, 1 << 30], -1),
        ("mul.hi.u32", [-2, 1 << 30], (1 << 30) - 1),
        ("mad.lo.s32", [1 << 31, 3, 5], (1 << 31) + 5),
        ("div.s32", [-7, 2], -3),
        ("div.s32", [7, -1], -7),
        ("div.u32", [7, 0], -1),
        ("rem.s32", [-7, 2], -1),
        ("shl.b32", [1, 32], 0),
        ("shr.s32", [-8, 40], -1),
        ("shr.u32", [-8, 28], 15),
        ("shf.l.wrap.b32", [0x80000000, 1, 33], 3),
        ("shf.r.clamp.b32", [5, 9, 77], 9),
        ("bfe.s32", [0xF00, 8, 4], -1),
        ("bfe.u32", [0xABCD, 4, 8], 0xBC),
        ("bfe.s32", [1 << 31, 30, 8], -2),
        ("bfi.b32", [0xFF, 0x1234, 4, 4], 0x12F4),
        ("prmt.b32", [0x03820100, 0x07060504, 0x7A40], 0x07FF0400),
        ("lop3.b32", [0xF0, 0xCC, 0xAA, 0x6A], 0x6A),
        ("clz.b32", [0], 32),
        ("popc.b32", [0xF1], 5),
        ("dp4a.s32.s32", [0xFF02FD04, 0x80010101, 10], 141),
        ("dp4a.u32.s32", [0xFF000000, 0xFF000000, 0], -255),
        ("add.s16x2", [0x0001FFFF, 0x00010001], 0x00020000),
        ("fma.rn.f32", [1 + 2.0**-12, 1 + 2.0**-12, -1.0], bits(2.0**-11 + 2.0**-24)),
        ("max.f32", [NAN, -1.0], bits(-1)),
        ("max.NaN.f32", [NAN, -1.0], 0x7FFFFFFF),
        ("min.f32", [0.0, -0.0], 1 << 31),
        ("copysign.f32", [-1.0, 3.0], bits(-3)),
        ("cvt.rni.s32.f32", [2.5], 2),
        ("cvt.rzi.s32.f32", [1e20], 2**31 - 1),
        ("cvt.rzi.u32.f32", [NAN], 0),
        ("cvt.s32.s8", [0x180], -128),
        ("cvt.rn.f32.u32", [-1], bits(2.0**32)),
        ("cvt.rn.f16x2.f32", [1e6, 1 + 2.0**-11], 0x7C003C00),
        ("cvt.rn.bf16x2.f32", [-2.0, 1 + 3 * 2.0**-8], 0xC0003F82),
    ],
)
def test_an_instruction_at_its_edges(opcode, operands, expected):
    text = f"{opcode} %r0, {', '.join(map(literal, operands))}; st.global.b32 [%y], %r0;"
    result = np.zeros(1, np.uint32)
    run(kernel(text), 1, 1, 0, result)
    assert result[0] == expected % 2**32


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1", LANE ^ 5),
        ("shfl.sync.up.b32 %r0, %thread, 3, 0, -1", np.where(LANE < 3, LANE, LANE - 3)),
        ("shfl.sync.down.b32 %r0, %thread, 3, 31, -1", np.where(LANE > 28, LANE, LANE + 3)),
        ("shfl.sync.idx.b32 %r0, %thread, 2, 0x181F, -1", LANE // 8 * 8 + 2),
        ("setp.lt.u32 %p0, %thread, 5; vote.sync.ballot.b32 %r0, %p0, -1", 31),
        ("redux.sync.add.u32 %r0, %thread, -1", LANE.sum()),
    ],
)
def test_lanes_exchange_values(warp, instruction, expected):
    result = np.zeros(32, np.uint32)
    warp(kernel(f"{instruction}; st.global.b32 [%y], %r0;"), result, result)
    assert (result == expected).all()


def test_lanes_that_part_meet_again_at_a_shuffle(warp):
    """The odd lanes' loop lies after the shuffle, where LLVM puts a cold block."""
    body = """
        and.b32 %r1, %thread, 1; setp.eq.u32 %p0, %r1, 1; mov.u32 %r0, 0; mov.u32 %r2, 0;
        @%p0 bra again;
    meet:
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.global.b32 [%y], %r0; ret;
    again:
        add.s32 %r0, %r0, 3; add.s32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, %thread;
        @%p1 bra again;
        bra.uni meet;
    """
    result = np.zeros(32, np.uint32)
    warp(kernel(body), result, result)
    assert (result == np.where(LANE % 2, 0, 3 * (LANE + 1))).all()


def registers(first, count):
    return "{" + ", ".join(f"%r{first + number}" for number in range(count)) + "}"


@pytest.mark.parametrize(
    ("m", "k", "types"),
    [
        (16, 32, "s32.s8.s8.s32"),
        (16, 16, "s32.u8.s8.s32"),
        (8, 16, "s32.s8.s8.s32"),
        (16, 16, "f32.f16.f16.f32"),
        (16, 8, "f32.f16.f16.f32"),
    ],
)
def test_mma_multiplies_the_fragments_of_the_manual(warp, rng, m, k, types):
    dtypes = {"s8": np.int8, "u8": np.uint8, "f16": np.float16, "s32": np.int32, "f32": np.float32}
    _, a_type, b_type, c_type = (dtypes[name] for name in types.split("."))
    a, b, c = (
        rng.integers(-128, 128, shape).astype(dtype)
        for shape, dtype in [((m, k), a_type), ((k, 8), b_type), ((m, 8), c_type)]
    )
    per_word = 4 // a.itemsize
    group, in_group = (LANE // 4)[:, None], (LANE % 4)[:, None]

    def along_k(i, registers_per_step):
        return (
            in_group * per_word + i % per_word + i // per_word // registers_per_step * 4 * per_word
        )

    i = np.arange(m * k // 32)
    a_words = a[group + i // per_word % (m // 8) * 8, along_k(i, m // 8)].view(np.uint32)
    b_words = b[along_k(np.arange(k // 4), 1), group].view(np.uint32)
    i = np.arange(m // 4)
    place = (group + i // 2 * 8, in_group * 2 + i % 2)
    parts = [a_words, b_words, c[place].view(np.uint32)]
    words = np.zeros((32, 12), np.uint32)
    for number, part in enumerate(parts):
        words[:, 4 * number : 4 * number + part.shape[1]] = part

    body = [f"ld.global.v4.b32 {registers(4 * n, 4)}, [%x+{16 * n}];" for n in range(3)]
    fragments = [registers(4 * number, part.shape[1]) for number, part in enumerate(parts)]
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{types}"
    body.append(f"{opcode} {fragments[2]}, {', '.join(fragments)};")
    body.append(f"st.global.v4.b32 [%y], {registers(8, 4)};")
    result = np.zeros((32, 12), c_type)
    warp(kernel("\n".join(body), stride=48), words, result)
    assert (result[:, : m // 4] == (a.astype(float) @ b.astype(float) + c)[place]).all()


@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_ldmatrix_deals_rows_to_lanes(warp, modifier):
    body = f"""
        ld.global.v4.b32 {registers(0, 4)}, [%x]; st.shared.v4.b32 [%s], {registers(0, 4)};
        ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {registers(0, 4)}, [%s];
        st.global.v4.b32 [%y], {registers(0, 4)};
    """
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    result = np.zeros((32, 4, 2), np.uint16)
    warp(kernel(body, stride=16), matrices, result)
    expected = matrices.transpose(0, 2, 1) if modifier else matrices
    assert (result.transpose(1, 0, 2).reshape(4, 8, 8) == expected).all()


# Each thread copies a word to shared memory, takes its opposite's, and then reuses the tile.
REVERSAL = """
    cp.async.ca.shared.global [%s], [%x], 4;
    cp.async.commit_group;
    cp.async.wait_group 0;
    bar.sync 0; // filled
    sub.s64 %d0, %ss, %step;
    ld.shared.b32 %r0, [%d0+252];
    bar.sync 0; // read
    st.shared.b32 [%s], %r0;
    ld.shared.b32 %r1, [%s];
    st.global.b32 [%y], %r1;
"""
SKIP = "setp.lt.u32 %p0, %thread, 7; @%p0 bra after; {} after: bar.sync 0;"
SHUFFLE = "shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1;"
MMA = "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r2, %r3}, {%r0}, {%r0}, {%r0, %r0};"


def reverse(body, blocks=1):
    x = np.arange(64, dtype=np.uint32)
    y = np.zeros_like(x)
    run(kernel(body), blocks, 64, x, y)
    return y


def test_a_sound_kernel_passes():
    assert (reverse(REVERSAL) == np.arange(64)[::-1]).all()


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("bar.sync 0; // filled", "", Kind.RACE),
        ("bar.sync 0; // read", "", Kind.RACE),
        ("bar.sync 0; // filled", "bar.warp.sync -1;", Kind.RACE),
        ("st.shared.b32 [%s]", "st.shared.b32 [tile]", Kind.RACE),
        ("st.global.b32 [%y]", "st.global.b32 [%ys]", Kind.RACE),
        ("cp.async.wait_group 0;", "", Kind.MISSING_WAIT),
        ("cp.async.wait_group 0;", "cp.async.wait_group 1;", Kind.MISSING_WAIT),
        ("cp.async.commit_group;", "", Kind.MISSING_WAIT),
        ("[%d0+252]", "[%d0+254]", Kind.MISALIGNED),
        ("bar.sync 0; // read", "ld.global.v2.b32 {%r1, %r2}, [%x];", Kind.MISALIGNED),
        ("[%x], 4", "[%x+4], 4", Kind.OUT_OF_BOUNDS),
        ("[%d0+252]", "[%d0+248]", Kind.OUT_OF_BOUNDS),
        ("[%y], %r1", "[%y+-4], %r1", Kind.OUT_OF_BOUNDS),
        ("st.shared.b32 [%s]", "cvta.shared.u64 %s, %s; st.global.b32 [%s]", Kind.WRONG_SPACE),
        ("[%y], %r1;", "[%y], %r1; ld.global.nc.b32 %r1, [%y];", Kind.STALE_READ),
        ("bar.sync 0; // read", SKIP.format("bar.sync 0;"), Kind.DIVERGENCE),
        ("bar.sync 0; // read", SKIP.format(SHUFFLE), Kind.DIVERGENCE),
        ("bar.sync 0; // read", f"setp.eq.u32 %p0, %thread, 0; @%p0 ret; {MMA}", Kind.DIVERGENCE),
        ("bar.sync 0; // read", "trap;", Kind.TRAP),
        ("bar.sync 0; // read", "spin: bra spin;", Kind.ENDLESS_LOOP),
        ("bar.sync 0; // read", "ex2.approx.f32 %r0, %r0;", Kind.UNKNOWN),
        ("bar.sync 0; // read", "add.f32 %r0, %r0, %r0;", Kind.UNKNOWN),
        ("bar.sync 0; // read", "add.s32 %r0, %r0, %r0, %r0;", Kind.UNKNOWN),
        ("bar.sync 0; // read", "mov.u32 %r0, %clock;", Kind.UNKNOWN),
    ],
)
def test_a_planted_fault_is_caught(old, new, kind):
    assert old in REVERSAL
    with pytest.raises(Fault) as caught:
        reverse(REVERSAL.replace(old, new))
    assert caught.value.kind is kind


def test_blocks_may_write_the_same_value_but_not_see_each_other():
    assert (reverse(REVERSAL, blocks=2) == np.arange(64)[::-1]).all()
    for body in ("st.global.b32 [%y], %block;", "ld.global.b32 %r0, [%y]; st.global.b32 [%y], 0;"):
        with pytest.raises(Fault) as caught:
            reverse(body, blocks=2)
        assert caught.value.kind is Kind.RACE_BETWEEN_BLOCKS


def test_atomics_do_not_race_with_each_other_but_with_a_plain_read():
    assert reverse("red.global.add.u32 [%ys], %thread;", blocks=3)[0] == 3 * sum(range(64))
    with pytest.raises(Fault, match=r"race: thread 0 .*ld.global.b32"):
        reverse("red.global.add.u32 [%ys], 1; ld.global.b32 %r0, [%ys];")


def test_a_warps_barrier_orders_its_lanes():
    body = """
        st.shared.b32 [%s], %thread; bar.warp.sync -1;
        xor.b64 %d0, %s, 4; ld.shared.b32 %r0, [%d0]; st.global.b32 [%y], %r0;
    """
    assert (reverse(body) == np.arange(64) ^ 1).all()
    with pytest.raises(Fault, match="race"):
        reverse(body.replace("bar.warp.sync -1;", ""))


def test_a_short_copy_fills_with_zeros_and_unwritten_shared_memory_is_nan():
    body = """
        setp.lt.u32 %p0, %thread, 3; selp.b32 %r0, 4, 0, %p0; selp.b64 %d0, %x, 0, %p0;
        cp.async.ca.shared.global [%s], [%d0], 4, %r0; cp.async.wait_all;
        ld.shared.b32 %r0, [%s]; st.global.b32 [%y], %r0;
    """
    assert reverse(body).tolist() == [0, 1, 2] + [0] * 61
    assert np.isnan(reverse("ld.shared.b32 %r0, [%s]; st.global.b32 [%y], %r0;").view("f4")).all()


def test_the_samples_are_valid_ptx():
    assembled = ptxas(kernel(REVERSAL), 80)
    assert assembled.local_bytes == 0
    assert "LDGSTS" in assembled.disassembly()
