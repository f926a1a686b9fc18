"""Runs AArch64 kernels under qemu-user, in place of the loader and the thread pool."""

import subprocess
from dataclasses import replace
from functools import cache

import numpy as np

from stretto.jit import compiler
from stretto.jit.kernel import trace
from stretto.jit.targets import TARGETS

PROGRAMS = ("qemu-aarch64", "aarch64-linux-gnu-ld", "aarch64-linux-gnu-as")
ARM_TARGETS = {
    name: replace(TARGETS[name], triple="aarch64-unknown-linux-gnu") for name in ("neon", "i8mm")
}
_PROCESSORS = {"neon": "cortex-a76", "i8mm": "max"}
_BASE = 1 << 36

# Maps the file on standard input at _BASE and runs the tiles that its first words name:
# first tile, end tile, address of the scratch memory, and then the kernel's arguments.
_START = f"""
.global _start
_start:
    mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0    // the size, from lseek
    mov x1, x0; mov x0, {_BASE}; mov x2, 3; mov x3, 17; mov x4, 0; mov x5, 0
    mov x8, 222; svc 0                                    // mmap, shared and fixed
    mov x19, x0; ldp x20, x21, [x19]
1:  add x0, x19, 24; mov x1, x20; ldr x2, [x19, 16]; bl kernel
    add x20, x20, 1; cmp x20, x21; b.lt 1b
    mov x0, 0; mov x8, 93; svc 0                          // exit
"""


class Emulated:
    def __init__(self, kernel, target, folder):
        module, self.frame = trace(kernel, target)
        self.processor = _PROCESSORS[target.name]
        self.program = folder / f"kernel{len(list(folder.iterdir()))}"
        objects = [self.program.with_suffix(suffix) for suffix in (".start.o", ".o")]
        subprocess.run([PROGRAMS[2], "-o", objects[0]], input=_START.encode(), check=True)
        objects[1].write_bytes(compiler.compile_object(module.text(), target))
        subprocess.run([PROGRAMS[1], "-static", "-o", self.program, *objects], check=True)

    def run(self, first, end, arguments):
        words, places, size = [], [], 4096
        for value in map(arguments.get, self.frame.names):
            words.append(value if isinstance(value, int) else _BASE + size)
            if not isinstance(value, int):
                places.append((size, value.reshape(-1).view(np.uint8)))
                size += value.nbytes + -value.nbytes % 64
        path = self.program.with_suffix(f".{id(words)}.image")
        image = np.memmap(path, np.uint8, "w+", shape=size + self.frame.scratch_bytes + 64)
        image[:4096].view(np.int64)[: 3 + len(words)] = [first, end, _BASE + size, *words]
        for offset, array in places:
            image[offset : offset + len(array)] = array
        with path.open("r+b") as file:
            subprocess.run(
                [PROGRAMS[0], "-cpu", self.processor, self.program], stdin=file, check=True
            )
        changed = [(a, image[at : at + len(a)]) for at, a in places]
        for array, result in [(a, r) for a, r in changed if not np.array_equal(a, r)]:
            array[:] = result
        path.unlink()

    def bind(self, **arguments):
        return lambda tile: self.run(tile, tile + 1, arguments)


class Emulator:
    def __init__(self, folder):
        self.compile_kernel = cache(lambda kernel, target: Emulated(kernel, target, folder))

    def task_list(self, pool, tasks, target):
        emulator = self

        class TaskList:
            def run(self, first=0, end=None):
                for task in tasks[first:end]:
                    if tiles := int(task.units[0]) * task.tiles_per_unit:
                        emulator.compile_kernel(task.kernel, target).run(0, tiles, task.arguments)

            def close(self):
                pass

        return TaskList()
