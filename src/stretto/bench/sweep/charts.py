"""A sweep's charts. This module alone needs matplotlib."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import StrettoError
from stretto.base.files import atomic_path
from stretto.bench.sweep.points import Point, grouped, median_speed

try:
    from matplotlib import style, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError as error:
    raise StrettoError("charts need matplotlib: pip install 'stretto[plot]'") from error

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_MARKERS, _DASHES = "os^DvP<X>*h", ("-", "--", ":", "-.")
_TESTS = {True: "Reading a prompt", False: "Generating"}
_LEGEND_ROWS = 30

Series = tuple[str, str, int]


@dataclass(frozen=True)
class _Axis:
    label: str
    of: Callable[[Any], float]


_THREADS = _Axis("Threads", lambda point: point.threads)
_BATCH = _Axis("Batch size", lambda point: point.batch)
_MICRO_BATCH = _Axis("Micro-batch size", lambda point: point.ubatch)
_SPEED = _Axis("Tokens a second", lambda speed: speed)
_LATENCY = _Axis("Milliseconds a token", lambda speed: 1000 / speed)


def chart_paths(folder: Path) -> dict[str, Path]:
    """The file of each chart that `draw` may write."""
    names = ("throughput_vs_threads", "throughput_vs_batch", "latency_vs_threads", "ours_vs_peer")
    return {name: folder / f"{name}.png" for name in names}


def draw(points: Sequence[Point], folder: Path) -> list[Path]:
    paths = []
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in figures(points):
            paths.append(chart_paths(folder)[name])
            with atomic_path(paths[-1]) as temporary:
                figure.savefig(temporary, format="png", dpi=130)
    return paths


def figures(points: Sequence[Point]) -> Iterator[tuple[str, Figure]]:
    looks = _looks(points)
    cpus = {point.cpu for point in points}
    where = f"\n{_plain(min(cpus)):.80}" if len(cpus) == 1 else ""
    note = f": medians over the other settings{where}"
    yield "throughput_vs_threads", _lines(points, looks, [_THREADS], _SPEED, f"Throughput{note}")
    most = {
        series: max(point.threads for point in own)
        for series, own in grouped(points, lambda point: point.series).items()
    }
    busiest = [point for point in points if point.threads == most[point.series]]
    counts = set(most.values())
    threads = _threads(*counts) if len(counts) == 1 else "each model's most threads"
    title = f"Throughput with {threads}{note}"
    yield "throughput_vs_batch", _lines(busiest, looks, [_BATCH, _MICRO_BATCH], _SPEED, title)
    yield "latency_vs_threads", _lines(points, looks, [_THREADS], _LATENCY, f"Latency{note}")
    if paired := [point for point in points if point.paired]:
        yield "ours_vs_peer", _ratios(paired, looks, f"Against the peer{note}")


def _plain(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def _number(value: float, _: Any = None) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _looks(points: Sequence[Point]) -> dict[Series, dict[str, Any]]:
    """Fastest first. Colour, marker and dashes all differ, so that grey prints can be read too."""
    generating = any(not point.is_prompt for point in points)
    groups = grouped(points, lambda point: point.series)

    def speed(series: Series) -> float:
        return median_speed(
            [p for p in groups[series] if p.is_prompt != generating] or groups[series]
        )

    looks = {}
    for number, series in enumerate(sorted(groups, key=speed, reverse=True)):
        model, cache, depth = series
        label = model + f", {cache:.20} cache" * any(other[1] != "f16" for other in groups)
        label += f", depth {depth}" * any(other[2] for other in groups)
        looks[series] = {
            "label": _plain(label),
            "color": f"C{number % 10}",
            "marker": _MARKERS[number % len(_MARKERS)],
            "linestyle": _DASHES[(number + number // 20) % len(_DASHES)],
            "markersize": 8,
            "markerfacecolor": "none",
            "markeredgewidth": 1.5,
        }
    return looks


def _inches(labels: Sequence[str]) -> float:
    return 0.8 + 0.085 * max(map(len, labels))


def _lines(
    points: Sequence[Point],
    looks: dict[Series, dict[str, Any]],
    rows: Sequence[_Axis],
    y: _Axis,
    title: str,
) -> Figure:
    tests = sorted(grouped(points, lambda point: point.is_prompt).items(), reverse=True)
    labels, columns = [look["label"] for look in looks.values()], -(-len(looks) // _LEGEND_ROWS)
    height = max(2 + 4.5 * len(rows), 1.5 + 0.25 * len(looks) / columns)
    width = 1.5 + 4.5 * len(tests) + columns * _inches(labels)
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(len(rows), len(tests), squeeze=False)
    for x, row in zip(rows, panels, strict=True):
        for (is_prompt, shown), panel in zip(tests, row, strict=True):
            panel.set_title(_TESTS[is_prompt])
            _panel(panel, shown, looks, x, y)
    handles = [Line2D([], [], **look) for look in looks.values()]
    figure.legend(
        handles, labels, loc="outside right center", ncols=columns, frameon=False, handlelength=3
    )
    figure.suptitle(title)
    return figure


def _panel(
    panel: Axes, points: Sequence[Point], looks: dict[Series, dict[str, Any]], x: _Axis, y: _Axis
) -> None:
    """The grid's values stand evenly along x. Speeds far apart get a logarithmic y."""
    steps, heights = sorted({x.of(point) for point in points}), []
    for series, own in grouped(points, lambda point: point.series).items():
        cells = sorted(grouped(own, x.of).items())
        values = [y.of(median_speed(same)) for _, same in cells]
        panel.plot([steps.index(step) for step, _ in cells], values, **looks[series])
        heights += values
    every = -(-len(steps) // 12)
    panel.set_xticks(range(0, len(steps), every), [str(step) for step in steps[::every]])
    panel.set(xlabel=x.label, ylabel=y.label, xlim=(-0.25, len(steps) - 0.75))
    if (decades := math.log10(max(heights) / min(heights))) > 0.8:
        panel.set(yscale="log", ylabel=f"{y.label} (logarithmic)")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 4 else (1,)))
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        panel.set_ylim(0, 1.08 * max(heights))
    panel.yaxis.set_major_formatter(_number)
    panel.grid(alpha=0.25)


