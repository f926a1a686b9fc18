"""Bursts: decode steps that a device takes on its own, each fed with the samples of the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stretto.engine.generation import Generation
from stretto.graph.ops import Rows
from stretto.graph.program import Bursting


@dataclass(frozen=True)
class Burst:
    """Steps that are under way on a device, each with one row for every generation."""

    generations: Sequence[Generation]
    steps: int
    wait_for_samples: Callable[[], list[Rows]]

    def accept(self) -> None:
        """Wait for the samples. Those beyond an answer's end are dropped, like a wrong draft."""
        for samples in self.wait_for_samples():
            for generation, sample in zip(self.generations, samples, strict=True):
                generation.accept_row(sample)


def launch_burst(
    program: Bursting, generations: Sequence[Generation], in_flight: int = 0
) -> Burst | None:
    """Start as many steps as can be planned now, behind `in_flight` steps that are under way."""
    predictable = min(0 if each.is_over else each.predictable_steps for each in generations)
    room = predictable - in_flight
    if room <= 0:
        return None
    position = max(each.sequence.num_computed_tokens for each in generations) + in_flight
    steps = min(program.burst_length(len(generations), position, room), room)
    if not (steps and all(each.sequence.reserve(in_flight + steps) for each in generations)):
        return None
    planned = [[each.span_ahead(in_flight + step) for each in generations] for step in range(steps)]
    return Burst(generations, steps, program.launch(planned, is_fed=in_flight > 0))
