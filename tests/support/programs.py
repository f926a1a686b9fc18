"""Running graphs and steps by hand."""

from contextlib import closing

from stretto.backends.cpu.program import CpuProgram
from stretto.backends.reference import ReferenceProgram
from stretto.graph.sampling import SamplingParams
from stretto.graph.step import Limits, Span, pages_for, tokens_before
from stretto.jit.pool import ThreadPool


def limits_for(graph, rows, context=None, sequences=1, **more):
    context = context or rows
    pages = dict.fromkeys(graph.cache_kinds, sequences * pages_for(context))
    return Limits(rows, rows, context, pages, **more)


def span(limits, tokens, start=0, sequence=0, wanted=None, parents=None, text=None):
    """Its pages descend, so that position and memory order differ. `text` leads up to it."""
    count = pages_for(limits.context)
    pages = list(range(sequence * count, (sequence + 1) * count))[::-1]
    wanted = dict.fromkeys(range(len(tokens)), SamplingParams()) if wanted is None else wanted
    before = tokens_before(text or [0] * start, start)
    return Span(list(tokens), start, dict.fromkeys(limits.pages, pages), wanted, parents, 0, before)


def run(program, steps):
    """Copies of the outputs of each (step, inputs)."""
    with closing(program):
        return [{name: rows.copy() for name, rows in program.run(*s).items()} for s in steps]


def run_both(graph, limits, target, steps):
    """For each step, the CPU's outputs and the reference's."""
    actual = run(CpuProgram(graph, limits, target, ThreadPool(2)), steps)
    return list(zip(actual, run(ReferenceProgram(graph, limits), steps), strict=True))
