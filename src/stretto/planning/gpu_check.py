"""The quick check against the CPU that a GPU must pass before `--device auto` takes it."""

import json
import logging
import subprocess
import sys
from functools import cache

from stretto.backends import registry
from stretto.backends.gpu import diagnostics
from stretto.backends.gpu.backend import GpuBackend
from stretto.backends.interface import Device
from stretto.base.errors import DeviceError
from stretto.formats.weights import FORMATS
from stretto.jit.targets import choose_target

log = logging.getLogger(__name__)

# With -P, no file in the user's folder is imported in place of a module.
_CHILD_COMMAND = (sys.executable, "-P", "-m", "stretto.planning.gpu_check")
_TIMEOUT_SECONDS = 180  # A first start compiles the check's kernels.


@cache
def first_sound_gpu(backend: GpuBackend) -> int | None:
    """The index of the back end's first hardware GPU that computes what the CPU does, if any.

    It is found once in a process. A driver that may crash is first touched in another process.
    """
    index, complaints = _check_in_child(backend) if backend.may_crash else _check(backend)
    for complaint in complaints:
        log.warning("%s", complaint)
    return index


def _check(backend: GpuBackend) -> tuple[int | None, list[str]]:
    """The index of the first GPU that passes, and what is wrong with those before it."""
    complaints: list[str] = []
    try:
        for index, gpu in enumerate(backend.devices()):
            if gpu.is_emulated:
                continue
            if not (complaint := _complaint_about(gpu)):
                return index, complaints
            complaints.append(complaint)
    except DeviceError as error:
        complaints.append(str(error))
    return None, complaints


def _complaint_about(gpu: Device) -> str | None:
    try:
        error = diagnostics.deviation(gpu, choose_target("native"), FORMATS["Q4_0"])
    except DeviceError as failure:
        return str(failure)
    if error < diagnostics.TOLERANCE:
        return None
    return f"{gpu} computes wrong results, so it is not used; run `stretto gpu --device {gpu.name}`"


def _check_in_child(backend: GpuBackend) -> tuple[int | None, list[str]]:
    try:
        child = subprocess.run(
            [*_CHILD_COMMAND, backend.name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
        index, complaints = json.loads(child.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        fault = f"crashed with status {error.returncode}"
    except subprocess.TimeoutExpired:
        fault = f"did not end in {_TIMEOUT_SECONDS} seconds"
    except (OSError, IndexError, ValueError) as error:
        fault = f"gave no result ({error})"
    else:
        return index, complaints
    remedy = f"run `stretto gpu --device {backend.prefix}`"
    return None, [f"the check of the {backend.name} back end {fault}, so it is not used; {remedy}"]


def main(backend_name: str) -> None:
    """What the other process runs."""
    (backend,) = (each for each in registry.GPU_BACKENDS if each.name == backend_name)
    sys.stdout.write(f"\n{json.dumps(_check(backend))}\n")


if __name__ == "__main__":
    main(sys.argv[1])
