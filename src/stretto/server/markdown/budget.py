"""The limits on rendering one text, whose author may be a model that was told to do harm."""

import time

from stretto.base.pacing import Pause

MAX_SECONDS = 2.0  # of the thread's processor time
MAX_LINK_CHARACTERS = 1 << 20  # One definition can be the address of any number of links.
_STEPS_BETWEEN_CHECKS = 32


class OverBudgetError(Exception):
    """The text costs too much to render, so it is shown as it was written."""


class Budget:
    """What is left for one text. The parser, the highlighter and the links all draw on it."""

    def __init__(self, pause: Pause) -> None:
        self._pause = pause
        self._deadline = time.thread_time() + MAX_SECONDS
        self._steps = 0
        self._link_characters = 0

    def check(self) -> None:
        """Give way to the engine, and raise if the time is spent."""
        self._pause()
        if time.thread_time() > self._deadline:
            raise OverBudgetError

    def step(self) -> None:
        """Count a piece of work that is too small to be worth a look at the clock."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            self.check()

    def count_link(self, address: str) -> None:
        self._link_characters += len(address)
        if self._link_characters > MAX_LINK_CHARACTERS:
            raise OverBudgetError
