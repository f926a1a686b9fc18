"""The fake driver runs work as late as it may, and catches the host's mistakes."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stretto.backends.cuda.binding import Cuda, CudaError
from tests.support.cuda.driver import Card, Constant, FakeCuda
from tests.support.ptx.faults import Fault, Kind
from tests.support.ptx.samples import kernel

SIZE = 128
INCREMENT = kernel("ld.global.b32 %r0, [%x]; add.s32 %r0, %r0, 1; st.global.b32 [%y], %r0;")


class Host:
    """Uploads on one stream, and computes and downloads on another."""

    def __init__(self, fake):
        self.fake = fake
        self.cuda = cuda = Cuda(fake)
        cuda.cuInit(0)
        self.use(0)
        self.uploads, self.compute = (cuda.get("cuStreamCreate", 1) for _ in range(2))
        self.x, self.y = (cuda.get("cuMemAlloc_v2", SIZE) for _ in range(2))
        self.source, self.target = (self.pinned() for _ in range(2))
        self.source[:] = range(32)
        module = cuda.get("cuModuleLoadDataEx", INCREMENT.encode(), 0, None, None)
        self.function = cuda.get("cuModuleGetFunction", module, b"kernel")

    def use(self, device):
        self.cuda.cuCtxSetCurrent(self.cuda.get("cuDevicePrimaryCtxRetain", device))

    def pinned(self):
        address = self.cuda.get("cuMemHostAlloc", SIZE, 0)
        return np.frombuffer((ctypes.c_uint8 * SIZE).from_address(address), np.uint32)

    def upload(self):
        self.cuda.cuMemcpyHtoDAsync_v2(self.x, self.source.ctypes.data, SIZE, self.uploads)

    def join(self):
        event = self.cuda.get("cuEventCreate", 0)
        self.cuda.cuEventRecord(event, self.uploads)
        self.cuda.cuStreamWaitEvent(self.compute, event, 0)

    def launch(self):
        values = [ctypes.c_uint64(self.x), ctypes.c_uint64(self.y)]
        pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        self.cuda.cuLaunchKernel(self.function, 1, 1, 1, 32, 1, 1, 0, self.compute, pointers, None)
        self.cuda.cuMemcpyDtoHAsync_v2(self.target.ctypes.data, self.y, SIZE, self.compute)

    def wait(self):
        self.cuda.cuStreamSynchronize(self.compute)

    def overwrite(self):
        self.source[:] = 0

    def free(self):
        self.cuda.cuMemFree_v2(self.x)

    def misplace(self):
        self.use(1)
        self.x = self.cuda.get("cuMemAlloc_v2", SIZE)
        self.use(0)

    def capture(self):
        self.cuda.cuStreamBeginCapture_v2(self.compute, 1)

    def wait_in_another_thread(self):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.wait).result()

    def do(self, actions):
        for action in actions.split():
            getattr(self, action)()


@pytest.fixture
def host():
    return Host(FakeCuda([Card(), Card()]))


def test_results_arrive_only_when_the_host_waits(host):
    host.do("upload join launch")
    assert not host.fake.launches
    assert (host.target == 0xFFFFFFFF).all()
    host.do("wait upload join launch wait")
    assert (host.target == host.source + 1).all()
    host.fake.check()


@pytest.mark.parametrize(
    ("actions", "kind"),
    [
        ("upload launch wait", Kind.RACE_BETWEEN_STREAMS),  # The upload runs second.
        ("upload launch", Kind.RACE_BETWEEN_STREAMS),  # It runs first.
        ("upload join launch upload join launch wait", Kind.RACE_BETWEEN_STREAMS),
        ("upload overwrite join launch wait", Kind.HOST_RACE),
        ("free launch wait", Kind.OUT_OF_BOUNDS),
        ("misplace launch wait", Kind.WRONG_SPACE),
        ("free free", Kind.MISUSE),
        ("capture pinned", Kind.MISUSE),
        ("wait_in_another_thread", Kind.MISUSE),
    ],
)
def test_a_planted_fault_is_caught(host, actions, kind):
    with pytest.raises((CudaError, Fault)):
        host.do(actions)
        host.fake.check()
    assert host.fake.faults[0].kind is kind


def test_a_graph_reads_pinned_memory_each_time_it_runs(host):
    host.uploads = host.compute
    host.do("capture upload launch")
    graph = ctypes.c_void_p()
    host.cuda.cuStreamEndCapture(host.compute, ctypes.byref(graph))
    executable = host.cuda.get("cuGraphInstantiateWithFlags", graph, 0)
    for value in (5, 9):
        host.source[:] = value
        host.cuda.cuGraphLaunch(executable, host.compute)
        host.wait()
        assert (host.target == value + 1).all()
    assert host.fake.calls["cuLaunchKernel"] == 1
    assert len(host.fake.launches) == 2
    host.fake.check()


def test_an_injected_fault_of_a_kernel_spoils_only_its_own_card(host):
    host.fake.fail("cuStreamSynchronize", Constant.CUDA_ERROR_ILLEGAL_ADDRESS, after=1)
    host.wait()
    for action in ("wait", "pinned"):
        with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
            host.do(action)
    host.use(1)
    host.pinned()


@pytest.mark.parametrize(
    ("fake", "error"),
    [
        ({"cards": []}, "NO_DEVICE"),
        ({"cards": [Card(memory=200)]}, "OUT_OF_MEMORY"),
        ({"cards": [Card(capability=(7, 5))]}, "INVALID_PTX"),
        ({"version": 10020}, "UNSUPPORTED_PTX_VERSION"),
    ],
)
def test_it_fails_as_a_poorer_machine_would(fake, error):
    with pytest.raises(CudaError, match=error):
        Host(FakeCuda(**fake))
