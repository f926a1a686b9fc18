"""A real server on a free loopback port."""

import subprocess
from contextlib import contextmanager

from commands import command

# Only the letters "a" to "h" can win, so a tiny model's answer is readable.
LETTERS = {str(token): 50 for token in range(100, 108)}


@contextmanager
def server(*arguments):
    """Yield the process, with its address as `url`."""
    arguments = command("serve", *arguments, "--port", 0)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "http://" in line)
            process.url = line[line.index("http://") :].strip()
            yield process
        finally:
            process.terminate()
            said = process.communicate(timeout=60)[1]
    assert "Traceback" not in said, said
