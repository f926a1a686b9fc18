"""A report's results as points to draw: which model, under which settings, and how fast."""

import logging
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath  # It splits at either kind of slash, so any report reads.
from typing import Any, NamedTuple, TypeVar

from stretto.base.errors import InputError
from stretto.bench.report import cache_name
from stretto.bench.sweep.report import Params, Result, Run

log = logging.getLogger(__name__)

K = TypeVar("K")

_MAX_NAME_CHARACTERS = 44
_MAX_FOLDER_CHARACTERS = 20


class Series(NamedTuple):
    """One line of a chart. Points of different series are never merged."""

    model: str
    cache: str
    depth: int


class SpeedPair(NamedTuple):
    """Stretto's speed and the peer's on the same test."""

    ours: float
    peer: float


@dataclass(frozen=True, kw_only=True)
class Point:
    """One measured speed of prefill or of decode, in tokens a second."""

    series: Series
    is_prefill: bool
    tokens: int
    threads: int
    batch: int
    ubatch: int
    speed: float
    cpu: str = ""
    pair: SpeedPair | None = None
    peer_cache: str = ""

    @property
    def test(self) -> tuple[Any, ...]:
        """What must be equal for a point of another report to be this point's peer."""
        series = self.series._replace(model=self.series.model.casefold())
        return series, self.is_prefill, self.tokens, self.threads, self.batch, self.ubatch


def grouped(points: Iterable[Point], key: Callable[[Point], K]) -> dict[K, list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return dict(groups)


def median_speed(points: Iterable[Point]) -> float:
    return statistics.median(point.speed for point in points)


def points_of(runs: Sequence[Run], source: str) -> list[Point]:
    """Make a point of each result that can be drawn, and warn about those that cannot."""
    results = [(run.params, result) for run in runs if run.is_ok for result in run.parsed or ()]
    usable = [(params, result) for params, result in results if _is_drawable(result)]
    if not usable:
        raise InputError(f"{source} has no cell that succeeded, so there is nothing to draw")
    failed = [run for run in runs if not run.is_ok]
    if failed:
        log.warning("%s: %d of %d cells failed, and are left out", source, len(failed), len(runs))
    if len(usable) < len(results):
        log.warning(
            "%s: %d results time neither prefill alone nor decode alone, and are left out",
            source,
            len(results) - len(usable),
        )
    names = _distinct_names({result.model_filename: params for params, result in usable})
    return [_point(result, names[result.model_filename]) for _, result in usable]


def against(ours: Sequence[Point], theirs: Sequence[Point], source: str) -> list[Point]:
    """Pair each point with the other report's point of the same file name and settings."""
    our_tests = grouped(ours, lambda point: point.test)
    their_tests = grouped(theirs, lambda point: point.test)
    pairs = {
        test: SpeedPair(median_speed(our_tests[test]), median_speed(their_tests[test]))
        for test in our_tests.keys() & their_tests.keys()
    }
    if not pairs:
        message = f"{source} has no cell with the same file name and settings; sweep the same grid"
        raise InputError(message, "against")
    if {point.cpu for point in ours} != {point.cpu for point in theirs}:
        log.warning("%s was measured on another processor", source)
    return [replace(point, pair=pairs.get(point.test), peer_cache="") for point in ours]


def _is_drawable(result: Result) -> bool:
    is_one_phase = bool(result.n_prompt) != bool(result.n_gen)
    return is_one_phase and result.avg_ts > 0


def _point(result: Result, model: str) -> Point:
    pair = SpeedPair(result.median_ts or result.avg_ts, result.peer_ts) if result.peer_ts else None
    return Point(
        series=Series(model, cache_name(result.type_k, result.type_v), result.n_depth),
        is_prefill=bool(result.n_prompt),
        tokens=result.n_prompt + result.n_gen,
        threads=result.n_threads,
        batch=result.n_batch,
        ubatch=result.n_ubatch,
        speed=result.avg_ts,
        cpu=result.cpu_info,
        pair=pair,
        peer_cache=cache_name(
            result.peer_type_k or result.type_k, result.peer_type_v or result.type_v
        ),
    )


def _distinct_names(models: dict[str, Params]) -> dict[str, str]:
    """Give each file a short name. Equal names get their folder, and if need be a number."""
    names = {path: _short_name(path, params) for path, params in models.items()}
    for longer in ("{folder}/{name}", "{name} #{number}"):
        uses = Counter(names.values())
        for number, (path, name) in enumerate(names.items(), 1):
            if uses[name] > 1:
                folder = PureWindowsPath(path).parent.name[-_MAX_FOLDER_CHARACTERS:]
                names[path] = longer.format(folder=folder, name=name, number=number)
    return names


def _short_name(path: str, params: Params) -> str:
    name = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", PureWindowsPath(path).name)
    if name == "model" and params.model_repo:  # Every converted checkpoint is called model.gguf.
        name = f"{PureWindowsPath(params.model_repo).name}-{params.quantization or ''}".rstrip("-")
    if len(name) <= _MAX_NAME_CHARACTERS:
        return name
    half = _MAX_NAME_CHARACTERS // 2
    return f"{name[: half - 1]}…{name[-half:]}"
