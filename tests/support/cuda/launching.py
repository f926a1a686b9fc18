"""Running one kernel through a driver, which may be the real one."""

import ctypes

import pytest

from stretto.backends.cuda import binding
from stretto.backends.cuda.binding import Constant, Cuda, CudaError


def real_library():
    """NVIDIA's own driver. It skips the test unless there is a GPU from sm_80 on."""
    try:
        library = binding.load_library()
        cuda = Cuda(library)
        cuda.cuInit(0)
    except (OSError, CudaError):
        pytest.skip("needs an NVIDIA GPU")
    major = Constant.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    if cuda.get("cuDeviceGetAttribute", major, 0) < 8:
        pytest.skip("needs an NVIDIA GPU from sm_80 on")
    return library


def run_warp(library, text, *arrays):
    """Run one warp of a kernel whose parameters are these arrays, which it may change."""
    cuda = Cuda(library)
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.get("cuDevicePrimaryCtxRetain", 0))
    try:
        stream = cuda.get("cuStreamCreate", Constant.CU_STREAM_NON_BLOCKING)
        module = cuda.get("cuModuleLoadDataEx", text.encode(), 0, None, None)
        function = cuda.get("cuModuleGetFunction", module, b"kernel")
        addresses = [ctypes.c_uint64(cuda.get("cuMemAlloc_v2", each.nbytes)) for each in arrays]
        for address, array in zip(addresses, arrays, strict=True):
            cuda.cuMemcpyHtoDAsync_v2(address, array.ctypes.data, array.nbytes, stream)
        parameters = (ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, addresses))
        cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, parameters, None)
        for address, array in zip(addresses, arrays, strict=True):
            cuda.cuMemcpyDtoHAsync_v2(array.ctypes.data, address, array.nbytes, stream)
        cuda.cuStreamSynchronize(stream)
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(0)
