"""What the interpreter and the fake driver find."""

from enum import IntEnum, auto


class Kind(IntEnum):
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    WRONG_SPACE = auto()  # such as `ld.global` of shared memory, or of another GPU's
    RACE = auto()  # between threads of one block
    RACE_BETWEEN_BLOCKS = auto()
    RACE_BETWEEN_STREAMS = auto()
    MISSING_WAIT = auto()  # for `cp.async`
    STALE_READ = auto()  # `ld.global.nc` of what the same launch wrote
    DIVERGENCE = auto()  # at a barrier, or at an instruction for the whole warp
    TOO_MANY_COPIES = auto()  # unfinished `cp.async` of one thread
    TRAP = auto()
    ENDLESS_LOOP = auto()
    HOST_RACE = auto()  # The host changed pinned memory that a copy had yet to read.
    MISUSE = auto()  # of the driver's API
    UNKNOWN = auto()  # a statement or a call that is not modelled


class Fault(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind.name.lower().replace('_', ' ')}: {detail}")
        self.kind = kind
