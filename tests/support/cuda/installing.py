"""Putting the fake in the place of NVIDIA's driver."""

from contextlib import contextmanager

import pytest

from tests.support.cuda.driver import FakeCuda


@contextmanager
def installed(*cards, **options):
    """Within the block, Stretto finds a `FakeCuda`. Its first fault is raised at the end."""
    fake = FakeCuda(cards or None, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stretto.backends.cuda.binding.load_library", lambda: fake)
        try:
            yield fake
        finally:
            fake.check()
