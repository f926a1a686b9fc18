"""The experts of a mixture, once the router has chosen them.

A choice is one rank of one row: choice `row * ranks + rank` names one expert. The experts' matmuls
are the ordinary kernels, whose rows are choices and whose matrices are slots. In a step with few
rows, each choice is a batch of its own. In a larger step, the choices are first sorted by expert.
"""

from dataclasses import dataclass

from stretto.backends.cuda.kernels.matmul import Batch
from stretto.backends.cuda.kernels.step import row_count
from stretto.backends.cuda.kernels.terms import Known, Term
from stretto.jit.flow import when
from stretto.jit.maths import maximum, minimum
from stretto.jit.nvptx import Parameter
from stretto.jit.primitives import fma
from stretto.jit.simt import (
    add_atomically,
    barrier,
    block_index,
    shared,
    shares,
    steps,
    thread_index,
)
from stretto.jit.values import Value, Var, constant, f32, i32, select

SORTED_BATCH = 32  # the most choices in a batch
BATCH_WORDS = 3  # its expert, and where its choices begin and end


@dataclass(frozen=True)
class Choices:
    """The result of a `Route` op."""

    routes: Term
    ranks: int
    only_logits_rows: bool

    def count(self) -> Value:
        return row_count(self.only_logits_rows) * self.ranks

    def expert(self, choice: Value) -> Value:
        """It is negative if pruning has dropped the choice."""
        return self.routes.at(choice // self.ranks, choice % self.ranks).to(i32)


@dataclass(frozen=True)
class SortChoices:
    """A counting sort in one block. The order within an expert varies, but changes no result.

    `order` gets the number of batches, then each batch, and from `choices_at` on the choices.
    """

    choices: Choices
    experts: int
    order: Parameter
    choices_at: int

    threads = 256

    def trace(self) -> None:
        order = self.order.pointer(i32)
        cursors = shared(i32, self.experts)
        for expert in shares(self.experts):
            cursors[expert] = 0
        barrier()
        for choice in shares(self.choices.count()):
            expert = self.choices.expert(choice)
            with when(expert >= 0):
                add_atomically(cursors + expert, 1)
        barrier()
        with when(thread_index().equals(0)):  # Each count becomes the place of a first choice.
            start = Var(constant(self.choices_at, i32))
            batches = Var(constant(0, i32))
            for expert in steps(0, self.experts):
                end = start + cursors[expert]
                cursors[expert] = start
                for first in steps(start.get(), end, SORTED_BATCH):
                    batch = order + (1 + BATCH_WORDS * batches)
                    batch[0], batch[1], batch[2] = expert, first, minimum(first + SORTED_BATCH, end)
                    batches += 1
                start.set(end)
            order[0] = batches
        barrier()
        for choice in shares(self.choices.count()):
            expert = self.choices.expert(choice)
            with when(expert >= 0):
                order[add_atomically(cursors + expert, 1)] = choice


@dataclass(frozen=True)
class SingleChoices:
    """Each choice is a batch. It is idle unless its expert has a slot."""

    choices: Choices
    slot_of: Parameter
    results_per_input: int

    def batch(self, size: int) -> Batch:
        choice = block_index(0)
        expert = self.choices.expert(choice)
        slot = self.slot_of.pointer(i32)[maximum(expert, 0)]
        return Batch(((expert >= 0) & (slot >= 0)).to(i32), slot, lambda index: choice)


@dataclass(frozen=True)
class SortedChoices:
    """The batches of `SortChoices`, each cut into as many as a kernel's rows require."""

    order: Parameter
    slot_of: Parameter
    results_per_input: int

    def batch(self, size: int) -> Batch:
        order = self.order.pointer(i32)
        parts = SORTED_BATCH // size
        number = block_index(0) // parts
        exists = number < order[0]
        batch = order + (1 + BATCH_WORDS * number)
        slot = self.slot_of.pointer(i32)[select(exists, batch[0], 0)]
        first = batch[1] + block_index(0) % parts * size
        count = select(exists & (slot >= 0), minimum(batch[2] - first, size), 0)
        return Batch(count, slot, lambda index: order[first + index])


@dataclass(frozen=True)
class ByExpert:
    """The term whose row for a choice is the row of `x` for the choice's expert."""

    x: Term
    choices: Choices

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        return self.x.at(self.choices.expert(row), column)


@dataclass(frozen=True)
class WeightedSum:
    """The term that adds a row's results in the order of their ranks."""

    choices: Choices
    results: Term  # with a row for each choice

    def at(self, row: Value, column: Value, known: Known = ()) -> Value:
        ranks = self.choices.ranks
        total = Var(constant(0, f32))
        for rank in steps(0, ranks):
            weight = self.choices.routes.at(row, rank + ranks)
            added = fma(weight, self.results.at(row * ranks + rank, column), total)
            total.set(select(self.choices.expert(row * ranks + rank) < 0, total, added))
        return total.get()
