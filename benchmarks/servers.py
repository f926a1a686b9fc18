"""Starting a server on a free loopback port, for the benchmarks that measure over HTTP."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx2

STRETTO = [sys.executable, "-m", "stretto"]


@contextmanager
def serving(*command):
    """Run `stretto serve` or llama-server, and yield its URL and process once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} ended with exit status {process.returncode}")
                time.sleep(0.2)
            yield url, process
        finally:
            process.terminate()


def _is_healthy(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    return False
