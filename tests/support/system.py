"""What the tests need of the system."""

import os
import shutil

import pytest


def require(*programs):
    """Skip without these system programs, but never in CI."""
    for program in programs:
        if not shutil.which(program):
            lacks(program)


def llama_cpp_source():
    """A copy of llama.cpp's source, for its real vocabularies and templates."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        lacks("LLAMA_CPP_SOURCE, the path of llama.cpp's source")
    return os.environ["LLAMA_CPP_SOURCE"]


def lacks(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
