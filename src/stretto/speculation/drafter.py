"""What every drafter offers."""

from collections.abc import Collection

from stretto.graph.ops import Rows
from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Round


class Drafter:
    def grow(self, round: Round) -> None:
        """Add guesses to the round's drafts, as far as that pays."""
        raise NotImplementedError

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        """The target has stored more of this sequence. The features are of its newest rows."""

    def retain(self, sequences: Collection[Sequence]) -> None:
        """Forget all others."""
