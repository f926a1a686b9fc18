"""Many calls at once: they keep the engine's slots full without flooding its queue."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from stretto.chat.answers import Answers, Update
from stretto.chat.call import Call
from stretto.chat.results import Answer, answer_of, with_other_choices


class Batch:
    """Submits calls as earlier ones finish, and gathers their answers in order."""

    def __init__(self, answers: Answers, calls: Sequence[Call], at_a_time: int) -> None:
        self._answers = answers
        self._calls = calls
        self._at_a_time = at_a_time  # requests in the engine, unless one call has more choices
        self._submitted = 0  # calls
        self._call_of: list[Call] = []  # for each submitted request
        self._finished: dict[int, Answer] = {}

    def fill(self) -> None:
        """Submit the next calls, as far as there is room."""
        while self._submitted < len(self._calls):
            call = self._calls[self._submitted]
            under_way = self._answers.unfinished
            if under_way and under_way + len(call.choices) > self._at_a_time:
                return
            self._answers.submit(call.choices)
            self._call_of += [call] * len(call.choices)
            self._submitted += 1

    def finish(self, update: Update) -> None:
        """Take a whole answer."""
        self._finished[update.index] = answer_of(update, self._call_of[update.index].parsed_as)

    def results(self) -> list[Answer]:
        """One answer for each call, with its other choices."""
        in_order = (self._finished[index] for index in range(len(self._finished)))
        return [with_other_choices([next(in_order) for _ in call.choices]) for call in self._calls]


@contextmanager
def progress_bar(calls: Sequence[Call]) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each answer. It shows a bar for many, on a terminal."""
    if len(calls) < 2 or not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return

    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=sum(len(call.choices) for call in calls))
        yield lambda: bar.advance(task)
