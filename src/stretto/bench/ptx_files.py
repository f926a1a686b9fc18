"""Writing a model's CUDA kernels to files, for NVIDIA's assembler and for reading."""

import tempfile
from contextlib import closing
from pathlib import Path

from stretto.backends.cpu.backend import CPU
from stretto.backends.cuda import listing
from stretto.backends.cuda.backend import CudaBackend
from stretto.base.settings import Settings
from stretto.bench.random_llama import LLAMA_2_7B, random_llama
from stretto.formats.model_file import ModelFile
from stretto.jit.nvptx import ptx_target
from stretto.planning.devices import Devices
from stretto.planning.planner import Planner
from stretto.store.opening import open_text_model
from stretto.store.resolve import resolve


def _write(
    file: ModelFile, settings: Settings, capability: tuple[int, int], to: Path
) -> list[Path]:
    backend = CudaBackend()
    gpu = backend.device_for(listing.imaginary_card(capability))
    devices = Devices(CPU.devices()[0], gpu, shards=[], draft=None)
    plan = Planner(file, settings, None, devices).requested_plan()
    lowered = backend.lower([stage for stage in plan.stages if stage.device is gpu], plan.target)
    target = ptx_target(capability)
    assert target
    return listing.write_ptx(lowered, target, to)


def emit_ptx(
    source: str | None, settings: Settings, capability: tuple[int, int], folder: Path
) -> list[Path]:
    """Write the kernels of a model, or else of Llama 2 7B's shape, and return the files."""
    with tempfile.TemporaryDirectory() as scratch:
        if source:
            file = open_text_model(resolve(source, offline=settings.source.offline))
        else:
            file = random_llama(Path(scratch), LLAMA_2_7B)
        with closing(file):
            return _write(file, settings, capability, folder)
