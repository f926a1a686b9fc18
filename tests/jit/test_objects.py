"""Objects for every system must import nothing: the loader has no C library to offer."""

import re
import struct
from dataclasses import replace

import pytest

from stretto.backends.cpu.kernels.attention import PagedAttention
from stretto.backends.cpu.kernels.formula import Apply, Formula, Load, Matmul
from stretto.backends.cpu.kernels.matmul import MatmulShape
from stretto.backends.cpu.kernels.recurrent import SoftmaxPool
from stretto.backends.cpu.kernels.repack import Repack
from stretto.backends.cpu.kernels.rows import EmbedRow
from stretto.backends.cpu.kernels.sparse import AttendSparsely, MergeShortlists, Shortlist
from stretto.backends.cpu.kernels.streams import SinkhornRow
from stretto.backends.cpu.lowering import Lowering
from stretto.backends.cpu.tables import StepTables
from stretto.backends.layout.activations import FLOATS
from stretto.backends.layout.panels import panels_for
from stretto.backends.residency import Residency
from stretto.formats.caches import CACHE_FORMATS
from stretto.formats.model_file import open_model
from stretto.formats.weights import FORMATS
from stretto.graph.experts import ExpertPruning
from stretto.jit.compiler import compile_object
from stretto.jit.dispatch import RunMain, RunWorker, Shutdown
from stretto.jit.kernel import trace
from stretto.jit.targets import TARGETS, object_triple
from stretto.models import build_graph
from stretto.models.lossy import Lossy
from stretto.quantisers.kernel import QuantiseBlocks
from stretto.quantisers.searches import SEARCHES
from tests.support import tiny
from tests.support.programs import limits_for

LINUX, WINDOWS = "x86_64-unknown-linux-gnu", object_triple("x86_64-pc-windows-msvc")
ARM, MAC = "aarch64-unknown-linux-gnu", "arm64-apple-darwin"
SYSTEMS = [
    *((name, LINUX) for name in ("avx512", "avxvnni", "avx2", "generic")),
    *((name, WINDOWS) for name in ("avx512", "avxvnni", "avx2", "generic")),
    *(("neon", ARM), ("generic", ARM), ("neon", MAC)),
]


def undefined_symbols(code):
    """Of a 64-bit ELF or Mach-O object."""
    if code.startswith(b"\x7fELF"):
        (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
        sections = [struct.unpack_from("<4xI16xQQI", code, start + 64 * n) for n in range(count)]
        ((_, offset, size, link),) = [section for section in sections if section[0] == 2]
        names = sections[link][1]
        symbols = struct.iter_unpack("<I2xH16x", code[offset + 24 : offset + size])
    else:
        at = 32
        while (command := struct.unpack_from("<5I", code, at))[0] != 2:
            at += command[1]
        _, _, offset, count, names = command
        symbols = struct.iter_unpack("<IxB10x", code[offset : offset + 16 * count])
    return [code[names + name :].partition(b"\0")[0] for name, section in symbols if not section]


@pytest.mark.parametrize("triple", [LINUX, WINDOWS, MAC])
def test_the_check_sees_an_import(triple):
    text = f'target triple = "{triple}" declare void @x() '
    text += "define void @f() {call void @x() ret void}"
    code = compile_object(text, replace(TARGETS["generic"], triple=triple))
    assert undefined_symbols(code) in ([b"x"], [b"_x"])


def kernels_of(graph, target):
    limits = limits_for(graph, 8, tree_rows=1)
    lowered = Lowering(graph, limits, StepTables(limits, 0), target, Residency(slots=3))
    return {job.kernel for job in lowered.jobs + lowered.commit_jobs}


@pytest.mark.parametrize(("name", "triple"), SYSTEMS)
@pytest.mark.slow
def test_no_kernel_has_an_undefined_symbol(name, triple, tmp_path):
    if triple == WINDOWS and not TARGETS["generic"].is_x86:
        pytest.skip("its stack probe needs the x86 assembler")
    target = replace(TARGETS[name], triple=triple)
    graph = build_graph(open_model(tiny.write_model(tmp_path, head_dim=256)), 64)
    kernels = kernels_of(graph, target)
    for family in ("qwen35moe", "nemotron-h-moe", "deepseek2", "gpt-oss"):
        graph = build_graph(
            open_model(tiny.FIXTURES / family / "peer.gguf"), 64, Lossy(ExpertPruning(2, 0.5))
        )
        kernels |= {
            k for k in kernels_of(graph, target) if not isinstance(k, Formula | PagedAttention)
        }
    graph = build_graph(open_model(tiny.FIXTURES / "deepseek4/peer.gguf"), 64)
    own = AttendSparsely | MergeShortlists | Shortlist | SinkhornRow | SoftmaxPool
    kernels |= {k for k in kernels_of(graph, target) if isinstance(k, own)}
    lossy = Lossy(keys=CACHE_FORMATS["tcq3"], values=CACHE_FORMATS["q8_0"], window=9)
    kernels |= kernels_of(build_graph(open_model(tmp_path / "tiny.gguf"), 64, lossy), target)
    kernels |= {Formula(Apply(f, (Load("x"),)), FLOATS) for f in ("softplus", "relu2")}
    kernels |= {RunMain(), RunWorker(), Shutdown(), Formula(Apply("gelu", (Load("x"),)), FLOATS)}
    # Only Windows imports a helper for a large frame; elsewhere the formats run in other tests.
    for format in FORMATS if triple in (WINDOWS, MAC) else ("F16", "BF16"):
        layout = panels_for(FORMATS[format], target)
        kernels |= {
            Repack(layout),
            EmbedRow(layout, 512),
            Formula(Matmul("", MatmulShape(layout, 512)), FLOATS),
        }
    kernels |= {
        QuantiseBlocks(FORMATS[name], SEARCHES[name], has_feedback)
        for name, has_feedback in (("IQ4_NL", False), ("Q5_1", True))
    }
    for kernel in kernels:
        assert undefined_symbols(compile_object(trace(kernel, target)[0].text(), target)) == [], (
            kernel
        )


@pytest.mark.parametrize(
    ("name", "triple", "instruction"),
    [
        ("amx", LINUX, rb"\xc4\xe2[\x02-\x7a]\x5e"),  # tdpbsud
        ("amx", WINDOWS, rb"\xc4\xe2[\x02-\x7a]\x5e"),
        ("avx512bw", LINUX, rb"\x62..[\x40\x48]\x04"),  # vpmaddubsw on 512 bits
        ("i8mm", ARM, rb"[\xa4-\xa7][\x80-\x9f]\x4e"),  # smmla
        ("i8mm", MAC, rb"[\xa4-\xa7][\x80-\x9f]\x4e"),
    ],
)
@pytest.mark.slow
def test_the_real_instructions_of_a_matmul_compile(name, triple, instruction):
    if triple == WINDOWS and not TARGETS["generic"].is_x86:
        pytest.skip("its stack probe needs the x86 assembler")
    target = replace(TARGETS[name], triple=triple)
    for format in ("Q8_0", "Q3_K"):
        shape = MatmulShape(panels_for(FORMATS[format], target), 512)
        code = compile_object(trace(Formula(Matmul("", shape), FLOATS), target)[0].text(), target)
        assert undefined_symbols(code) == []
        assert re.search(instruction, code, re.DOTALL)
