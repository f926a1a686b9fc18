"""Accesses to memory, and the search for races.

An access takes two records. The first, `locate`, checks each lane's address and finds its place in
the host's memory. The second moves the data.

Each byte has a shadow of two stamps: its last write, and its last read. A stamp holds a time, a
stream and a thread. The clock ticks at each launch, block and barrier, so a stamp tells whether
anything orders that access before the present one. That finds a race whichever thread came first.
"""

from enum import IntEnum, auto

from stretto.jit.flow import loop, when, while_
from stretto.jit.values import Pointer, Var, constant, i64, select, u8, u32
from tests.support.ptx.arithmetic import OPERATORS
from tests.support.ptx.faults import Kind
from tests.support.ptx.handlers import TYPES, handles, u64
from tests.support.ptx.state import (
    EVERY_DEVICE,
    LANES,
    MAX_COPIES,
    MAX_STREAMS,
    REGION,
    WINDOW,
    Fields,
    Space,
    report,
)

# From its lowest bit, a stamp has a lane (6 bits), a warp (10), a stream (7), a flag and the time.
WARP_SHIFT = 6
STREAM_SHIFT = 16
TIME_SHIFT = 24
_THREAD = (1 << STREAM_SHIFT) - 1
_LANE = (1 << WARP_SHIFT) - 1
_IS_ATOMIC = 1 << 23
_SEVERAL_LANES = 32
_UNFINISHED_COPY = 33
_SEVERAL_WARPS = _THREAD - _LANE | _SEVERAL_LANES


class Access(IntEnum):
    READ = 0
    CACHED_READ = auto()  # `ld.global.nc`
    WRITE = auto()
    ATOMIC = auto()
    COPY = auto()  # the write of a `cp.async`


class _Thread:
    """One lane's view of the stamps that others have left in a region."""

    def __init__(self, warp, lane, is_shared):
        self.state = warp.state
        self.launch = warp.launch
        self.is_shared = is_shared
        self.number = warp.state.number * LANES + lane
        self.id = warp.state.number << WARP_SHIFT | lane
        self.stamp = warp.launch.clock << TIME_SHIFT | warp.launch.stream << STREAM_SHIFT | self.id

    def is_in_warp(self, stamp):
        return ((stamp & _THREAD) >> WARP_SHIFT).equals(self.state.number)

    def conflict(self, stamp):
        """The fault that it is to disturb the access of this stamp, or 0 if that is over."""
        launch = self.launch
        time = stamp >> TIME_SHIFT
        is_own = (stamp & _THREAD).equals(self.id)
        is_synchronised = self.is_in_warp(stamp) & (time < self.state.sync_time)
        is_ordered = (time < launch.barrier_time) | is_own | is_synchronised
        in_block = select(is_ordered, constant(0, i64), Kind.RACE)
        in_block = select((stamp & _LANE).equals(_UNFINISHED_COPY), Kind.MISSING_WAIT, in_block)

        is_seen = time < launch.seen[stamp >> STREAM_SHIFT & MAX_STREAMS - 1]
        is_seen = is_seen | (time >= launch.launch_time)
        outside = select(is_seen, constant(0, i64), Kind.RACE_BETWEEN_STREAMS)
        outside = select(time >= launch.unordered_time, Kind.RACE_BETWEEN_BLOCKS, outside)
        return select(time >= launch.block_time, in_block, select(self.is_shared, 0, outside))

    def joined(self, stamp, conflict):
        """A stamp that stands for this access, and for an earlier one that it may overlap."""
        in_warp = self.stamp & ~_LANE | _SEVERAL_LANES
        several = select(self.is_in_warp(stamp), in_warp, self.stamp & ~_THREAD | _SEVERAL_WARPS)
        alone = select(conflict.equals(Kind.RACE_BETWEEN_BLOCKS), stamp, self.stamp)
        return select(conflict.equals(Kind.RACE), several, alone)


