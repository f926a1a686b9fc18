"""The NVIDIA GPUs that the driver lists, and the messages for the ways in which they fail."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from stretto.backends.cuda import binding
from stretto.backends.cuda.binding import Constant, Cuda, CudaError
from stretto.base.errors import DeviceError

MIN_DRIVER_VERSION = 11040  # CUDA 11.4, which has `cuGraphInstantiateWithFlags`
_NAME_BYTES = 256


@dataclass(frozen=True)
class Card:
    """One GPU. Its number is the driver's, so it follows CUDA_VISIBLE_DEVICES."""

    number: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    is_integrated: bool
    free_memory: int

    def __str__(self) -> str:
        return f"cuda:{self.number} ({self.name})"


def open_cuda() -> Cuda:
    """The driver, ready for use. It raises `DeviceError` if there is none, or only an old one."""
    try:
        cuda = Cuda(binding.load_library())
    except OSError as error:
        raise DeviceError("NVIDIA's driver was not found; install it to use CUDA") from error
    with explained("NVIDIA's driver"):
        version = cuda.get("cuDriverGetVersion")
        if version < MIN_DRIVER_VERSION:
            raise DeviceError(
                f"NVIDIA's driver has only CUDA {version // 1000}.{version % 1000 // 10}; "
                "install version 470 (CUDA 11.4) or newer"
            )
        cuda.cuInit(0)
    return cuda


@contextmanager
def explained(subject: object) -> Iterator[None]:
    """Turn the driver's errors into `DeviceError`."""
    try:
        yield
    except CudaError as error:
        if error.status == Constant.CUDA_ERROR_OUT_OF_MEMORY:
            fault = "is out of memory; lower -ngl, --ctx-size or --gpu-memory"
        elif error.status == Constant.CUDA_ERROR_NO_DEVICE:
            fault = "finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        else:
            fault = f"failed ({error}); restart Stretto, or use --device gpu or --device cpu"
        raise DeviceError(f"{subject} {fault}") from error


def cards() -> list[Card]:
    """Every GPU. One that is full, reserved or broken has no free memory."""
    cuda = open_cuda()
    listed = _listed(cuda)
    for index, card in enumerate(listed):
        with suppress(CudaError):
            listed[index] = _with_free_memory(cuda, card)
    return listed


def card_at(number: int) -> Card:
    """One GPU. Measuring its memory opens a context, so no other GPU is touched."""
    cuda = open_cuda()
    listed = _listed(cuda)
    if number >= len(listed):
        known = ", ".join(map(str, listed)) or "none"
        raise DeviceError(f"there is no cuda:{number}; there is {known}")
    with explained(listed[number]):
        return _with_free_memory(cuda, listed[number])


def _listed(cuda: Cuda) -> list[Card]:
    with explained("NVIDIA's driver"):
        return [_describe(cuda, number) for number in range(cuda.get("cuDeviceGetCount"))]


def _describe(cuda: Cuda, number: int) -> Card:
    device = cuda.get("cuDeviceGet", number)
    name = ctypes.create_string_buffer(_NAME_BYTES)
    cuda.cuDeviceGetName(name, _NAME_BYTES, device)

    def attribute(name: str) -> int:
        return cuda.get("cuDeviceGetAttribute", Constant[f"CU_DEVICE_ATTRIBUTE_{name}"], device)

    return Card(
        number=number,
        name=name.value.decode(errors="replace"),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        is_integrated=bool(attribute("INTEGRATED")),
        free_memory=0,
    )


def _with_free_memory(cuda: Cuda, card: Card) -> Card:
    """The card with the memory that is free beside a context."""
    device = cuda.get("cuDeviceGet", card.number)
    context = cuda.get("cuDevicePrimaryCtxRetain", device)
    try:
        cuda.cuCtxSetCurrent(context)
        free = cuda.get("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(device)
    return replace(card, free_memory=free)
