"""Stretto runs open-weight language models on your own machine."""

from importlib import import_module
from typing import TYPE_CHECKING

from stretto.base.errors import StrettoError

if TYPE_CHECKING:
    from stretto.api import LLM, AsyncLLM, load_tokenizer
    from stretto.chat.results import Answer, AnswerPiece, ToolCall

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Answer",
    "AnswerPiece",
    "AsyncLLM",
    "StrettoError",
    "ToolCall",
    "__version__",
    "load_tokenizer",
]


def __getattr__(name: str) -> object:
    # NumPy and LLVM load on first use, so that `stretto --help` stays quick.
    if name in ("LLM", "AsyncLLM", "load_tokenizer"):
        return getattr(import_module("stretto.api"), name)
    if name in __all__:
        return getattr(import_module("stretto.chat.results"), name)
    raise AttributeError(f"module 'stretto' has no attribute {name!r}")
