"""The records that Python and the interpreter's native code share."""

from enum import IntEnum, auto

import numpy as np

from stretto.jit.flow import when
from stretto.jit.values import Pointer, Stored, i64, u8, u32

LANES = 32
# A register is a plane with a 32-bit word for each lane. A 64-bit one has a second, high plane.
PLANE_BYTES = 4 * LANES
# Each warp's first registers.
SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid", "tid", "ntid") for axis in "xyz"),
    "%laneid",
]
# A kernel's own variables lie in the 4 GB from this generic address on.
WINDOW = 1 << 60
MAX_STREAMS = 128
MAX_COPIES = 128  # unfinished `cp.async` of one thread
EVERY_DEVICE = -1


class Word(IntEnum):
    """The words of an instruction's record.

    An operand is the offset of a register in its warp, the address of a constant, or a number.
    """

    HANDLER = 0
    CONTROL = auto()
    GUARD = auto()
    IS_NEGATED = auto()
    OPERANDS = auto()


RECORD_WORDS = Word.OPERANDS + 14


class Control(IntEnum):
    """The instructions that the scheduler executes itself."""

    NONE = 0
    BRANCH = auto()
    EXIT = auto()
    BARRIER = auto()
    CONVERGE = auto()  # Waits for a mask of lanes. The second operand says that none may be gone.
    TRAP = auto()


class Space(IntEnum):
    GENERIC = 0
    GLOBAL = auto()
    SHARED = auto()
    LOCAL = auto()
    CONST = auto()
    PARAM = auto()


def _record(words, **arrays):
    return np.dtype([*((name, np.int64) for name in words.split()), *arrays.values()])


# An allocation or a variable. `shadow` is 0 if races go unchecked, and `stride` separates threads'
# copies of local memory.
REGION = _record("start size host shadow space stride device")
LAUNCH = _record(
    "code warps warp_bytes threads grid_x grid_y grid_z device stream "
    "allocations allocation_count variables variable_count shared shared_bytes "
    "clock launch_time unordered_time block_time barrier_time executed "
    "fault fault_pc fault_thread fault_address fault_other",
    seen=(
        "seen",
        np.int64,
        MAX_STREAMS,
    ),  # Each stream's work before this time precedes the launch.
)
WARP = _record(
    "launch number sync_time rewriting",
    masks=("masks", np.uint32, 4),  # of lanes: alive, at a barrier, and waiting for their warp
    pcs=("pcs", np.uint32, LANES),
    located=(
        "located",
        np.int64,
        2 * LANES,
    ),  # host addresses: of an access, and of a copy's target
    results=("results", np.uint32, 4 * LANES),
    groups=("groups", np.int64, LANES),  # committed groups of `cp.async`
    copies_begun=("copies_begun", np.int64, LANES),
    copies_ended=("copies_ended", np.int64, LANES),
    copies=("copies", np.int64, LANES * MAX_COPIES * 3),  # rings of (shadow, size, group)
)
FIRST_REGISTER = -(-WARP.itemsize // PLANE_BYTES) * PLANE_BYTES


class Fields:
    """A record in traced code. A number is a variable, and an array is a pointer."""

    def __init__(self, layout, pointer):
        self._layout = layout
        self.pointer = pointer.cast(u8)

    @classmethod
    def at(cls, layout, address):
        return cls(layout, Pointer.at(address, u8))

    def __getattr__(self, name):
        dtype, offset = self._layout.fields[name]
        pointer = (self.pointer + offset).cast(i64 if dtype.base == np.int64 else u32)
        return pointer if dtype.shape else Stored(pointer, 1)


def report(launch, condition, kind, thread=0, address=0, other=0):
    """End the launch with a fault if `condition` holds. Only the first fault is kept."""
    with when(condition), when(launch.fault.equals(0)):
        launch.fault.set(kind)
        launch.fault_thread.set(thread)
        launch.fault_address.set(address)
        launch.fault_other.set(other)
