"""Parsing a PTX module that has one kernel."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tests.support.ptx.faults import Fault, Kind

_HEADER = re.compile(
    r"\s*\.version (\d+)\.(\d+)\s+\.target sm_(\d+)\s+\.address_size 64\s(.*?)"
    r"(?:\.visible )?\.entry (\w+)\s*\((.*?)\)(.*?)\{(.*)\}\s*",
    re.DOTALL,
)
_PARAMETER = re.compile(r"\.param \.[busf](\d+)(?: \.ptr)?(?: \.global)?(?: \.align \d+)? (\w+)")
_TUNING = re.compile(r"\.(maxntid|reqntid|minnctapersm|maxnreg) ([\d, ]+)")
_VARIABLE = re.compile(
    r"(?:\.visible |\.extern )?\.(global|const|shared|local)\s+\.align (\d+)\s+\.[busf](\d+)\s+"
    r"([\w$]+)(?:\[(\d*)\])?(?: = \{?([^{}]*)\}?)?"
)
_REGISTERS = re.compile(r"\.reg\s+\.(?:pred|[busf](\d+))\s+(.*)")
# Braces that open or close a scope, and labels, may stand before a statement.
_STATEMENT = re.compile(r"[\s{}]*((?:[\w$]+:(?!:)[\s{}]*)*)(?:@(!?)(\S+)\s+)?(\S*)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|[^\s,{}]+")


class Variable(NamedTuple):
    name: str
    space: str
    alignment: int
    size: int | None  # None for dynamic shared memory
    contents: bytes = b""  # Zeros follow them.


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]  # with the elements of vectors one by one
    guard: str | None
    is_negated: bool
    text: str  # of its operands


@dataclass
class Entry:
    """A kernel, and the variables of its module."""

    name: str
    isa: tuple[int, int]
    architecture: int  # 80 for sm_80
    parameters: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    max_threads: int = 1024
    required_block: tuple[int, ...] | None = None
    register_bits: dict[str, int] = field(default_factory=dict)  # by name, without its number
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the instruction that each precedes
    jump_tables: dict[str, list[str]] = field(default_factory=dict)


def _match(pattern, text):
    found = pattern.fullmatch(text.strip())
    if not found:
        raise Fault(Kind.UNKNOWN, f"cannot parse {text.strip()[:200]!r}")
    return found.groups()


def number(text):
    """The bits of a literal, or None if the text is a name."""
    if text[0] != "-" and not text[0].isdigit():
        return None
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64


def _variable(text):
    space, alignment, bits, name, count, values = _match(_VARIABLE, text)
    width = int(bits) // 8
    size = None if count == "" else int(count or 1) * width
    elements = [number(value.strip()) for value in values.split(",")] if values else []
    contents = b"".join(element.to_bytes(8, "little")[:width] for element in elements)
    return Variable(name, space, int(alignment), size, contents)


def _add_statement(entry, statement):
    labels, negation, guard, opcode, rest = _STATEMENT.match(statement).groups()
    names = re.findall(r"[\w$]+", labels) if labels else []
    if opcode == ".branchtargets":
        entry.jump_tables[names.pop()] = _OPERAND.findall(rest)
    for name in names:
        entry.labels[name] = len(entry.instructions)
    if opcode == ".reg":
        bits, declared = _match(_REGISTERS, f"{opcode} {rest}")
        for name in re.findall(r"([%a-zA-Z_]+)[<\d>]*", declared):
            entry.register_bits[name] = int(bits or 1)
    elif opcode in (".shared", ".local"):
        entry.variables.append(_variable(f"{opcode} {rest}"))
    elif opcode not in ("", ".pragma", ".branchtargets"):
        instruction = Instruction(opcode, _OPERAND.findall(rest), guard, bool(negation), rest)
        entry.instructions.append(instruction)


def parse(text):
    parts = _match(_HEADER, re.sub(r"//.*", "", text))
    major, minor, architecture, variables, name, parameters, tuning, body = parts
    entry = Entry(name, (int(major), int(minor)), int(architecture))
    entry.variables = [_variable(each) for each in variables.split(";") if each.strip()]
    for parameter in filter(str.strip, parameters.split(",")):
        bits, name = _match(_PARAMETER, parameter)
        entry.parameters.append(Variable(name, "param", int(bits) // 8, int(bits) // 8))
    for line in filter(str.strip, tuning.splitlines()):
        directive, values = _match(_TUNING, line)
        sizes = [int(value) for value in values.split(",")]
        if directive == "maxntid":
            entry.max_threads = prod(sizes)
        elif directive == "reqntid":
            entry.required_block = (*sizes, 1, 1)[:3]
    for statement in body.split(";"):
        _add_statement(entry, statement)
    return entry