def _check_byte(thread, lane, access, address, written, read):
    """Report what an access does wrong to a byte with these stamps. Returns the new stamps."""
    launch = thread.launch
    is_read = access <= Access.CACHED_READ
    is_atomic = access.equals(Access.ATOMIC)
    with_write = thread.conflict(written)
    with_read = thread.conflict(read)
    is_race = with_write.equals(Kind.RACE) | with_write.equals(Kind.RACE_BETWEEN_BLOCKS)
    are_atomic = is_race & is_atomic & (written & _IS_ATOMIC > 0)
    # Threads may write the same value to one place. The store checks that they do.
    is_rewrite = is_race & access.equals(Access.WRITE)
    with when(is_rewrite):
        thread.state.rewriting.set(thread.state.rewriting | constant(1, i64) << lane)
        launch.fault_other.set(with_write)
    is_excused = are_atomic | is_rewrite
    is_stale = access.equals(Access.CACHED_READ) & (written >> TIME_SHIFT >= launch.launch_time)
    where = (thread.number, address)
    report(launch, (with_write > 0) & ~is_excused, with_write, *where, written)
    report(launch, (with_read > 0) & ~is_read, with_read, *where, read)
    report(launch, is_stale, Kind.STALE_READ, *where, written)

    write = thread.joined(written, with_write) & ~_IS_ATOMIC
    write = select(is_atomic, write | _IS_ATOMIC, write)
    write = select(access.equals(Access.COPY), thread.stamp & ~_LANE | _UNFINISHED_COPY, write)
    return select(is_read, written, write), select(is_read, thread.joined(read, with_read), read)


def _check_races(thread, lane, access, address, shadow, size):
    """Neighbouring bytes mostly have the same stamps, and then the same verdict."""
    old = [Var(-1), Var(-1)]
    new = [Var(0), Var(0)]
    for byte in loop(size):
        stamps = shadow + 2 * byte
        with when(~(stamps[0].equals(old[0]) & stamps[1].equals(old[1]))):
            updated = _check_byte(thread, lane, access, address + byte, stamps[0], stamps[1])
            for number in (0, 1):
                old[number].set(stamps[number])
                new[number].set(updated[number])
        stamps[0] = new[0].get()
        stamps[1] = new[1].get()


def _find_region(launch, address):
    """The address of the last region that starts at `address` or before it, or of the first."""
    is_variable = address >= WINDOW
    table = select(is_variable, launch.variables, launch.allocations)
    low = Var(0)
    high = Var(select(is_variable, launch.variable_count, launch.allocation_count))
    with while_(lambda: high - low > 1):
        middle = (low + high) // 2
        is_below = address < Fields.at(REGION, table + middle * REGION.itemsize).start
        low.set(select(is_below, low, middle))
        high.set(select(is_below, middle, high))
    return table + low * REGION.itemsize


def _copy_entry(state, lane, number):
    return state.copies + (lane * MAX_COPIES + number % MAX_COPIES) * 3


def _begin_copy(thread, lane, shadow, size):
    state = thread.state
    number = state.copies_begun[lane]
    is_full = number - state.copies_ended[lane] >= MAX_COPIES
    report(thread.launch, is_full, Kind.TOO_MANY_COPIES, thread.number)
    entry = _copy_entry(state, lane, number)
    entry[0] = shadow
    entry[1] = size
    entry[2] = state.groups[lane]
    state.copies_begun[lane] = number + 1


@handles("locate")
def locate(warp):
    """Operands: the base, each lane's size, and as numbers the offset, alignment, space, access."""
    launch = warp.launch
    base, sizes = warp.plane(0), warp.plane(1)
    offset, alignment, space, access = (warp.word(number) for number in range(2, 6))
    located = warp.state.located + select(access.equals(Access.COPY), constant(LANES, i64), 0)
    found = Var(launch.allocations.get())
    warp.state.rewriting.set(0)

    def is_inside(address, size):
        region = Fields.at(REGION, found)
        return (address >= region.start) & (address - region.start <= region.size - size)

    for lane in warp.active_lanes():
        size = sizes[lane].to(i64)
        low = base[lane].to(i64) + offset
        in_window = (low & 0xFFFFFFFF) + WINDOW
        address = select(space > Space.GLOBAL, in_window, low + (base[lane + LANES].to(i64) << 32))
        number = warp.state.number * LANES + lane
        with when(size > 0):
            with when(~is_inside(address, size)):
                found.set(_find_region(launch, address))
                report(launch, ~is_inside(address, size), Kind.OUT_OF_BOUNDS, number, address)
            region = Fields.at(REGION, found)
            is_reachable = region.device.equals(launch.device) | region.device.equals(EVERY_DEVICE)
            is_in_space = space.equals(Space.GENERIC) | space.equals(region.space)
            report(launch, ~(is_reachable & is_in_space), Kind.WRONG_SPACE, number, address)
            is_misaligned = (address & alignment - 1 > 0) | (size > alignment)
            report(launch, is_misaligned, Kind.MISALIGNED, number, address)
            position = address - region.start
            located[lane] = region.host + position + region.stride * number
            with when((region.shadow > 0) & launch.fault.equals(0)):
                thread = _Thread(warp, lane, region.space.equals(Space.SHARED))
                shadow = region.shadow + 16 * position
                _check_races(thread, lane, access, address, Pointer.at(shadow, i64), size)
                with when(access.equals(Access.COPY)):
                    _begin_copy(thread, lane, shadow, size)


