"""Showing progress on stderr: a bar in a terminal, and otherwise a log line for each quarter."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stretto.base.files import human_size

log = logging.getLogger(__name__)

_MIN_LOGGED_BYTES = 1 << 20  # Smaller files, such as a checkpoint's configs, get no log lines.


# Is told a job's label, its bytes done and its total. It may raise, which ends the job.
Listener = Callable[[str, int, int], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Send the progress of this thread's downloads and conversions to a listener, not to stderr."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that is told how many of the `total` bytes are done so far."""
    listener = _listener.get()
    if listener:
        yield lambda done: listener(label, done, total)
        return

    if not sys.stderr.isatty():
        logged_quarter = -1

        def report(done: int) -> None:
            nonlocal logged_quarter
            if total <= _MIN_LOGGED_BYTES:
                return
            quarter = 4 * done // total
            if quarter > logged_quarter:
                logged_quarter = quarter
                log.info("%s: %d%% of %s", label, 100 * done // total, human_size(total))

        report(done)
        yield report
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)
