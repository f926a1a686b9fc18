"""What a drafter's network is to the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest

from gguf import TokenType

from stretto.base.errors import InputError
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph


class Kind(Enum):
    SIMPLE = auto()  # a model of its own
    HEAD = auto()  # takes a token and the features before it, and yields features for the next
    ASSISTANT = auto()  # the same, on the target's cache
    BLOCK = auto()  # takes each position's features, and fills in a block of masks

    @property
    def spec_type(self) -> str:
        return {Kind.SIMPLE: "draft-simple", Kind.BLOCK: "draft-dflash"}.get(self, "draft-mtp")


@dataclass(frozen=True)
class Network:
    """Its graph has the output `sample`, and unless it is simple the input `features`."""

    kind: Kind
    file: ModelFile
    build: Callable[[Graph, int], Graph]  # from the target's graph and the context
    taps: tuple[int, ...] = ()  # the target's layers whose inputs are its features
    block: int = 0
    mask: int = 0


def mismatch(
    target: ModelFile, file: ModelFile, what: str, own: object, needed: object
) -> InputError:
    message = (
        f"the drafter {file.path.name} has {what} {own}, and {target.path.name} needs {needed}"
    )
    return InputError(message, "model_draft")


def _tokens(file: ModelFile) -> list[str | None]:
    """None for padding."""
    meta = file.metadata.under("tokenizer.ggml")
    pairs = zip_longest(meta.items("tokens", str, []), meta.items("token_type", int, []))
    return [None if kind == TokenType.UNUSED else token for token, kind in pairs]


def check_vocabulary(target: ModelFile, file: ModelFile) -> None:
    """A drafter that borrows the target's embeddings may come without one."""
    own = _tokens(file)
    for number, (token, needed) in enumerate(zip_longest(own, _tokens(target)) if own else ()):
        if token != needed:
            what = f"another vocabulary: its token {number} is"
            raise mismatch(target, file, what, f"{token!r:.40}", f"{needed!r:.40}")
