"""Turning a parsed kernel into the records that the scheduler runs."""

import re
from functools import cache, lru_cache

import numpy as np

from stretto.jit import memory
from tests.support.ptx import arithmetic, collectives  # noqa: F401 (They register handlers.)
from tests.support.ptx.accesses import Access
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.handlers import TYPES, handler
from tests.support.ptx.state import (
    FIRST_REGISTER,
    LANES,
    PLANE_BYTES,
    RECORD_WORDS,
    SPECIAL_REGISTERS,
    WINDOW,
    Control,
    Space,
    Word,
)
from tests.support.ptx.syntax import Instruction, number, parse

_VARIABLE_SPACING = 1 << 22
_CONSTANTS_PER_PAGE = 4096
_SPACE = r"(?:\.(global|shared|local|const|param)(?:::cta)?)?"
_HINTS = r"(?:\.(?:ca|cg|cs|lu|wb|wt|L1::\w+|L2::\w+))*"
_LOAD_OR_STORE = re.compile(
    rf"(ld|st){_SPACE}{_HINTS}(\.nc)?{_HINTS}(?:\.v([248]))?\.([bus](?:8|16|32|64)|f32|f64)"
)
_ORDERING = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?"
_ATOMIC = re.compile(rf"(atom|red){_ORDERING}{_SPACE}\.(\w+)\.(\w+)")
_COPY = re.compile(r"cp\.async\.(?:ca|cg)\.shared\.global(?:\.L2::\w+)?")
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\d+))?\]")
_CONTROLS = {"ret": Control.EXIT, "exit": Control.EXIT, "trap": Control.TRAP}
_BARRIERS = ("bar.sync", "barrier.sync", "barrier.sync.aligned")
_WITH_MEMBER_MASK = ("shfl.", "vote.", "redux.", "bar.warp.")

_pages = []
_free_constants = []


@cache
def _constant(bits, lanes=LANES):
    """The address of planes that have `bits` in their first lanes, and zeros in the others."""
    if not _free_constants:
        _pages.append(memory.allocate((_CONSTANTS_PER_PAGE, 2, LANES), np.uint32))
        _free_constants.extend(_pages[-1])
    planes = _free_constants.pop()
    planes[0, :lanes] = bits & 0xFFFFFFFF
    planes[1, :lanes] = bits >> 32
    return planes.ctypes.data


