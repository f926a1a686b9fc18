"""Programs of the CUDA back end, on whichever driver is installed."""

from stretto.backends.cuda.backend import CudaBackend
from stretto.backends.gpu.backend import default_policy
from stretto.backends.gpu.program import GpuProgram
from stretto.backends.interface import LoadOptions, Stage
from stretto.backends.residency import RESIDENT
from stretto.jit.pool import ThreadPool
from tests.support.numerics import NATIVE

CUDA = CudaBackend()


class _OwnsItsDriver(GpuProgram):
    def close(self):
        super().close()
        self.driver.close()


def program(graph, limits, residency=RESIDENT, target=NATIVE):
    CUDA.require_support(graph)
    stage = Stage(graph, limits, residency, CUDA.devices()[0])
    (lowered,) = CUDA.lower([stage], target)
    options = LoadOptions(target, ThreadPool(1))
    driver = CUDA.open_driver(stage.device)
    return _OwnsItsDriver(lowered, driver, default_policy(stage), options, residency)
