"""Prefix caching beyond the pools: pages saved on disk, and the last pages of whole prompts.

The pools (memory/pool.py) find full pages that are still in the KV cache. This module adds the two
tiers that need a page's bytes. Every key comes from the sequence, and so includes its cache salt.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stretto.backends.layout.integer_pages import stores_integers
from stretto.base.settings import SETTINGS, Settings
from stretto.formats.blocks import BlockFormat
from stretto.formats.model_file import ModelFile
from stretto.graph.attention import Attention, Rotations
from stretto.graph.cache_kinds import CacheKind
from stretto.graph.experts import Routing
from stretto.graph.program import Program
from stretto.graph.step import PAGE
from stretto.memory.disk import DiskTier
from stretto.memory.pool import PagePool
from stretto.memory.sequence import NO_PAGE, Sequence
from stretto.models import model_metadata
from stretto.planning.plan import Plan

# The version of a saved page's bytes. Raise it when their layout or their arithmetic changes.
PAGE_VERSION = 1

_PageCopies: TypeAlias = dict[CacheKind, NDArray[np.uint8]]


# The fingerprint covers these settings by their effect on the plan. Two spellings of one plan,
# such as `--device auto` and `--device cpu` on a machine without a GPU, share their pages.
_COVERED_BY_PLAN = {
    *("ctx_size", "cache_type_k", "cache_type_v", "fa_window", "expert_top_k", "adaptive_experts"),
    *("device", "cpu_target", "n_gpu_layers"),
    *("target_devices", "target_layer_split", "target_split_mode"),
}


def _other_kv_settings(settings: Settings) -> list[tuple[str, object]]:
    """Defaults are left out, so that a new setting does not orphan the pages already saved."""
    return sorted(
        (name, value)
        for name, value in settings.non_default().items()
        if SETTINGS[name].changes_kv and name not in _COVERED_BY_PLAN
    )


def fingerprint(file: ModelFile, plan: Plan, settings: Settings) -> str:
    """The name of the folder of saved pages: a digest of everything that their bytes depend on.

    The digested text is part of the format on disk. If it changes, saved pages are not found.
    """
    digest = hashlib.sha256()

    def add(facts: object) -> None:
        digest.update(repr(facts).encode())

    # With each key in its usual spelling, so that no page from a misreading of one is found.
    add(sorted(model_metadata(file).values.items()))
    for tensor in file.tensors.values():
        add((tensor.name, tensor.shape, tensor.format.name, tensor.file.modified_ns))
        first_row = np.empty(tensor.row_bytes, np.uint8)
        tensor.slice(0, 1).read_into(first_row)
        digest.update(first_row.tobytes())

    graph = plan.graph
    frequencies = [op.frequencies.tolist() for op in graph.ops if isinstance(op, Rotations)]
    windows = [op.window for op in graph.caches] + [op.window for op in graph.entries]
    add(
        (
            frequencies,
            windows,
            plan.target.name,
            (settings.lossy.cache_type_k, settings.lossy.cache_type_v),
        )
    )
    lossy_windows = [
        op.lossy_window for op in graph.ops if isinstance(op, Attention) and op.lossy_window
    ]
    if lossy_windows:
        add(lossy_windows)
    integer_layers = [stores_integers(op, plan.target) for op in graph.caches]
    if any(integer_layers):
        add(("integer pages", integer_layers))
    formats = (tensor.format for tensor in file.tensors.values())
    if any(isinstance(each, BlockFormat) and each.small_subscales for each in formats):
        add("integer subscales")  # Pages from matmuls that applied them in f32 have other bits.
    if len(plan.devices.shards) > 1:
        add((plan.device, [[op.width for op in stage.graph.ops] for stage in plan.stages]))
    if plan.gpu:
        add((plan.gpu.product, plan.gpu_layers))
    for page_format in sorted({stage.device.page_format for stage in plan.stages}):
        digest.update(page_format.encode())
    if graph.mixtures:
        digest.update(_routing_text(graph.mixtures[0].route.routing).encode())
    if others := _other_kv_settings(settings):
        digest.update(repr(others).encode())
    return f"v{PAGE_VERSION}-{digest.hexdigest()[:32]}"


def _routing_text(routing: Routing) -> str:
    """The routing as the fingerprint spells it, whatever its class and fields are called."""
    return (
        f"Routing(experts={routing.experts!r}, used={routing.used!r}, scoring={routing.scoring!r}, "
        f"normalises={routing.normalises!r}, scale={routing.scale!r}, "
        f"groups={routing.groups!r}, groups_used={routing.groups_used!r}, "
        f"thinning=Thinning(most={routing.pruning.max_experts!r}, share={routing.pruning.share!r}))"
    )


class PrefixCache:
    """Lets a sequence skip the prefill that the pools, the disk or an equal prompt have done."""

    def __init__(
        self,
        program: Program,
        pools: Mapping[CacheKind, PagePool],
        prompt_slots: int,
        disk: DiskTier | None,
    ) -> None:
        """The unfinished last pages of the newest `prompt_slots` prompts are kept as copies."""
        self._program = program
        self._pools = pools
        self._disk = disk
        # A prompt's last token is run again, and a cache that is updated in place cannot go back.
        can_go_back = not any(kind.updates_in_place for kind in pools)
        self._prompt_slots = prompt_slots if can_go_back else 0
        self._last_pages: dict[bytes, _PageCopies] = {}  # by whole-prompt key, oldest first

    @staticmethod
    def open_disk(file: ModelFile, plan: Plan, settings: Settings) -> DiskTier | None:
        """The disk tier for this model and plan, if `--kv-cache-dir` asks for one."""
        if not settings.prefix_cache.kv_cache_dir:
            return None
        folder = Path(settings.prefix_cache.kv_cache_dir).expanduser()
        return DiskTier(
            folder, fingerprint(file, plan, settings), settings.prefix_cache.kv_cache_budget << 20
        )

    def restore(self, sequence: Sequence) -> int:
        """Advance the sequence over everything that is cached, and return the tokens skipped."""
        skipped = sequence.reuse()
        if self._disk:
            loaded = self._load_from_disk(self._disk, sequence)
            skipped += sequence.reuse()
            for pool, page in loaded:
                pool.release(page)
        return skipped + self._restore_last_page(sequence)

    def _load_from_disk(self, disk: DiskTier, sequence: Sequence) -> list[tuple[PagePool, int]]:
        """Put the saved pages that the sequence can resume from into the pools.

        They are returned held, so that loading one does not evict another.
        """

        def is_cached(kind: CacheKind, key: bytes) -> bool:
            return self._pools[kind].find(key) is not None or _file_name(kind, key) in disk

        resume_entry = sequence.find_cached_prefix(is_cached)
        held = []
        for kind, pool in self._pools.items():
            for entry in kind.visible_entries(resume_entry * PAGE, resume_entry):
                if entry < sequence.num_computed_tokens // PAGE:
                    continue
                # After a failure the rest are still read, which deletes any other damaged files.
                page = self._hold_or_load(disk, kind, sequence.page_key(entry))
                if page is not None:
                    held.append((pool, page))
        return held

    def _hold_or_load(self, disk: DiskTier, kind: CacheKind, key: bytes) -> int | None:
        """A held page with that key, or None if its file is damaged or the pool is full."""
        pool = self._pools[kind]
        page = pool.find(key)
        if page is not None:
            pool.hold(page)
            return page
        if not pool.available:
            return None
        data = disk.read(_file_name(kind, key))
        if data is None or len(data) != self._program.page_bytes[kind]:
            return None
        page = pool.allocate()
        self._program.write_page(kind, page, np.frombuffer(data, np.uint8))
        pool.publish(page, key)
        return page

    def _restore_last_page(self, sequence: Sequence) -> int:
        """If the same prompt came before, skip to its last token. Return the tokens skipped."""
        rows = sequence.pending - 1
        is_at_last_page = 0 < rows < PAGE and sequence.num_computed_tokens % PAGE == 0
        if not (sequence.shares and is_at_last_page):
            return 0
        copies = self._last_pages.get(sequence.whole_prompt_key())
        if not (copies and sequence.reserve(rows)):
            return 0
        for kind, data in copies.items():
            self._program.write_page(kind, sequence.tables[kind][-1], data)
        sequence.advance(rows)
        return rows

    def remember(self, sequence: Sequence, rows: int, *, ends_prompt: bool) -> None:
        """Keep what `rows` rows have just computed. Call it before the sequence advances."""
        if not sequence.shares:
            return
        end = sequence.num_computed_tokens + rows
        if ends_prompt and self._prompt_slots and (end - 1) % PAGE:
            self._keep_last_page(sequence, (end - 1) // PAGE)
        if self._disk:
            self._save_to_disk(self._disk, sequence, rows, ends_prompt=ends_prompt)
            if ends_prompt:
                self._disk.touch(_files_to_resume_at(sequence, end // PAGE))

    def _keep_last_page(self, sequence: Sequence, entry: int) -> None:
        key = sequence.whole_prompt_key()
        copies = self._last_pages.pop(key, None)
        if copies is None:
            tables = sequence.tables.items()
            copies = {kind: self._program.read_page(kind, table[entry]) for kind, table in tables}
        self._last_pages[key] = copies
        if len(self._last_pages) > self._prompt_slots:
            del self._last_pages[next(iter(self._last_pages))]

    def _save_to_disk(
        self, disk: DiskTier, sequence: Sequence, rows: int, *, ends_prompt: bool
    ) -> None:
        finished = [
            (entry, kind)
            for kind in sequence.tables
            for entry in sequence.finished_entries(kind, rows)
        ]
        if ends_prompt:
            finished += _adopted_entries(sequence)
        for entry, kind in sorted(finished, key=lambda pair: pair[0]):
            name = _file_name(kind, sequence.page_key(entry))
            if _is_worth_saving(sequence, kind, entry) and name not in disk:
                data = self._program.read_page(kind, sequence.tables[kind][entry])
                disk.write(name, data.tobytes(), _files_to_resume_at(sequence, entry))

    def close(self) -> None:
        """Finish writing to disk, and drop the copies."""
        if self._disk:
            self._disk.close()
        self._disk = None
        self._last_pages = {}


def _adopted_entries(sequence: Sequence) -> list[tuple[int, CacheKind]]:
    """The earlier pages that the sequence still holds, of kinds that save only some of theirs.

    Another sequence may have filled them, and not saved them for lack of a checkpoint there.
    """
    return [
        (entry, kind)
        for kind, table in sequence.tables.items()
        if not (kind.saves_every_page or kind.updates_in_place)
        for entry in range(sequence.num_computed_tokens // PAGE)
        if table[entry] != NO_PAGE
    ]


def _is_worth_saving(sequence: Sequence, kind: CacheKind, entry: int) -> bool:
    is_always_read = kind.keeps_first_page and entry == 0
    return kind.saves_every_page or is_always_read or sequence.checkpoint_needs(kind, entry)


def _file_name(kind: CacheKind, key: bytes) -> str:
    return f"{key.hex()}-{kind.file_tag}"


def _files_to_resume_at(sequence: Sequence, resume_entry: int) -> list[str]:
    """The names of the earlier pages that the first row of that entry reads."""
    return [
        _file_name(kind, sequence.page_key(entry))
        for kind in sequence.tables
        for entry in kind.visible_entries(resume_entry * PAGE, resume_entry)
    ]