def _ratios(points: Sequence[Point], looks: dict[Series, dict[str, Any]], title: str) -> Figure:
    """A bar for each series and thread count."""
    order, labels = list(looks), {}
    for point in sorted(points, key=lambda point: (order.index(point.series), point.threads)):
        other = f" (peer: {point.peer_cache:.20})" * (point.peer_cache not in ("", point.cache))
        label = f"{looks[point.series]['label']}{_plain(other)}, {_threads(point.threads)}"
        labels[point.series, point.threads] = label
    tests = sorted(grouped(points, lambda point: point.is_prompt).items(), reverse=True)
    size = 1 + 4.8 * len(tests) + _inches(list(labels.values())), 2 + 0.3 * len(labels)
    figure, places = Figure(size, layout="constrained"), list(labels)
    panels = figure.subplots(1, len(tests), squeeze=False, sharey=True)[0]
    for (is_prompt, shown), panel in zip(tests, panels, strict=True):
        longest = 1.0
        for bar, own in grouped(shown, lambda point: (point.series, point.threads)).items():
            pairs = [point.paired for point in own if point.paired]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            drawn = panel.barh(places.index(bar), ours / theirs, 0.7, color=looks[bar[0]]["color"])
            text = f"{ours / theirs:.2f}x  ({_number(ours)} : {_number(theirs)})"
            panel.bar_label(drawn, [text], padding=7, fontsize=9, backgroundcolor="white")
            longest = max(longest, ours / theirs)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=_TESTS[is_prompt], xlim=(0, 1.6 * longest))
        panel.set_xlabel("Ratio of speeds (ours : the peer's, in tokens a second)")
    panels[0].set_yticks(range(len(labels)), list(labels.values()))
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    figure.suptitle(title)
    return figure
