"""Keeping Python's garbage collector out of a command's start."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_PAUSE = 3.0  # seconds, because a download or a conversion does leave garbage


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect no cycles while modules are imported or a model is loaded.

    Nearly all of those objects live on, and the collector would spend 0.2 seconds on them.
    """
    timer = threading.Timer(_LONGEST_PAUSE, gc.enable)
    timer.start()
    gc.disable()
    try:
        yield
    finally:
        timer.cancel()
        # This moves all objects to the oldest generation without a look at any of them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
