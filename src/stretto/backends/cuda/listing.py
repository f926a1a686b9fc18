"""The PTX of every kernel that a lowered graph may launch, which needs no GPU and no driver."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from stretto.backends.cuda.cards import Card
from stretto.backends.cuda.lowering.builder import Job
from stretto.backends.gpu.lowered import LoweredGraph
from stretto.backends.gpu.tables import Shape
from stretto.base.files import atomic_path
from stretto.graph.step import Limits
from stretto.jit.nvptx import Ptx, PtxKernel, compile_ptx
from stretto.jit.targets import Target

_SMALL_STEP_ROWS = 64  # Above this, only the largest step can have a kernel of its own.
_AMPLE_BYTES = 1 << 40


def imaginary_card(capability: tuple[int, int]) -> Card:
    """A card that has room for any model."""
    return Card(0, "imaginary", capability, 1, is_integrated=False, free_memory=_AMPLE_BYTES)


def _shapes(limits: Limits) -> Iterator[Shape]:
    """Shapes of step among which every kernel has one that it is chosen for."""
    for rows in {*range(1, min(limits.rows, _SMALL_STEP_ROWS)), limits.rows}:
        for tree_rows in {0, min(rows, limits.tree_rows)}:
            yield Shape(rows, min(rows, limits.logits_rows), tree_rows)


def kernels_of(lowered: LoweredGraph) -> list[PtxKernel]:
    """Each kernel once, in the order of the jobs."""
    shapes = list(_shapes(lowered.limits))
    kernels: dict[int, PtxKernel] = {}  # by their identity, since they are slow to hash
    for job in (*lowered.jobs, *lowered.commit_jobs):
        assert isinstance(job, Job)
        kernels |= {id(kernel): kernel for kernel, _ in map(job.plan, shapes)}
    return list(dict.fromkeys(kernels.values()))


def file_name(ptx: Ptx) -> str:
    """A name that only this text has, so that no file of other contents is replaced."""
    return f"{ptx.name}-{hashlib.sha256(ptx.text.encode()).hexdigest()[:12]}.ptx"


def write_ptx(graphs: Iterable[LoweredGraph], target: Target, folder: Path) -> list[Path]:
    """Write each kernel to a file of its own, and return the files."""
    compiled = (compile_ptx(kernel, target) for each in graphs for kernel in kernels_of(each))
    texts = {folder / file_name(ptx): ptx.text for ptx in compiled}
    for path, text in texts.items():
        with atomic_path(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
    return list(texts)
