"""What the tests need of the system."""

import os
import shutil

import pytest


def require(*programs):
    """Skip without these system programs, but never in CI."""
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {program}")
