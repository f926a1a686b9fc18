"""Compiling LLVM IR to an object, and loading an object into this process."""

import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from stretto.jit.targets import Target

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

_lock = threading.Lock()  # LLVM's context is shared by all threads.
_libraries: list[Any] = []  # Code stays loaded for the life of the process.


def link(code: bytes, name: str) -> int:
    """Load an object, and return the address of its function `name`."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(name)
        _libraries.append(builder.link(_linker(), f"library{len(_libraries)}"))
        return int(_libraries[-1][name])


def compile_object(text: str, target: Target) -> bytes:
    """Optimise a module of LLVM IR, and return its object file."""
    with _lock:
        machine = _machine(target)
        return bytes(machine.emit_object(_optimised(text, machine)))


def compile_ptx(text: str, target: Target) -> str:
    """Optimise a module of LLVM IR for an NVIDIA GPU, and return its PTX."""
    with _lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(text, machine)))


def _optimised(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    # A trace is already unrolled and vectorised as its author chose.
    options.loop_unrolling = False
    options.loop_vectorization = False
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = [f"+{feature}" for feature in target.features]
    if target.is_ptx:
        architecture = llvm.Target.from_triple(target.triple)
        return architecture.create_target_machine(cpu=target.name, features=",".join(features))
    if target.triple.startswith("aarch64"):
        features.append("-outline-atomics")  # which would import helpers from the C runtime
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.is_x86 else "generic",
        features=",".join(features),
        opt=2,
        reloc="static",
        codemodel="large",  # The loader may put code and constants more than 2 GB apart.
    )


@cache
def _linker() -> Any:
    """LLVM's ORC linker. MCJIT would crash on a missing symbol or a truncated object."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
