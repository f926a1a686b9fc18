"""The interface of a drafter, which is what vLLM calls a proposer."""

from collections.abc import Collection

from stretto.graph.ops import Rows
from stretto.memory.sequence import Sequence
from stretto.speculation.controller import Controller


class Drafter:
    """A source of draft tokens. It may keep state for each sequence."""

    def propose(self, controller: Controller) -> None:
        """Add tokens to the controller's drafts, as long as that is worth the time."""
        raise NotImplementedError

    def extend(self, controller: Controller) -> None:
        """Go on from where other drafters have stopped. It is called after all have proposed."""

    def observe(self, sequence: Sequence, count: int) -> None:
        """Take note that an answer has `count` new tokens. Each token is reported exactly once."""

    def follow(self, sequence: Sequence, features: Rows | None, *, is_prompt: bool) -> None:
        """Take note that the target has computed more of a sequence.

        `features` holds the target's hidden states for the newest rows, if the drafter reads any.
        """

    def retain(self, sequences: Collection[Sequence]) -> None:
        """Drop the state of all sequences but these."""
