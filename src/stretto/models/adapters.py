"""Adding a file's LoRA adapters to any family's ops, wherever a matmul reads an adapted matrix."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from stretto.base.errors import ModelError
from stretto.formats.adapters import Factors, Update
from stretto.formats.model_file import ModelFile, Tensor
from stretto.graph.adapters import RANK_GROUP, AdapterScales, LowRankLinear, Shrink
from stretto.graph.ops import Linear, Op
from stretto.graph.program import Graph

_MATMUL_RANK_UNIT = 32  # Ranks are filled up to a multiple of this for ordinary matmuls.


class _Owned(NamedTuple):
    """An update, with the index of its adapter."""

    owner: int
    update: Update


def adapted(logits: Op, file: ModelFile, *, as_matmuls: bool = False) -> Op:
    """The model's ops with all of the file's adapters, or an error if any part has no place.

    With `as_matmuls` it uses only ops that every back end has. A step then pays for every adapter,
    and not just for those that its rows use.
    """
    if not file.adapters:
        return logits
    ops = Graph({"logits": logits}).ops
    updates = _updates_by_matrix(file)
    matmuls = [op for op in ops if isinstance(op, Linear) and op.weight.name in updates]
    _check_all_used(file, {_adapted_name(op.weight.name) for op in matmuls})

    builder = _Builder(file, updates, matmuls)
    adapt = builder.with_matmuls if as_matmuls else builder.fused
    chosen = set(matmuls)
    new: dict[Op, Op] = {}
    for op in ops:
        if isinstance(op, Linear) and op in chosen:
            new[op] = adapt(op, new[op.x])
        else:
            new[op] = op.with_inputs(new.__getitem__)
        if op.enters_layer is not None:
            new[op].mark_layer_input(op.enters_layer)
    return new[logits]


def _adapted_name(matrix: str) -> str:
    """A matmul with the embedding table is a tied LM head."""
    return "output.weight" if matrix == "token_embd.weight" else matrix


def _updates_by_matrix(file: ModelFile) -> dict[str, list[_Owned]]:
    found = defaultdict(list)
    for owner, adapter in enumerate(file.adapters):
        for name, update in adapter.by_matrix():
            is_tied = name == "output.weight" and name not in file.tensors
            found["token_embd.weight" if is_tied else name].append(_Owned(owner, update))
    return found


def _check_all_used(file: ModelFile, used: set[str]) -> None:
    for adapter in file.adapters:
        for name, update in adapter.by_matrix():
            if name not in used and update.up().any():
                raise ModelError(
                    f"{adapter.path} changes {name[:80]}, which this model does not read in a "
                    "plain matmul; merge the adapter with `stretto convert MODEL --lora ADAPTER`"
                )


@dataclass(frozen=True)
class _SharedInput:
    """The one `Shrink` of all adapted matmuls with the same input."""

    shrunk: Op
    first_columns: dict[str, int]  # of each matrix's updates


class _Builder:
    """Makes the op that replaces each adapted matmul."""

    def __init__(
        self, file: ModelFile, updates: dict[str, list[_Owned]], matmuls: Sequence[Linear]
    ) -> None:
        self._file = file
        self._updates = updates
        self._scales = cache(AdapterScales)
        self._shared: dict[Op, _SharedInput] = {}
        self._matrices_of: dict[Op, dict[str, None]] = defaultdict(dict)  # by their input
        for op in matmuls:
            self._matrices_of[op.x][op.weight.name] = None

    def fused(self, op: Linear, x: Op) -> Op:
        if op.x not in self._shared:
            self._shared[op.x] = self._shrink(x, list(self._matrices_of[op.x]))
        shared = self._shared[op.x]
        first = shared.first_columns[op.weight.name]
        return LowRankLinear(x, op.weight, shared.shrunk, first, self._up(op, RANK_GROUP))

    def with_matmuls(self, op: Linear, x: Op) -> Op:
        updates = self._updates[op.weight.name]
        down = _down(op.weight.name, updates, _MATMUL_RANK_UNIT)
        scales = self._scales(_owners(updates, _MATMUL_RANK_UNIT))
        added = Linear(Linear(x, down) * scales, self._up(op, _MATMUL_RANK_UNIT))
        return Linear(x, op.weight) + added

    def _shrink(self, x: Op, matrices: list[str]) -> _SharedInput:
        updates: list[_Owned] = []
        first_columns = {}
        for name in matrices:
            first_columns[name] = len(_owners(updates, RANK_GROUP))
            updates += self._updates[name]
        scales = self._scales(tuple(range(len(self._file.adapters))))
        down = _down(matrices[0], updates, RANK_GROUP)
        owners = _owners(updates, RANK_GROUP)[::RANK_GROUP]
        return _SharedInput(Shrink(x, scales, down, owners), first_columns)

    def _up(self, op: Linear, unit: int) -> Tensor:
        """The matmul may read only some rows of a matrix that stacks several projections."""
        name = op.weight.name
        updates = [each.update for each in self._updates[name]]
        whole = self._file.tensors[name]
        first_row = (op.weight.offset - whole.offset) // whole.row_bytes
        return Factors.of(f"{name}.lora_b", updates, unit, is_up=True).slice(first_row, op.width)


def _down(name: str, updates: Sequence[_Owned], unit: int) -> Tensor:
    return Factors.of(f"{name}.lora_a", [each.update for each in updates], unit, is_up=False)


def _owners(updates: Sequence[_Owned], unit: int) -> tuple[int, ...]:
    """The adapter of each row of the updates' `down`."""
    return tuple(owner for owner, update in updates for _ in range(-(-update.rank // unit) * unit))
