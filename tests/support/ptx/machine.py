"""The memory of the interpreted GPUs, and launching a kernel on it."""

from math import prod
from typing import NamedTuple

import numpy as np

from stretto.jit import memory
from tests.support.ptx.accesses import STREAM_SHIFT, TIME_SHIFT
from tests.support.ptx.assembler import assemble
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.scheduler import grid_runner
from tests.support.ptx.state import (
    EVERY_DEVICE,
    FIRST_REGISTER,
    LANES,
    LAUNCH,
    MAX_STREAMS,
    PLANE_BYTES,
    REGION,
    SPECIAL_REGISTERS,
    Space,
)

# A shadow is 16 times as large as its memory. Larger allocations have none, and start as zeros.
MAX_SHADOWED_BYTES = 16 << 20
_FIRST_ADDRESS = 1 << 56  # above the host's addresses
_SPACING = 1 << 40
_ALIGNMENT = 256  # what the driver promises


class Order(NamedTuple):
    """Where some work runs, and for each stream the time before which its work precedes that."""

    device: int
    stream: int
    seen: np.ndarray


class Allocation(NamedTuple):
    start: int
    device: int
    data: np.ndarray
    shadow: np.ndarray | None  # (bytes, 2): the stamps of the last write and the last read


def _rounded(size):
    return -(-size // 64) * 64


class Machine:
    """Allocations, each with its own range of addresses, which is never used again."""

    def __init__(self, *, check_races=True):
        self.check_races = check_races  # in global memory; shared memory is always checked
        self.allocations = {}
        self.clock = 1
        self.executed = 0  # instructions of whole warps
        self._next_address = _FIRST_ADDRESS + _ALIGNMENT
        self._table = None
        self._scratch = {}

    def allocate(self, size, device=0):
        """New memory holds 0xFF, which is NaN in every float format."""
        data = memory.allocate(size)
        is_small = size <= MAX_SHADOWED_BYTES
        if is_small:
            data[:] = 0xFF
        shadow = np.zeros((size, 2), np.int64) if is_small and self.check_races else None
        self._next_address += _SPACING
        return self._add(Allocation(self._next_address, device, data, shadow))

    def pin(self, data):
        """Let every device reach host memory, at the host's address."""
        return self._add(Allocation(data.ctypes.data, EVERY_DEVICE, data, None))

    def _add(self, allocation):
        self.allocations[allocation.start] = allocation
        self._table = None
        return allocation

    def free(self, start):
        del self.allocations[start]
        self._table = None

    def _regions(self):
        if self._table is None:
            rows = [(0, 0, 0, 0, Space.GLOBAL, 0, EVERY_DEVICE)]
            for start, (_, device, data, shadow) in sorted(self.allocations.items()):
                stamps = 0 if shadow is None else shadow.ctypes.data
                rows.append((start, len(data), data.ctypes.data, stamps, Space.GLOBAL, 0, device))
            self._table = np.array(rows, REGION)
        return self._table

    def find(self, address):
        """The allocation that holds the address, or None."""
        table = self._regions()
        region = table[np.searchsorted(table["start"], np.int64(address), "right") - 1]
        start = int(region["start"])
        return self.allocations[start] if address < start + int(region["size"]) else None

    def access(self, address, size, order, *, writes):
        """The bytes that a copy is about to read or write, once it is checked like a kernel."""
        allocation = self.find(address)
        if not allocation or address + size > allocation.start + len(allocation.data):
            raise Fault(Kind.OUT_OF_BOUNDS, f"a copy of {size} bytes at {address:#x}")
        part = slice(address - allocation.start, address - allocation.start + size)
        if allocation.shadow is not None:
            shadow = allocation.shadow[part]
            stamps = shadow if writes else shadow[:, 0]
            if stamps.max(initial=0) >> TIME_SHIFT >= order.seen.min():
                streams = stamps >> STREAM_SHIFT & MAX_STREAMS - 1
                if (stamps >> TIME_SHIFT >= order.seen[streams]).any():
                    raise Fault(
                        Kind.RACE_BETWEEN_STREAMS, f"a copy of {size} bytes at {address:#x}"
                    )
            shadow[:, 0 if writes else 1] = self.clock << TIME_SHIFT | order.stream << STREAM_SHIFT
        return allocation.data[part]

    def _buffer(self, name, size):
        """Scratch memory that launches share."""
        if name not in self._scratch or len(self._scratch[name]) < size:
            self._scratch[name] = memory.allocate(max(2 * size, 64))
        return self._scratch[name][:size]

    def _variables(self, kernel, arguments, threads, dynamic_bytes):
        """The regions of a kernel's variables, and the size of its shared memory."""
        contents = dict(zip(kernel.entry.parameters, arguments, strict=True))
        places = {}
        totals = {"shared": 0, "private": 0}
        for variable in kernel.addresses:
            size = dynamic_bytes if variable.size is None else variable.size
            pool = "shared" if variable.space == "shared" else "private"
            places[variable] = (pool, totals[pool], size)
            totals[pool] += _rounded(size * (threads if variable.space == "local" else 1))
        buffers = {pool: self._buffer(pool, total) for pool, total in totals.items()}
        shadow = self._buffer("shadow", 16 * totals["shared"]).ctypes.data

        rows = [(0, 0, 0, 0, Space.GLOBAL, 0, EVERY_DEVICE)]
        for variable, (pool, offset, size) in places.items():
            if variable.space not in ("shared", "local"):
                initial = contents.get(variable, variable.contents).ljust(size, b"\0")
                buffers[pool][offset : offset + size] = np.frombuffer(initial, np.uint8)
            host = buffers[pool].ctypes.data + offset
            stamps = shadow + 16 * offset if pool == "shared" else 0
            stride = size if variable.space == "local" else 0
            space = Space[variable.space.upper()]
            rows.append(
                (kernel.addresses[variable], size, host, stamps, space, stride, EVERY_DEVICE)
            )
        return np.array(rows, REGION), buffers["shared"]

    def _warps(self, kernel, grid, block, launch):
        count = -(-prod(block) // LANES)
        warps = self._buffer("warps", count * kernel.warp_bytes).reshape(count, -1)
        header = warps[:, :16].view(np.int64)
        header[:, 0] = launch.ctypes.data
        header[:, 1] = range(count)
        thread = np.arange(count * LANES).reshape(count, LANES)
        position = (thread % block[0], thread // block[0] % block[1], thread // prod(block[:2]))
        end = FIRST_REGISTER + len(SPECIAL_REGISTERS) * PLANE_BYTES
        registers = warps[:, FIRST_REGISTER:end].view(np.uint32)
        for number, value in enumerate([0, 0, 0, *grid, *position, *block, thread % LANES]):
            registers[:, number * LANES : (number + 1) * LANES] = value
        return warps

    def launch(self, kernel, grid, block, arguments, order, dynamic_bytes=0):
        """Run a kernel to its end. `arguments` has the bytes of each parameter."""
        launch = np.zeros(1, LAUNCH)
        variables, shared = self._variables(kernel, arguments, prod(block), dynamic_bytes)
        allocations = self._regions()
        self.clock += 1
        fields = {
            "code": kernel.code.ctypes.data,
            "warps": self._warps(kernel, grid, block, launch).ctypes.data,
            "warp_bytes": kernel.warp_bytes,
            "threads": prod(block),
            **dict(zip(("grid_x", "grid_y", "grid_z"), grid, strict=True)),
            **order._asdict(),
            "allocations": allocations.ctypes.data,
            "allocation_count": len(allocations),
            "variables": variables.ctypes.data,
            "variable_count": len(variables),
            "shared": shared.ctypes.data,
            "shared_bytes": len(shared),
            "clock": self.clock,
            "launch_time": self.clock,
        }
        for name, value in fields.items():
            launch[name] = value
        grid_runner()(launch.ctypes.data)
        (result,) = launch
        self.clock = int(result["clock"])
        self.executed += int(result["executed"])
        if result["fault"]:
            raise Fault(Kind(result["fault"]), self._describe(kernel, result))

    def _describe(self, kernel, result):
        pc = int(result["fault_pc"])
        instruction = kernel.sources[pc]
        text = " ".join([instruction.opcode, *instruction.text.split()])
        detail = f"thread {result['fault_thread']} of {kernel.entry.name}, at `{text}`"
        address = int(result["fault_address"])
        places = {start: (each.name, each.size) for each, start in kernel.addresses.items()}
        places |= {at: ("an allocation", len(each.data)) for at, each in self.allocations.items()}
        if address and places:
            start = min(places, key=lambda start: abs(address - start))
            name, size = places[start]
            detail += f", byte {address - start} of {name}, which has {size}"
        return detail


def run(text, grid, block, *arguments):
    """Run a kernel on arrays and integers, without a driver. It may change the arrays."""
    machine = Machine()
    kernel = assemble(text)
    values = []
    copies = []
    for argument, parameter in zip(arguments, kernel.entry.parameters, strict=True):
        if isinstance(argument, np.ndarray):
            allocation = machine.allocate(argument.nbytes)
            copies.append((argument, allocation.data.view(argument.dtype).reshape(argument.shape)))
            copies[-1][1][...] = argument
            argument = allocation.start
        values.append((argument % 2 ** (8 * parameter.size)).to_bytes(parameter.size, "little"))
    grid, block = ((*np.atleast_1d(each).tolist(), 1, 1)[:3] for each in (grid, block))
    machine.launch(kernel, grid, block, values, Order(0, 0, np.ones(MAX_STREAMS, np.int64)))
    for array, copy in copies:
        array[...] = copy
