"""NVIDIA's assembler takes every kernel for every architecture, and keeps it in registers."""

import re
from collections import Counter
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pytest

from stretto.backends.cuda import kernels, limits, listing
from stretto.backends.gpu import checks
from stretto.backends.gpu.diagnostics import random_matrix
from stretto.backends.interface import Stage
from stretto.formats.caches import CACHE_FORMATS
from stretto.formats.weights import FORMATS
from stretto.graph import ops
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.experts import Route, Routing
from stretto.graph.ops import Input
from stretto.graph.recurrent import Recurrence
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer
from stretto.jit.nvptx import AMPERE, PtxKernel, compile_ptx, ptx_target
from tests.support.cuda.programs import CUDA
from tests.support.cuda.toolkit import ARCHITECTURES, ptxas
from tests.support.numerics import NATIVE
from tests.support.programs import limits_for
from tests.support.ptx.syntax import parse


def kernels_of(case, context=320):
    graph = case.graph
    device = CUDA.device_for(listing.imaginary_card((8, 0)))
    stage = Stage(graph, limits_for(graph, 160, context, tree_rows=32), case.residency, device)
    return listing.kernels_of(*CUDA.lower([stage], NATIVE))


def ptx_for(kernel, architecture):
    return compile_ptx(kernel, ptx_target(divmod(architecture, 10))).text


@cache
def spilled_bytes(text, architecture):
    return ptxas(text, architecture).local_bytes


def attention(heads, kv_heads, size, keys="f16", values="f16", latent=None):
    formats = CACHE_FORMATS[keys], CACHE_FORMATS[values]
    cache = KeyValues(
        Input(kv_heads * size), latent or Input(kv_heads * size), kv_heads, None, *formats
    )
    return Attention(Input(heads * size), cache, 0.1)


def recurrence(heads, groups, key_size, value_size, is_delta):
    widths = [groups * key_size] * 2 + [heads * value_size, heads, heads]
    return Recurrence(*map(Input, widths), groups, is_delta, is_delta)


def sparse_attention():
    indexer = TopKIndexer(Input(64 * 128), Entries(Input(128), 4), 512, Input(64))
    recent, summaries = Entries(Input(512), window=128), Entries(Input(512), 4)
    return SparseAttention(Input(64 * 512), recent, 1, 512, 0.1, indexer, summaries)


# The ops whose registers grow with their sizes, at those of published models.
REAL_SIZES = {
    "heads of 64": lambda: attention(64, 8, 64),
    "heads of 128": lambda: attention(32, 8, 128),
    "heads of 128, q8_0": lambda: attention(32, 8, 128, "q8_0", "q8_0"),
    "heads of 256": lambda: attention(16, 2, 256),
    "heads of 256, q4_0": lambda: attention(16, 2, 256, "q4_0", "q4_0"),
    "heads of 256, turbo": lambda: attention(16, 2, 256, "turbo4", "turbo3"),
    "heads of 512": lambda: attention(16, 2, 512),
    "latent heads": lambda: attention(128, 1, 576, latent=512),
    "sparse heads": sparse_attention,
    "large delta net": lambda: recurrence(32, 16, 128, 128, True),
    "large Mamba-2": lambda: recurrence(64, 8, 128, 64, False),
    "512 experts": lambda: Route(Input(512), Routing(512, 10), *np.ones((2, 512), np.float32)),
    "262144 tokens": lambda: ops.Sample(Input(262_144, is_gathered=True)),
}


def wide_matmuls(folder, name):
    """A format's matmuls as a real layer has them: long rows, and gate and up as one kernel."""
    both = random_matrix(folder, FORMATS[name], 64, 4096)
    x = ops.Norm(Input(4096), np.ones(4096, np.float32), 1e-5)
    gate, up = (ops.Linear(x, both.slice(first, 32)) for first in (0, 32))
    outputs = {"y": ops.Elementwise("swiglu", gate, up), "rows": ops.Embed(both)}
    return checks.Case(name, outputs, 0)


def check_assembly(chosen):
    spills = {
        (type(kernel).__name__, architecture): spilled
        for kernel in chosen
        for architecture in ARCHITECTURES
        if (spilled := spilled_bytes(ptx_for(kernel, architecture), architecture))
    }
    assert not spills


def in_ci(names, *chosen):
    marks = {name: pytest.mark.slow if name in chosen else pytest.mark.exhaustive for name in names}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


@pytest.mark.parametrize("name", in_ci(FORMATS, "Q6_K", "F16"))
def test_a_weight_format(name, tmp_path):
    check_assembly(kernels_of(wide_matmuls(tmp_path, name)))


@pytest.mark.parametrize("name", in_ci(REAL_SIZES, "heads of 128"))
def test_an_op_at_its_real_size(name):
    check_assembly(kernels_of(checks.Case(name, {"y": REAL_SIZES[name]()}, 0), context=8192))


def checked_kernels(folder):
    found = [kernel for case in checks.op_cases(folder) for kernel in kernels_of(case)]
    return [*found, limits.OnlyRead(), limits.OnlyMultiply(64)]


@pytest.mark.exhaustive
def test_every_kernel_of_the_checks(tmp_path):
    check_assembly(checked_kernels(tmp_path))


@pytest.mark.slow
def test_one_kernel_of_each_class(tmp_path):
    check_assembly({type(kernel): kernel for kernel in checked_kernels(tmp_path)}.values())


def test_the_checks_reach_every_class_of_kernel(tmp_path):
    names = (f"{kernels.__name__}.{each.name}" for each in iter_modules(kernels.__path__))
    members = (member for name in names for member in vars(import_module(name)).values())
    classes = {each for each in members if hasattr(each, "trace") and hasattr(each, "threads")}
    classes.discard(PtxKernel)
    assert classes
    assert classes <= set(map(type, checked_kernels(tmp_path)))


def loads_from(text, parameter):
    """The opcodes of the global loads whose addresses derive from a parameter, with counts."""
    instructions = [
        (each.opcode, re.findall(r"[%\w]+", each.text)) for each in parse(text).instructions
    ]
    derived = {parameter}
    count = 0
    while len(derived) > count:
        count = len(derived)
        for opcode, names in instructions:
            if not opcode.startswith(("ld.global", "st.")) and derived.intersection(names[1:]):
                derived.add(names[0])
    loads = (each for each in instructions if each[0].startswith("ld.global"))
    return Counter(opcode for opcode, names in loads if derived.intersection(names))


def bits_of(opcode):
    count, bits = re.search(r"(?:v(\d)\.)?\D(\d+)$", opcode).groups()
    return int(count or 1) * int(bits)


@pytest.mark.parametrize("name", in_ci(FORMATS, "Q6_K", "F16"))
def test_codes_arrive_by_128_bit_loads(name, tmp_path):
    """A strip's scales are narrower. They have fewer bytes than its codes in every format."""
    matmuls = [each for each in kernels_of(wide_matmuls(tmp_path, name)) if hasattr(each, "matmul")]
    assert matmuls
    for kernel in matmuls:
        ptx = compile_ptx(kernel, AMPERE)
        place = ptx.parameters.index(kernel.matmul.sections[0].weights[0].number)
        loads = loads_from(ptx.text, f"{ptx.name}_param_{place}")
        wide = sum(count for opcode, count in loads.items() if bits_of(opcode) == 128)
        bits = sum(count * bits_of(opcode) for opcode, count in loads.items())
        assert 128 * wide >= bits / 2 > 0, loads
        if kernel.rows == 1:
            assert len(re.findall(r"LDG\S*\.128", ptxas(ptx.text, 90).disassembly())) >= wide
