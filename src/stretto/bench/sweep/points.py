"""A report's results as points to draw: whose they are, under which settings, and how fast."""

import logging
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any, TypeVar

from stretto.base.errors import InputError
from stretto.bench.report import cache_name
from stretto.bench.sweep.report import Params, Run

log = logging.getLogger(__name__)

K = TypeVar("K")

_LONGEST_NAME = 44


@dataclass(frozen=True)
class Point:
    model: str
    cache: str
    depth: int
    is_prompt: bool
    tokens: int
    threads: int
    batch: int
    ubatch: int
    speed: float
    cpu: str = ""
    paired: tuple[float, float] | None = None  # our speed and the peer's
    peer_cache: str = ""

    @property
    def series(self) -> tuple[str, str, int]:
        """Points that differ in this are never merged."""
        return self.model, self.cache, self.depth

    @property
    def test(self) -> tuple[Any, ...]:
        sizes = self.is_prompt, self.tokens, self.threads, self.batch, self.ubatch
        return self.model.casefold(), self.cache, self.depth, *sizes


def grouped(points: Iterable[Point], key: Callable[[Point], K]) -> dict[K, list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return dict(groups)


def median_speed(points: Iterable[Point]) -> float:
    return statistics.median(point.speed for point in points)


def points_of(runs: Sequence[Run], source: str) -> list[Point]:
    results = [(run.params, r) for run in runs if run.is_ok for r in run.parsed or ()]
    usable = [(p, r) for p, r in results if r.avg_ts and bool(r.n_prompt) != bool(r.n_gen)]
    if not usable:
        raise InputError(f"{source} has no cell that succeeded, so there is nothing to draw")
    if failed := sum(not run.is_ok for run in runs):
        log.warning("%s: %d of %d cells failed, and are left out", source, failed, len(runs))
    if other := len(results) - len(usable):
        log.warning("%s: %d results time neither reading nor generating alone", source, other)
    names = _names({r.model_filename: params for params, r in usable})
    return [
        Point(
            names[r.model_filename],
            cache_name(r.type_k, r.type_v),
            r.n_depth,
            bool(r.n_prompt),
            r.n_prompt + r.n_gen,
            r.n_threads,
            r.n_batch,
            r.n_ubatch,
            r.avg_ts,
            r.cpu_info,
            (r.median_ts or r.avg_ts, r.peer_ts) if r.peer_ts else None,
            cache_name(r.peer_type_k or r.type_k, r.peer_type_v or r.type_v),
        )
        for _, r in usable
    ]


def against(ours: Sequence[Point], theirs: Sequence[Point], source: str) -> list[Point]:
    """Each point is paired with the other report's of the same file name and settings."""
    own, other = (grouped(points, lambda point: point.test) for points in (ours, theirs))
    pairs = {t: (median_speed(own[t]), median_speed(other[t])) for t in own.keys() & other.keys()}
    if not pairs:
        message = f"{source} has no cell with the same file name and settings; sweep the same grid"
        raise InputError(message, "against")
    if {point.cpu for point in ours} != {point.cpu for point in theirs}:
        log.warning("%s was measured on another processor", source)
    return [replace(point, paired=pairs.get(point.test), peer_cache="") for point in ours]


def _names(models: dict[str, Params]) -> dict[str, str]:
    """A short name for each file, and no two alike."""
    names = {path: _name(path, params) for path, params in models.items()}
    for remedy in ("{folder}/{name}", "{name} #{number}"):
        uses = Counter(names.values())
        for number, (path, name) in enumerate(names.items(), 1):
            if uses[name] > 1:
                folder = PureWindowsPath(path).parent.name[-20:]
                names[path] = remedy.format(folder=folder, name=name, number=number)
    return names


def _name(path: str, params: Params) -> str:
    name = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", PureWindowsPath(path).name)
    if name == "model" and params.model_repo:  # as every converted checkpoint is called
        name = f"{PureWindowsPath(params.model_repo).name}-{params.quantization or ''}".rstrip("-")
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
