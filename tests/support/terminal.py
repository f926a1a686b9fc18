"""A program in a real terminal, which tmux provides."""

import os
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.system import require

TIMEOUT = 90  # seconds


class Terminal:
    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *arguments, input=None):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self._socket, *map(str, arguments)]
        return subprocess.check_output(command, input=input, encoding="utf-8", timeout=TIMEOUT)

    def text(self, *flags):
        """All that is on the screen or has scrolled off it. Wrapped lines are joined."""
        lines = self.tmux("capture-pane", "-p", "-J", "-S", "-", *flags).split("\n")
        return "\n".join(map(str.rstrip, lines)).rstrip()

    def wait_for(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition(text := self.text()):
            assert time.monotonic() < deadline, text
            assert "exit status" not in text, text
            time.sleep(0.05)
        return text

    def wait_for_prompt(self, after=""):
        """Wait for an empty prompt below this text, and return what is between the two."""

        def has_new_prompt(text):
            return text.endswith("\n>") and len(text) > len(after) and text.startswith(after)

        return self.wait_for(has_new_prompt)[len(after) : -1].strip()

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def paste(self, text, *, is_marked=True):
        self.tmux("load-buffer", "-", input=text)
        self.tmux("paste-buffer", *(["-p"] if is_marked else []))

    def enter(self, line):
        """Type a line at the empty prompt. Returns what is printed before the next prompt."""
        before = self.text()
        self.type(line)
        self.press("Enter")
        return self.wait_for_prompt(f"{before} {line}".rstrip())


@contextmanager
def terminal(command, *, redirection="", columns=80, rows=24):
    """Run a command in the current folder. When it ends, its "exit status" is on the screen."""
    require("tmux")
    line = f"{shlex.join(map(str, command))} {redirection}; echo exit status $?; exec sleep 600"
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        screen = Terminal(Path(folder, "socket"))
        shell = ("sh", "-c", f"trap : INT; {line}")
        screen.tmux("new-session", "-d", "-x", columns, "-y", rows, "-c", Path.cwd(), *shell)
        try:
            yield screen
        finally:
            screen.tmux("kill-server")