def _integer_type(name):
    return TYPES[name if name[0] == "s" else f"b{8 * TYPES[name].size}"]


def _get(plane, lane, type):
    low = plane[lane]
    return low.to(u64) | plane[lane + LANES].to(u64) << 32 if type.size == 8 else low.to(type)


def _put(warp, plane, lane, value):
    plane[lane] = value.to(u32)
    if warp.is_wide:
        plane[lane + LANES] = (value.to(u64) >> 32).to(u32)


@handles(r"load\.([1248])\.(\w+)")
def load(warp, count, name):
    planes = [warp.plane(number) for number in range(int(count))]
    for lane in warp.active_lanes():
        source = Pointer.at(warp.state.located[lane], _integer_type(name))
        for number, plane in enumerate(planes):
            _put(warp, plane, lane, source[number])


@handles(r"store\.([1248])\.(\w+)")
def store(warp, count, name):
    type = TYPES[f"b{8 * TYPES[name].size}"]
    planes = [warp.plane(number) for number in range(int(count))]
    for lane in warp.active_lanes():
        target = Pointer.at(warp.state.located[lane], type)
        is_rewrite = (warp.state.rewriting >> lane & 1).equals(1)
        thread = warp.state.number * LANES + lane
        for number, plane in enumerate(planes):
            value = _get(plane, lane, type)
            differs = ~target[number].equals(value)
            report(warp.launch, is_rewrite & differs, warp.launch.fault_other.get(), thread)
            target[number] = value


@handles(r"atomic\.(add|min|max|and|or|xor|exch|cas)\.([bus](?:32|64))")
def atomic(warp, name, type):
    """Atomic sums of floats are refused, since their order would change the result."""
    unsigned = TYPES[f"b{type[1:]}"]
    for lane in warp.active_lanes():
        target = Pointer.at(warp.state.located[lane], TYPES[type])
        old = target[0]
        value = _get(warp.plane(1), lane, unsigned).to(old.type)
        if name == "cas":
            value = select(old.equals(value), _get(warp.plane(2), lane, unsigned), old)
        elif name != "exch":
            value = OPERATORS[name](old, value)
        target[0] = value
        _put(warp, warp.plane(0), lane, old)


@handles(r"copy\.(4|8|16)")
def copy(warp, size):
    """The bytes move at once, since it is a fault to touch them before the wait."""
    for lane in warp.active_lanes():
        source = Pointer.at(warp.state.located[lane], u8)
        target = Pointer.at(warp.state.located[lane + LANES], u8)
        target[0] = constant(0, u8, int(size))
        for byte in loop(warp.plane(0)[lane]):
            target[byte] = source[byte]


@handles(r"cp\.async\.commit_group")
def commit_copies(warp):
    for lane in warp.active_lanes():
        warp.state.groups[lane] = warp.state.groups[lane] + 1


@handles(r"cp\.async\.wait_group")
def wait_for_copies(warp):
    """Each thread's finished copies become its own writes, which others see after a barrier."""
    state = warp.state
    for lane in warp.active_lanes():
        stamp = _Thread(warp, lane, None).stamp
        first_unfinished_group = state.groups[lane] - warp.plane(0)[lane].to(i64)
        for number in loop(state.copies_ended[lane], state.copies_begun[lane]):
            entry = _copy_entry(state, lane, number)
            with when(entry[2] < first_unfinished_group):
                for byte in loop(entry[1]):
                    Pointer.at(entry[0], i64)[2 * byte] = stamp
                state.copies_ended[lane] = number + 1


@handles(r"membar\.(?:gl|sys)|fence\.(?:sc|acq_rel)\.(?:gpu|sys)")
def fence(warp):
    """A block that has passed a fence is trusted to have waited for the blocks that it reads."""
    warp.launch.unordered_time.set(warp.launch.block_time)
