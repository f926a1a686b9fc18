"""NVIDIA's driver API through ctypes: the prototypes that Stretto uses, and checked calls.

The names are the versioned symbols that `cuda.h` maps the plain names to. A plain name in the
library is an older interface, with 32-bit sizes.
"""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

Handle = c_void_p  # a context, stream, event, module, function or graph
Address = c_uint64  # in a GPU's memory

# Each function's parameters. Every function returns a `CUresult`.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(Handle), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxSetCurrent": (Handle,),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(Address), c_size_t),
    "cuMemFree_v2": (Address,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemsetD8Async": (Address, c_ubyte, c_size_t, Handle),
    "cuMemcpyHtoDAsync_v2": (Address, c_void_p, c_size_t, Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, Address, c_size_t, Handle),
    "cuMemcpyDtoDAsync_v2": (Address, Address, c_size_t, Handle),
    "cuStreamCreate": (POINTER(Handle), c_uint),
    "cuStreamDestroy_v2": (Handle,),
    "cuStreamSynchronize": (Handle,),
    "cuStreamWaitEvent": (Handle, Handle, c_uint),
    "cuStreamBeginCapture_v2": (Handle, c_int),
    "cuStreamEndCapture": (Handle, POINTER(Handle)),
    "cuEventCreate": (POINTER(Handle), c_uint),
    "cuEventDestroy_v2": (Handle,),
    "cuEventRecord": (Handle, Handle),
    "cuEventSynchronize": (Handle,),
    # CUDA 12.8 added a `_v2` with the same parameters, which older drivers lack.
    "cuEventElapsedTime": (POINTER(c_float), Handle, Handle),
    "cuModuleLoadDataEx": (POINTER(Handle), c_void_p, c_uint, POINTER(c_int), POINTER(c_void_p)),
    "cuModuleUnload": (Handle,),
    "cuModuleGetFunction": (POINTER(Handle), Handle, c_char_p),
    "cuLaunchKernel": (Handle, *[c_uint] * 7, Handle, POINTER(c_void_p), POINTER(c_void_p)),
    "cuGraphInstantiateWithFlags": (POINTER(Handle), Handle, ctypes.c_ulonglong),
    "cuGraphLaunch": (Handle, Handle),
    "cuGraphDestroy": (Handle,),
    "cuGraphExecDestroy": (Handle,),
}


class Constant(IntEnum):
    """The values of `cuda.h` that Stretto uses, under their names there."""

    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_INTEGRATED = 18
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_STREAM_NON_BLOCKING = 1
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
    CU_EVENT_DEFAULT = 0
    CU_EVENT_DISABLE_TIMING = 2
    CU_JIT_ERROR_LOG_BUFFER = 5
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6


class CudaError(Exception):
    """A call to the driver failed. `status` is its `CUresult`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def load_library() -> Any:
    """The driver's library. It raises `OSError` if no driver is installed."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class Cuda:
    """The driver's functions, as attributes that raise `CudaError` when they fail.

    `library` is a ctypes library, or any object that has ctypes functions of these names. A
    function is looked up when it is first called, so an old driver can still tell its version.
    """

    def __init__(self, library: Any) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        function = self._declare(name)

        def call(*arguments: object) -> None:
            if status := function(*arguments):
                raise CudaError(f"{self._error_name(status)} in {name}", status)

        setattr(self, name, call)
        return call

    def _declare(self, name: str) -> Any:
        function = getattr(self._library, name)
        function.argtypes = PROTOTYPES[name]
        function.restype = c_int
        return function

    def _error_name(self, status: int) -> str:
        name = c_char_p()
        self._declare("cuGetErrorName")(status, ctypes.byref(name))
        return name.value.decode() if name.value else f"error {status}"

    def get(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a number or a handle, and return that."""
        result = PROTOTYPES[name][0]._type_()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return int(result.value or 0)