class Kernel:
    """A kernel that is ready to run on any `Machine`."""

    def __init__(self, entry):
        self.entry = entry
        # Variables lie far apart, and are aligned no better than they ask to be.
        self.addresses = {
            variable: WINDOW + index * _VARIABLE_SPACING + variable.alignment
            for index, variable in enumerate([*entry.parameters, *entry.variables], 1)
        }
        self.warp_bytes = FIRST_REGISTER
        self.sources = []  # each record's instruction
        self._words = []
        self._operands = {}
        self._wide = set()  # the operands that are 64-bit registers
        self._branches = []  # each one's word, and the label that it is to hold
        for name in [*SPECIAL_REGISTERS, "%jump", "_"]:
            self._add_register(name, 32)
        self.warp_bytes += PLANE_BYTES  # `_` may also be written as 64 bits.
        for variable, address in self.addresses.items():
            is_generic = variable.space == "global"
            self._operands[variable.name] = _constant(address if is_generic else address - WINDOW)

        starts = []
        for instruction in [*entry.instructions, Instruction("trap", [], None, False, "")]:
            starts.append(len(self.sources))
            self._instruction = instruction
            self._translate(instruction.opcode, instruction.operands)
        for word, label in self._branches:
            self._words[word] = starts[entry.labels[label]]
        self.code = np.array(self._words, np.int64)
        self.warp_bytes += PLANE_BYTES  # A 32-bit address is read with the plane after it.
        del self._words, self._operands

    def _refuse(self, reason):
        raise Fault(
            Kind.UNKNOWN, f"{reason} in {self._instruction.opcode} {self._instruction.text}"
        )

    def _add_register(self, name, bits):
        self._operands[name] = self.warp_bytes
        if bits == 64:
            self._wide.add(self.warp_bytes)
        self.warp_bytes += PLANE_BYTES * (2 if bits == 64 else 1)

    def _operand(self, text):
        if text not in self._operands:
            if (bits := number(text)) is not None:
                self._operands[text] = _constant(bits)
            elif width := self.entry.register_bits.get(text.rstrip("0123456789")):
                self._add_register(text, width)
            else:
                self._refuse(f"the operand {text}")
        return self._operands[text]

    def _record(self, address, control, operands):
        instruction = self._instruction
        guard = self._operand(instruction.guard) if instruction.guard else 0
        padding = [0] * (RECORD_WORDS - Word.OPERANDS - len(operands))
        self._words += [address, control, guard, instruction.is_negated, *operands, *padding]
        self.sources.append(instruction)

    def _call(self, opcode, texts):
        operands = [self._operand(text) for text in texts]
        found = handler(opcode, bool(operands) and operands[0] in self._wide)
        if found.operand_count != len(operands):
            self._refuse("the number of operands")
        self._record(found.address, Control.NONE, operands)

    def _branch(self, label):
        self._branches.append((len(self._words) + Word.OPERANDS, label))
        self._record(0, Control.BRANCH, [])

    def _wait(self, control, *operands):
        if self._instruction.guard:
            self._refuse("a predicate")
        self._record(0, control, operands)

    def _locate(self, address, space, access, size, sizes=None):
        base, offset = _ADDRESS.fullmatch(address).groups()
        space = Space[(space or "generic").upper()]
        operands = [self._operand(base), sizes or _constant(size), int(offset or 0), size]
        self._record(handler("locate", False).address, Control.NONE, [*operands, space, access])

    def _translate(self, opcode, operands):
        if opcode in ("bra", "bra.uni"):
            self._branch(*operands)
        elif opcode == "brx.idx":
            self._jump_table(*operands)
        elif opcode in _CONTROLS:
            self._record(0, _CONTROLS[opcode], [])
        elif opcode in _BARRIERS and operands == ["0"]:
            self._wait(Control.BARRIER)
        elif opcode.startswith(_WITH_MEMBER_MASK):
            self._wait(Control.CONVERGE, self._operand(operands[-1]), False)
            self._call(opcode, operands)
        elif opcode.startswith("mma."):
            self._wait(Control.CONVERGE, self._operand("-1"), True)
            self._call(opcode, operands)
        elif opcode.startswith("ldmatrix."):
            *registers, address = operands
            self._wait(Control.CONVERGE, self._operand("-1"), True)
            self._locate(address, "shared", Access.READ, 16, _constant(16, 8 * len(registers)))
            self._call(opcode, registers)
        elif found := _LOAD_OR_STORE.fullmatch(opcode):
            self._load_or_store(operands, *found.groups())
        elif found := _ATOMIC.fullmatch(opcode):
            kind, space, operation, type = found.groups()
            result, address, *values = operands if kind == "atom" else ["_", *operands]
            self._locate(address, space, Access.ATOMIC, TYPES[type].size)
            self._call(f"atomic.{operation}.{type}", [result, *values])
        elif _COPY.fullmatch(opcode):
            target, source, size, *source_size = operands
            (source_size,) = source_size or [size]
            self._locate(source, "global", Access.READ, int(size), self._operand(source_size))
            self._locate(target, "shared", Access.COPY, int(size))
            self._call(f"copy.{size}", [source_size])
        elif opcode == "cp.async.wait_all":
            self._call("cp.async.commit_group", [])
            self._call("cp.async.wait_group", ["0"])
        elif opcode.startswith("mov.") and len(operands) > 2:
            direction = "unpack" if self._instruction.text.startswith("{") else "pack"
            self._call(f"{direction}{opcode[3:]}.{len(operands) - 1}", operands)
        elif not opcode.startswith("prefetch."):
            self._call(opcode, operands)

    def _load_or_store(self, operands, direction, space, is_cached, count, type):
        count = int(count or 1)
        size = count * TYPES[type].size
        if direction == "ld":
            self._locate(
                operands[-1], space, Access.CACHED_READ if is_cached else Access.READ, size
            )
            self._call(f"load.{count}.{type}", operands[:-1])
        else:
            self._locate(operands[0], space, Access.WRITE, size)
            self._call(f"store.{count}.{type}", operands[1:])

    def _jump_table(self, index, table):
        unguarded = self._instruction
        for case, label in enumerate(self.entry.jump_tables[table]):
            self._call("setp.eq.u32", ["%jump", index, str(case)])
            self._instruction = unguarded._replace(guard="%jump")
            self._branch(label)
            self._instruction = unguarded
        self._record(0, Control.TRAP, [])


@lru_cache(maxsize=512)
def assemble(text):
    return Kernel(parse(text))
