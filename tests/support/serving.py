"""A real server on a free loopback port."""

import re
import subprocess
from contextlib import contextmanager

from tests.support.commands import command

# Only the letters "a" to "h" can win, so a tiny model's answer is readable.
LETTERS = {str(token): 50 for token in range(100, 108)}


@contextmanager
def server(*arguments):
    """Yield the process, with its address as `url` and what it `said` before."""
    arguments = command("serve", *arguments, "--port", 0)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.said = ""
            while not (found := re.search(r" on (https?://\S+)\n", process.said)):
                process.said += (line := process.stderr.readline())
                assert line, process.said
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            said = process.communicate(timeout=60)[1]
    assert "Traceback" not in said, said
