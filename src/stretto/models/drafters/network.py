"""A drafter's network as the engine sees it, and the checks that it suits its target."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import InputError
from stretto.formats.constants import TokenType
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph


class Kind(Enum):
    """How a drafter's network is run."""

    SIMPLE = auto()  # a whole model of its own
    HEAD = auto()  # takes a token and the features before it, and yields the next features
    ASSISTANT = auto()  # the same, but it attends to the target's KV cache
    BLOCK = auto()  # takes each position's features, and fills in a block of mask tokens
    EAGLE = auto()  # like a head, but with features from three layers and a vocabulary of its own

    @property
    def spec_type(self) -> str:
        """The value of `--spec-type` that asks for this kind."""
        names = {Kind.SIMPLE: "simple", Kind.BLOCK: "dflash", Kind.EAGLE: "eagle3"}
        return f"draft-{names.get(self, 'mtp')}"


@dataclass(frozen=True, eq=False)
class Network:
    """A drafter. Unless it is simple, its graph has the input `features`."""

    kind: Kind
    file: ModelFile
    build: Callable[[Graph, int], Graph]  # from the target's graph and the context
    taps: tuple[int, ...] = ()  # the target's layers whose inputs are its features
    block: int = 0  # the rows of a block drafter's block
    mask: int = 0  # the id of its mask token
    max_prompt: int | None = None  # It leaves out the middle of a much longer prompt.
    # The token of each logit, for a graph that has no output `sample`.
    scored_tokens: NDArray[np.int32] | None = None


def mismatch(
    target: ModelFile, file: ModelFile, what: str, own: object, needed: object
) -> InputError:
    """The error for a drafter that was made for another model."""
    message = (
        f"the drafter {file.path.name} has {what} {own}, and {target.path.name} needs {needed}"
    )
    return InputError(message, "model_draft")


def _tokens(file: ModelFile) -> list[str | None]:
    """The vocabulary, with None for each token that only pads it."""
    tokenizer = file.metadata.under("tokenizer.ggml")
    pairs = zip_longest(tokenizer.items("tokens", str, []), tokenizer.items("token_type", int, []))
    return [None if kind == TokenType.UNUSED else token for token, kind in pairs]


def check_vocabulary(target: ModelFile, file: ModelFile) -> None:
    """Refuse other tokens. A drafter that borrows the target's embeddings may have none."""
    own = _tokens(file)
    if not own:
        return
    for number, (token, needed) in enumerate(zip_longest(own, _tokens(target))):
        if token != needed:
            what = f"another vocabulary: its token {number} is"
            raise mismatch(target, file, what, f"{token!r:.40}", f"{needed!r:.40}")
