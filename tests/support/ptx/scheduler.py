"""Running a grid: block after block, and each warp of a block up to the next barrier.

Each lane has its own program counter. The lanes at the lowest one run together, up to the next
instruction that may part them or make them wait.
"""

import ctypes
from functools import cache

from stretto.jit.flow import call_address, cases, loop, when, while_
from stretto.jit.maths import ceil_divide, maximum, minimum, reduce
from stretto.jit.values import Pointer, Stored, Var, constant, i64, select, u8, u32, vector
from tests.support.ptx.faults import Kind
from tests.support.ptx.handlers import bits_of, lanes_of, native, plane_at
from tests.support.ptx.state import (
    FIRST_REGISTER,
    LANES,
    LAUNCH,
    RECORD_WORDS,
    WARP,
    Control,
    Fields,
    Word,
    report,
)

MAX_BRANCHES = 5_000_000  # of one block
_ALL = 0xFFFFFFFF


def _lowest(values, mask):
    return reduce(select(lanes_of(mask), values, _ALL), minimum)


class _Warp:
    def __init__(self, launch, number):
        self.launch = launch
        self.state = Fields.at(WARP, launch.warps + number * launch.warp_bytes)
        self.first_thread = number * LANES
        self.pcs = Stored(self.state.pcs, LANES)
        self.alive, self.at_barrier, self.waiting = (
            Stored(self.state.masks + index, 1) for index in range(3)
        )

    def start(self, block):
        state = self.state
        threads = vector(range(LANES), u32) + self.first_thread.to(u32)
        self.alive.set(bits_of(threads < self.launch.threads.to(u32)))
        for variable in (self.at_barrier, self.waiting, self.pcs, state.sync_time):
            variable.set(0)
        for counts in (state.groups, state.copies_begun, state.copies_ended):
            counts[0] = constant(0, i64, LANES)
        registers = (state.pointer + FIRST_REGISTER).cast(u32)
        for axis, position in enumerate(block):
            registers[axis * LANES] = position.to(u32).broadcast(LANES)

    def runnable(self):
        return self.alive & ~self.at_barrier & ~self.waiting

    def lanes_at(self, pc):
        return bits_of(self.pcs.equals(pc.to(u32))) & self.alive & ~self.at_barrier

    def jump(self, mask, pc):
        self.pcs.set(select(lanes_of(mask), pc.to(u32), self.pcs))

    def guarded(self, record, mask):
        """The lanes of `mask` that the instruction's predicate lets through."""
        passing = Var(mask)
        with when(record[Word.GUARD] > 0):
            predicate = plane_at(self.state, record[Word.GUARD]).load(0, LANES) & 1
            passing.set(mask & bits_of(~predicate.equals(record[Word.IS_NEGATED].to(u32))))
        return passing.get()

    def converge(self, record, mask, pc):
        """Let the lanes that the instruction names go on once all of them have reached it."""
        self.jump(mask, pc)
        first = _lowest(vector(range(LANES), u32), mask)
        members = plane_at(self.state, record[Word.OPERANDS])[first]
        is_outsider = (members >> first & 1).equals(0)
        lacks_lanes = (record[Word.OPERANDS + 1] > 0) & (self.alive < _ALL)
        report(self.launch, is_outsider | lacks_lanes, Kind.DIVERGENCE, self.first_thread)
        members = members & self.alive
        is_complete = (members & ~self.lanes_at(pc)).equals(0)
        self.waiting.set(
            select(is_complete, self.waiting & ~members, self.waiting | mask & members)
        )
        with when(is_complete):
            self.jump(members, pc + 1)

    def advance(self):
        """Run the lanes at the lowest program counter up to a control instruction, and then it."""
        launch = self.launch
        first = _lowest(self.pcs.get(), self.runnable()).to(i64)
        mask = self.lanes_at(first) & ~self.waiting
        pc = Var(first)

        def record():
            return Pointer.at(launch.code, i64) + pc * RECORD_WORDS

        with while_(lambda: (record()[Word.CONTROL] | launch.fault).equals(0)):
            active = self.guarded(record(), mask)
            launch.fault_pc.set(pc)
            call_address(record()[Word.HANDLER], record(), active, self.state.pointer)
            pc += 1
        launch.executed.set(launch.executed + pc - first + 1)
        with when(launch.fault.equals(0)):
            launch.fault_pc.set(pc)
            active = self.guarded(record(), mask)
            self.jump(mask, pc + 1)
            for control in cases(record()[Word.CONTROL], list(Control)[1:]):
                if control is Control.BRANCH:
                    self.jump(active, record()[Word.OPERANDS])
                elif control is Control.EXIT:
                    self.alive.set(self.alive & ~active)
                    self.waiting.set(0)  # Those who waited for these lanes try again.
                elif control is Control.BARRIER:
                    self.at_barrier.set(self.at_barrier | mask)
                elif control is Control.CONVERGE:
                    self.converge(record(), mask, pc)
                else:
                    report(launch, active > 0, Kind.TRAP, self.first_thread)


def _tick(launch):
    launch.clock.set(launch.clock + 1)
    launch.barrier_time.set(launch.clock)


def _run_block(launch, block):
    warps = ceil_divide(launch.threads.get(), LANES)
    _tick(launch)
    launch.block_time.set(launch.clock)
    launch.unordered_time.set(launch.launch_time)
    for offset in loop(0, launch.shared_bytes.get(), 64):
        Pointer.at(launch.shared, u8)[offset] = constant(0xFF, u8, 64)
    for number in loop(warps):
        _Warp(launch, number).start(block)

    branches = Var(0)
    barrier = Var(1)  # the program counter after the barrier that threads have reached, or 0
    with while_(lambda: (barrier > 0) & launch.fault.equals(0)):
        barrier.set(0)
        for number in loop(warps):
            warp = _Warp(launch, number)
            with while_(lambda warp=warp: (warp.runnable() > 0) & launch.fault.equals(0)):
                warp.advance()
                branches += 1
                report(launch, branches > MAX_BRANCHES, Kind.ENDLESS_LOOP, warp.first_thread)
            report(launch, warp.waiting > 0, Kind.DIVERGENCE, warp.first_thread)
            with when(warp.at_barrier > 0):
                reached = _lowest(warp.pcs.get(), warp.at_barrier.get()).to(i64)
                warp.at_barrier.set(0)
                is_apart = ~warp.lanes_at(reached).equals(warp.alive)
                is_elsewhere = (barrier > 0) & ~barrier.equals(reached)
                report(launch, is_apart | is_elsewhere, Kind.DIVERGENCE, warp.first_thread)
                barrier.set(maximum(barrier.get(), reached))
        _tick(launch)


def _run_grid():
    launch = Fields(LAUNCH, Pointer(u8, "%launch"))
    width, height = launch.grid_x.get(), launch.grid_y.get()
    for number in loop(width * height * launch.grid_z):
        with when(launch.fault.equals(0)):
            _run_block(
                launch, (number % width, number // width % height, number // width // height)
            )


@cache
def grid_runner():
    """The native function that takes the address of a `LAUNCH` record."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(native(["ptr %launch"], _run_grid))
