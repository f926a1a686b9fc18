import ctypes
import mmap
import signal
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from stretto import LLM
from stretto.jit import memory
from stretto.jit.targets import TARGETS, choose_target, supported_targets
from tests.support import emulator, tiny, wider
from tests.support.system import require
from tests.support.tiers import target_names

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and would pass that on to the commands under test.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


# Tests that need a system package or much time. `pytest -m NAME` runs a tier, and `.ci/run` all.
TIERS = {
    "browser": "the web pages, in Chromium",
    "gpu": "WebGPU, on any GPU or Mesa's software driver",
    "emulator": "kernels of processors that this one is not, under qemu-user or on stand-ins",
    "ray": "shards and replicas on a real Ray",
    "llama_cpp": "real vocabularies and chat templates, from the folder LLAMA_CPP_SOURCE",
    "slow": "long tests of whole commands, and the full lists of which a part runs by default",
    "exhaustive": "the rest of lists that are too long for CI, which runs a part of each",
}


def pytest_configure(config):
    for name, meaning in TIERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    """A plain `pytest`, without -m or a path, leaves the tiers out."""
    is_plain = not config.option.markexpr and config.args_source is config.ArgsSource.TESTPATHS
    if is_plain:
        left_out = {item for item in items if any(map(item.get_closest_marker, TIERS))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def new_cache_folder(tmp_path_factory, pytestconfig):
    """An empty cache folder, but for the compiled kernels, which all tests share."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"), target_is_directory=True)
    return cache


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, pytestconfig):
    """Each worker has folders of its own."""
    cache = new_cache_folder(tmp_path_factory, pytestconfig)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_CACHE", str(cache))
        patch.setenv("STRETTO_TUNE", "0")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        # No test sees the models that other programs keep in the real home folder.
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            patch.delenv(name, raising=False)
        for name in ("OLLAMA_MODELS", "LLAMA_CACHE", "LMSTUDIO_HOME"):
            patch.setenv(name, str(cache / "absent"))
        yield


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Otherwise a model that one test file converts could draft for another's, as its sibling."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_CACHE", str(new_cache_folder(tmp_path_factory, pytestconfig)))
        yield


@pytest.fixture(scope="session")
def qemu(tmp_path_factory):
    require(*emulator.PROGRAMS)
    return emulator.Emulator(tmp_path_factory.mktemp("aarch64"))


@pytest.fixture(params=target_names(emulated=True))
def target(request, monkeypatch):
    """Each target: on this processor if it can, and otherwise under emulation."""
    chosen = TARGETS[request.param]
    if chosen in supported_targets():
        return choose_target(chosen.name)
    if chosen.name in wider.STAND_INS and wider.AVX2 in supported_targets():
        return wider.stand_in(chosen.name, monkeypatch)
    if chosen.name not in emulator.ARM_TARGETS:
        pytest.skip(f"this processor lacks {chosen.name}")
    qemu = request.getfixturevalue("qemu")
    monkeypatch.setattr("stretto.jit.kernel.compile_kernel", qemu.compile_kernel)
    monkeypatch.setattr("stretto.backends.cpu.weights.compile_kernel", qemu.compile_kernel)
    monkeypatch.setattr("stretto.backends.cpu.program.TaskList", qemu.task_list)
    return emulator.ARM_TARGETS[chosen.name]


@pytest.fixture
def guard_pages(monkeypatch):
    """Every buffer ends at a page that kills the process when it is touched."""
    if sys.platform == "win32":
        return

    def guarded(size):
        end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
        guard = ctypes.c_void_p(whole.ctypes.data + end)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return whole[end - size : end]

    monkeypatch.setattr(memory, "_map", guarded)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def model_path(tmp_path_factory, private_folders):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def windowed_path(tmp_path_factory, private_folders):
    """One layer sees 40 positions, and the other all."""
    kinds = ["sliding_attention", "full_attention"]
    folder = tmp_path_factory.mktemp("windowed")
    return tiny.write_model(folder, model_type="mistral", sliding_window=40, layer_types=kinds)


@pytest.fixture(scope="session")
def llm(model_path):
    with LLM(model_path, threads=2) as loaded:
        yield loaded
