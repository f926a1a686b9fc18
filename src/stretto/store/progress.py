"""Progress on stderr: a bar in a terminal, and otherwise a line for each quarter."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stretto.base.files import human_size

log = logging.getLogger(__name__)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the bytes done so far."""
    if not sys.stderr.isatty():
        reported = -1

        def report(done: int) -> None:
            nonlocal reported
            if total > 1 << 20 and (quarter := 4 * done // total) > reported:
                reported = quarter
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
