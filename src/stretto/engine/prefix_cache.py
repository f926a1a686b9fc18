"""Copies of pages outside the pools: on disk, and the unfinished last pages of whole prompts."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention, Rotations
from stretto.graph.cache_kinds import TAIL, CacheKind
from stretto.graph.program import Program
from stretto.graph.step import PAGE
from stretto.memory.disk import DiskTier
from stretto.memory.pool import PagePool
from stretto.memory.sequence import GONE, Sequence
from stretto.planning.plan import Plan

# Of the bytes in a saved page: their layout, and the arithmetic that made them.
PAGE_VERSION = 1


def fingerprint(file: ModelFile, plan: Plan, settings: Settings) -> str:
    """Everything that a page's bytes depend on."""
    digest = hashlib.sha256(repr(sorted(file.metadata.values.items())).encode())
    for tensor in file.tensors.values():
        first_row = np.empty(tensor.row_bytes, np.uint8)
        tensor.slice(0, 1).read_into(first_row)
        facts = (tensor.name, tensor.shape, tensor.format.name, tensor.path.stat().st_mtime_ns)
        digest.update(repr(facts).encode() + first_row.tobytes())
    angles = [op.frequencies.tolist() for op in plan.graph.ops if isinstance(op, Rotations)]
    windows = [cache.window for cache in plan.graph.caches] + [
        op.window for op in plan.graph.entries
    ]
    types = (settings.cache_type_k, settings.cache_type_v)
    digest.update(repr((angles, windows, plan.target.name, types)).encode())
    if reaches := [op.reach for op in plan.graph.ops if isinstance(op, Attention) and op.reach]:
        digest.update(repr(reaches).encode())
    if len(plan.devices.shards) > 1:
        parts = [[op.width for op in stage.graph.ops] for stage in plan.stages]
        digest.update(repr((plan.device, parts)).encode())
    if plan.adapter:
        digest.update(repr((plan.adapter.name, plan.gpu_layers)).encode())
    if plan.graph.mixtures:
        digest.update(repr(plan.graph.mixtures[0].route.routing).encode())
    return f"v{PAGE_VERSION}-{digest.hexdigest()[:32]}"


class PrefixCache:
    def __init__(
        self,
        program: Program,
        pools: Mapping[CacheKind, PagePool],
        prompt_slots: int,
        disk: DiskTier | None,
    ) -> None:
        self._program, self._pools, self._disk = program, pools, disk
        # The last token of a prompt is run again, which a recurrent state cannot go back to.
        self._slots = 0 if any(kind.updates_in_place for kind in pools) else prompt_slots
        self._tails: dict[bytes, dict[CacheKind, NDArray[np.uint8]]] = {}  # oldest first

    @staticmethod
    def open_disk(file: ModelFile, plan: Plan, settings: Settings) -> DiskTier | None:
        if not settings.kv_cache_dir:
            return None
        folder = Path(settings.kv_cache_dir).expanduser()
        return DiskTier(folder, fingerprint(file, plan, settings), settings.kv_cache_budget << 20)

    def restore(self, sequence: Sequence) -> int:
        """Reuse what pools, disk and prompt slots hold, and return the tokens skipped."""
        skipped = sequence.reuse()
        if self._disk:
            loaded = self._load(self._disk, sequence)
            skipped += sequence.reuse()
            for pool, page in loaded:
                pool.release(page)
        rows = sequence.pending - 1
        tail = (
            self._tails.get(sequence.key_of_all()) if 0 < rows < PAGE and sequence.shares else None
        )
        if tail and sequence.num_computed_tokens % PAGE == 0 and sequence.reserve(rows):
            for kind, data in tail.items():
                self._program.write_page(kind, sequence.tables[kind][-1], data)
            sequence.advance(rows)
            skipped += rows
        return skipped

    def _load(self, disk: DiskTier, sequence: Sequence) -> list[tuple[PagePool, int]]:
        def exists(kind: CacheKind, key: bytes) -> bool:
            return self._pools[kind].find(key) is not None or _name(kind, key) in disk

        end, held = sequence.reusable_pages(exists), []
        for kind, pool in self._pools.items():
            for number in kind.visible_entries(end * PAGE, end):
                if number < sequence.num_computed_tokens // PAGE:
                    continue
                key, size = sequence.key(number), self._program.page_bytes[kind]
                if (page := pool.find(key)) is not None:
                    pool.hold(page)
                elif pool.available and len(data := disk.read(_name(kind, key)) or b"") == size:
                    self._program.write_page(
                        kind, page := pool.take(), np.frombuffer(data, np.uint8)
                    )
                    pool.publish(page, key)
                else:
                    continue  # Reading on finds any other damaged file, to be written again.
                held.append((pool, page))
        return held

    def remember(self, sequence: Sequence, rows: int, *, ends_prompt: bool) -> None:
        """Call it when `rows` rows have been run, before the sequence advances over them."""
        if not sequence.shares:
            return
        end = sequence.num_computed_tokens + rows
        if ends_prompt and self._slots and (end - 1) % PAGE:
            key, tables = sequence.key_of_all(), sequence.tables.items()
            tail = self._tails.pop(key, None)
            self._tails[key] = tail or {
                w: self._program.read_page(w, table[(end - 1) // PAGE]) for w, table in tables
            }
            if len(self._tails) > self._slots:
                del self._tails[next(iter(self._tails))]
        if not self._disk:
            return
        filled = [(n, kind) for kind in sequence.tables for n in sequence.filled(kind, rows)]
        if ends_prompt and TAIL in sequence.tables:  # They may have been filled for another.
            filled += (
                (n, TAIL)
                for n, page in enumerate(
                    sequence.tables[TAIL][: sequence.num_computed_tokens // PAGE]
                )
                if page != GONE
            )
        for number, kind in sorted(filled, key=lambda entry: entry[0]):
            name, page = _name(kind, sequence.key(number)), sequence.tables[kind][number]
            is_passing = not kind.saves_every_page and not (
                sequence.is_wanted_later(kind, number) or (kind.keeps_first_page and number == 0)
            )
            if not is_passing and name not in self._disk:
                self._disk.write(
                    name, self._program.read_page(kind, page).tobytes(), _chain(sequence, number)
                )
        if ends_prompt:
            self._disk.touch(_chain(sequence, end // PAGE))

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self._disk, self._tails = None, {}


def _name(kind: CacheKind, key: bytes) -> str:
    return f"{key.hex()}-{kind.file_tag}"


def _chain(sequence: Sequence, end: int) -> list[str]:
    """The names of the pages that a position at the start of page `end` sees."""
    return [
        _name(kind, sequence.key(number))
        for kind in sequence.tables
        for number in kind.visible_entries(end * PAGE, end)
    ]
