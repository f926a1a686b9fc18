"""The binding's prototypes and constants, and the fake driver's, are those of `cuda.h`."""

import ctypes
import inspect
import re
from ctypes import POINTER, c_char_p, c_int, c_void_p

import pytest

from stretto.backends.cuda import binding
from tests.support.cuda import driver
from tests.support.cuda.toolkit import header

C_TYPES = {
    "int": c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "unsigned long long": ctypes.c_ulonglong,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "char *": c_char_p,
    "void *": c_void_p,
}
# Of these, Stretto calls a version before the header's, because older drivers lack that.
OLDER_VERSIONS = {"cuEventElapsedTime"}


def c_type(name):
    """The ctypes type of a type of the header. A typedef's first form is for 64-bit systems."""
    if name in C_TYPES:
        return C_TYPES[name]
    if name.endswith("*"):
        return POINTER(c_type(name[:-1].strip()))
    definition = re.search(rf"typedef\s+([\w\s]+?)\s*(\*|\{{[^}}]*\}})?\s*\b{name}\s*;", header())
    base, form = definition.groups()
    if base.startswith("enum"):
        return c_int
    return c_void_p if form == "*" else c_type(base)


def symbol_of(name):
    """The symbol that a call of `name` in C links to."""
    renamed = re.search(rf"#define {name}\s+(?:__CUDA_API_PT\w+\()?(\w+)", header())
    return renamed[1] if renamed else name


def parameters_of(name):
    declaration = re.search(rf"CUresult\s+CUDAAPI\s+{name}\s*\((.*?)\);", header(), re.DOTALL)
    parameters = [each for each in declaration[1].split(",") if each != "void"]
    words = [re.findall(r"\w+|\*", each.replace("const ", "")) for each in parameters]
    return tuple(c_type(" ".join(each[:-1])) for each in words)


def plain_name(symbol):
    """The name under which the header declares a symbol."""
    name = re.sub(r"_v\d$", "", symbol)
    alias = re.search(rf"#define (\w+)\s+{name}\n", header())
    return alias[1] if alias else name


@pytest.mark.parametrize("symbol", binding.PROTOTYPES)
def test_a_prototype_is_the_headers(symbol):
    name = plain_name(symbol)
    assert binding.PROTOTYPES[symbol] == parameters_of(name)
    assert symbol == (name if name in OLDER_VERSIONS else symbol_of(name))
    fake = inspect.signature(getattr(driver.FakeCuda(), f"_{symbol}"))
    fake.bind(*parameters_of(name))


@pytest.mark.parametrize("constants", [binding.Constant, driver.Constant])
def test_the_constants_are_the_headers(constants):
    values = {}
    for members in re.findall(r"enum\s+\w*\s*\{(.*?)\}", header(), re.DOTALL):
        value = -1
        for name, given in re.findall(r"\b(CU\w+)\s*(?:=\s*([^,]+))?", members):
            is_number = re.fullmatch(r"0x[\da-fA-F]+|0|[1-9]\d*", given.strip())
            value = int(given, 0) if is_number else value + 1
            values.setdefault(name, value if is_number or not given else None)
    for name, value in re.findall(r"#define\s+(CU\w+)\s+(0x[\da-fA-F]+)\s", header()):
        values[name] = int(value, 0)
    assert {name: values[name] for name in constants.__members__} == constants.__members__
