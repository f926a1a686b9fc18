"""Decoding steps that a device takes on its own, each fed with the tokens of the one before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stretto.engine.generation import Generation
from stretto.graph.ops import Rows
from stretto.graph.program import Bursting


@dataclass(frozen=True)
class Burst:
    generations: Sequence[Generation]
    steps: int
    samples: Callable[[], list[Rows]]  # waits for them

    def accept(self) -> None:
        """What an answer drew beyond its end is dropped, like a wrong draft."""
        for rows in self.samples():
            for generation, sample in zip(self.generations, rows, strict=True):
                generation.accept_row(sample)


def launch(program: Bursting, generations: Sequence[Generation], behind: int = 0) -> Burst | None:
    """As many steps as can be known now, after those that are under way."""
    room = min(0 if each.is_over else each.foresight for each in generations) - behind
    position = max(each.sequence.num_computed_tokens for each in generations) + behind
    steps = min(program.burst_length(len(generations), position, room), room) if room > 0 else 0
    if not (steps and all(each.sequence.reserve(behind + steps) for each in generations)):
        return None
    planned = [[each.span_ahead(behind + n) for each in generations] for n in range(steps)]
    return Burst(generations, steps, program.launch(planned, is_fed=behind > 0))
