"""A graph is a slice of the op list with named ends; a back end turns it into a program."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, Protocol

from stretto.graph.ops import Embed, KeyValues, Linear, Map, Norm, Op, Rows, Sample, Wanted
from stretto.graph.step import Step


@dataclass(frozen=True)
class Graph:
    """The ops that lead from `inputs`, which the caller supplies at each step, to `outputs`."""

    outputs: Mapping[str, Op]
    inputs: Mapping[str, Op] = field(default_factory=dict)

    @cached_property
    def ops(self) -> list[Op]:
        return _ancestry(self.outputs.values(), stop=set(self.inputs.values()))

    @property
    def caches(self) -> list[KeyValues]:
        return [op for op in self.ops if isinstance(op, KeyValues)]

    @cached_property
    def vocabulary(self) -> int:
        """Token ids below this are safe for every op."""
        sizes = [op.table.rows for op in self.ops if isinstance(op, Embed)]
        sizes += [op.logits.width for op in self.ops if isinstance(op, Sample)]
        return min(sizes, default=2**31)


class Program(Protocol):
    """A graph, with its weights and its cache of keys and values, ready to run."""

    def run(self, step: Step, inputs: Mapping[str, Rows] | None = None) -> Mapping[str, Rows]:
        """Each output's rows, valid until the next run."""
        ...

    def close(self) -> None: ...


def wanted(x: Op) -> Op:
    """The wanted rows of `x`. Row-wise work that feeds no cache is done for those rows alone."""
    caches = [op for op in _ancestry([x]) if isinstance(op, KeyValues)]
    needed_in_full = set(_ancestry(caches))

    @cache
    def narrow(op: Op) -> Op:
        if op in needed_in_full or not isinstance(op, Linear | Map | Norm):
            return Wanted(op)
        values = {each.name: getattr(op, each.name) for each in fields(op)}
        narrowed: dict[str, Any] = {n: narrow(v) for n, v in values.items() if isinstance(v, Op)}
        return replace(op, **narrowed)

    return narrow(x)


def _ancestry(ends: Iterable[Op], stop: Container[Op] = ()) -> list[Op]:
    found: set[Op] = set()
    pending = list(ends)
    while pending:
        op = pending.pop()
        if op not in found and op not in stop:
            found.add(op)
            pending += op.inputs
    return sorted(found, key=lambda op: op.serial)
