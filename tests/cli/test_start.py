"""The way to the first token imports only what it needs. benchmarks/start.py times it."""

import gc
import re
import subprocess
import sys

import httpx
import pytest

from stretto.cli import starting
from stretto.models.family import families, find_family

# Import each of these in the function that first needs it.
UNNEEDED = {
    *("PIL", "latex2mathml", "markdown_it", "nh3", "prompt_toolkit", "pygments", "rich"),
    *("gguf", "filelock", "httpx2", "huggingface_hub", "jsonschema", "llguidance"),
    *("fastapi", "prometheus_client", "ray", "wgpu"),
    *("stretto.backends.registry", "stretto.backends.gpu.program", "stretto.cluster"),
    *("stretto.cli.bench", "stretto.store.convert"),
}
# The command on a machine without a GPU, which logs every import to stderr.
COMMAND = [
    *(sys.executable, "-X", "importtime", "-c"),
    "from stretto.base import machine; machine.may_have_gpu = lambda: False\n"
    "from stretto.cli import main; main()",
]


def imported(log):
    return set(re.findall(r"(?m)^import time:.*\| +(\S+)$", log))


def test_run_imports_only_what_it_needs(model_path):
    arguments = [*COMMAND, "run", model_path, "Hi", "-n", "1"]
    done = subprocess.run(arguments, input="", capture_output=True, text=True, errors="replace")
    assert done.returncode == 0
    modules = imported(done.stderr)
    assert "stretto.engine.engine" in modules
    assert modules & {*UNNEEDED, "asyncio", "pydantic", "starlette", "charset_normalizer"} == set()


def test_serve_imports_only_what_it_needs(model_path):
    arguments = [*COMMAND, "serve", model_path, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r" on (http://\S+)\n", log)):
                log += (line := server.stderr.readline())
                assert line, log
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            url = f"{found[1]}/v1/chat/completions"
            assert httpx.post(url, json=body, timeout=120, trust_env=False).is_success
        finally:
            server.terminate()
            log += server.stderr.read()
    modules = imported(log)
    assert "uvicorn" in modules
    assert modules & UNNEEDED == set()


def test_a_family_is_found_without_importing_the_others():
    assert all(find_family(name) is family for name, family in families().items())
    assert find_family("llama-of-tomorrow") is None
    code = (
        "import sys; from stretto.models.family import find_family; find_family('llama')\n"
        "print(*(name for name in sys.modules if '.families.' in name))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "stretto.models.families.llama" in loaded
    assert len(loaded) <= 3


def test_the_collector_runs_again_after_a_failed_start():
    with pytest.raises(KeyError), starting.collector_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0
