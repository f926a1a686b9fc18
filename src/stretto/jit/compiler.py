"""From a traced module to loaded machine code, through a cache of objects on disk."""

import hashlib
import logging
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from stretto.base.files import cache_folder, read_checked, write_checked
from stretto.jit.module import Module
from stretto.jit.targets import Target

log = logging.getLogger(__name__)

# Part of every key: change it when the file's layout or the passes below change.
CACHE_VERSION = 1

_lock = threading.Lock()
_libraries: dict[str, Any] = {}  # by key; code stays loaded for the life of the process


def load(module: Module, name: str) -> int:
    """The address of the module's exported function."""
    text = module.text()
    # The text is what generator source and parameters come to, so no edit can leave a stale hit.
    identity = (CACHE_VERSION, llvm.llvm_version_info, module.target.features, text)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    with _lock:
        if key not in _libraries:
            path = cache_folder() / "kernels" / f"{key[:40]}.o"
            code = read_checked(path)
            if code is None:
                code = compile_object(text, module.target)
                _save(path, code)
            builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(name)
            _libraries[key] = builder.link(_linker(), key)
        return int(_libraries[key][name])


def compile_object(text: str, target: Target) -> bytes:
    machine = _machine(target)
    module = llvm.parse_assembly(text)
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{feature}" for feature in target.features]
    if target.triple.startswith("aarch64"):
        features.append("-outline-atomics")  # which would import helpers from the C runtime
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.is_x86 else "generic",
        features=",".join(features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def _save(path: Path, code: bytes) -> None:
    try:
        write_checked(path, code)
    except OSError as error:
        _warn_once(f"cannot cache kernels in {path.parent} ({error.strerror}); starts are slower")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
