"""Drawing a sweep's charts. Only this module needs matplotlib. Sizes of figures are in inches."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import StrettoError
from stretto.base.files import atomic_path
from stretto.bench.sweep.points import Point, Series, grouped, median_speed

try:
    from matplotlib import style, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
except ImportError as error:
    raise StrettoError("charts need matplotlib: pip install 'stretto[plot]'") from error

# A model's name may hold dollar signs, which must not be parsed as mathematics.
_THEME = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_MARKERS = "os^DvP<X>*h"
_DASHES = ("-", "--", ":", "-.")
_COLOURS = 10  # in matplotlib's default cycle
_MAX_LEGEND_ROWS = 30
_MAX_X_TICKS = 12
_LOG_SCALE_DECADES = 0.8  # Values that span more get a logarithmic y axis.

Styles = dict[Series, dict[str, Any]]  # the keywords for each series' line, its label among them


@dataclass(frozen=True)
class _Axis:
    """An axis and what it shows: for x a function of a point, and for y a function of a speed."""

    label: str
    value_of: Callable[[Any], float]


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
    """Write the charts into `folder`, and return their paths."""
    written = []
    with style.context(["default", _THEME]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in figures(points):
            path = chart_paths(folder)[name]
            with atomic_path(path) as temporary:
                figure.savefig(temporary, format="png", dpi=130)
            written.append(path)
    return written


def figures(points: Sequence[Point]) -> Iterator[tuple[str, Figure]]:
    """Yield each chart with its name. The chart against the peer needs paired points."""
    styles = _styles(points)
    note = ": medians over the other settings"
    cpus = {point.cpu for point in points}
    if len(cpus) == 1:
        note += f"\n{_printable(points[0].cpu):.80}"

    title = f"Throughput{note}"
    yield "throughput_vs_threads", _line_chart(points, styles, [_THREADS], _SPEED, title)

    max_threads = {
        series: max(point.threads for point in members)
        for series, members in grouped(points, lambda point: point.series).items()
    }
    busiest = [point for point in points if point.threads == max_threads[point.series]]
    if len(set(max_threads.values())) == 1:
        title = f"Throughput with {_threads_text(busiest[0].threads)}{note}"
    else:
        title = f"Throughput with each model's most threads{note}"
    yield "throughput_vs_batch", _line_chart(busiest, styles, [_BATCH, _MICRO_BATCH], _SPEED, title)

    title = f"Latency{note}"
    yield "latency_vs_threads", _line_chart(points, styles, [_THREADS], _LATENCY, title)

    paired = [point for point in points if point.pair]
    if paired:
        yield "ours_vs_peer", _ratio_chart(paired, styles, f"Against the peer{note}")


def _styles(points: Sequence[Point]) -> Styles:
    """Style each series, fastest first. Markers and dashes differ too, for prints in grey."""
    groups = grouped(points, lambda point: point.series)

    def speed(series: Series) -> float:
        decode = [point for point in groups[series] if not point.is_prefill]
        return median_speed(decode or groups[series])

    shows_cache = any(series.cache != "f16" for series in groups)
    shows_depth = any(series.depth for series in groups)
    styles = {}
    for number, series in enumerate(sorted(groups, key=speed, reverse=True)):
        label = series.model
        if shows_cache:
            label += f", {series.cache:.20} cache"
        if shows_depth:
            label += f", depth {series.depth}"
        # Colours and dashes would repeat together after 20 series, so the dashes shift there.
        dashes = number + number // math.lcm(_COLOURS, len(_DASHES))
        styles[series] = {
            "label": _printable(label),
            "color": f"C{number % _COLOURS}",
            "marker": _MARKERS[number % len(_MARKERS)],
            "linestyle": _DASHES[dashes % len(_DASHES)],
            "markersize": 8,
            "markerfacecolor": "none",
            "markeredgewidth": 1.5,
        }
    return styles


def _line_chart(
    points: Sequence[Point], styles: Styles, x_axes: Sequence[_Axis], y: _Axis, title: str
) -> Figure:
    """Draw a row of panels for each x axis, with a column for prefill and one for decode."""
    phases = _by_phase(points)
    labels = [keywords["label"] for keywords in styles.values()]
    legend_columns = math.ceil(len(labels) / _MAX_LEGEND_ROWS)
    height = max(2 + 4.5 * len(x_axes), 1.5 + 0.25 * len(labels) / legend_columns)
    width = 1.5 + 4.5 * len(phases) + legend_columns * _label_width(labels)
    figure = Figure((width, height), layout="constrained")
    panels = figure.subplots(len(x_axes), len(phases), squeeze=False)
    for x, row in zip(x_axes, panels, strict=True):
        for (phase, shown), panel in zip(phases.items(), row, strict=True):
            panel.set_title(phase)
            _draw_lines(panel, shown, styles, x, y)
    handles = [Line2D([], [], **keywords) for keywords in styles.values()]
    figure.legend(
        handles,
        labels,
        loc="outside right center",
        ncols=legend_columns,
        frameon=False,
        handlelength=3,
    )
    figure.suptitle(title)
    return figure


def _draw_lines(panel: Axes, points: Sequence[Point], styles: Styles, x: _Axis, y: _Axis) -> None:
    """Draw a line for each series. The grid's values are evenly spaced along x."""
    x_values = sorted({x.value_of(point) for point in points})
    all_heights = []
    for series, members in grouped(points, lambda point: point.series).items():
        cells = sorted(grouped(members, x.value_of).items())
        positions = [x_values.index(value) for value, _ in cells]
        heights = [y.value_of(median_speed(cell)) for _, cell in cells]
        panel.plot(positions, heights, **styles[series])
        all_heights += heights
    stride = math.ceil(len(x_values) / _MAX_X_TICKS)
    panel.set_xticks(range(0, len(x_values), stride), [str(value) for value in x_values[::stride]])
    panel.set(xlabel=x.label, ylabel=y.label, xlim=(-0.25, len(x_values) - 0.75))
    decades = math.log10(max(all_heights) / min(all_heights))
    if decades > _LOG_SCALE_DECADES:
        panel.set(yscale="log", ylabel=f"{y.label} (logarithmic)")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 4 else (1,)))
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        panel.set_ylim(0, 1.08 * max(all_heights))
    panel.yaxis.set_major_formatter(lambda value, _: _number_text(value))
    panel.grid(alpha=0.25)


def _ratio_chart(points: Sequence[Point], styles: Styles, title: str) -> Figure:
    """Draw the ratio to the peer's speed, with a bar for each series and thread count."""
    rank = {series: number for number, series in enumerate(styles)}
    labels = {}
    for point in sorted(points, key=lambda point: (rank[point.series], point.threads)):
        label = styles[point.series]["label"]
        if point.peer_cache not in ("", point.series.cache):
            label += _printable(f" (peer: {point.peer_cache:.20})")
        labels[point.series, point.threads] = f"{label}, {_threads_text(point.threads)}"
    positions = {bar: number for number, bar in enumerate(labels)}
    phases = _by_phase(points)
    width = 1 + 4.8 * len(phases) + _label_width(list(labels.values()))
    height = 2 + 0.3 * len(labels)
    figure = Figure((width, height), layout="constrained")
    (panels,) = figure.subplots(1, len(phases), squeeze=False, sharey=True)
    for (phase, shown), panel in zip(phases.items(), panels, strict=True):
        longest = 1.0
        for bar, members in grouped(shown, lambda point: (point.series, point.threads)).items():
            pairs = [point.pair for point in members if point.pair]
            ours = statistics.median(pair.ours for pair in pairs)
            peer = statistics.median(pair.peer for pair in pairs)
            colour = styles[members[0].series]["color"]
            drawn = panel.barh(positions[bar], ours / peer, 0.7, color=colour)
            text = f"{ours / peer:.2f}x  ({_number_text(ours)} : {_number_text(peer)})"
            panel.bar_label(drawn, [text], padding=7, fontsize=9, backgroundcolor="white")
            longest = max(longest, ours / peer)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=phase, xlim=(0, 1.6 * longest))
        panel.set_xlabel("Ratio of speeds (ours : the peer's, in tokens a second)")
    panels[0].set_yticks(range(len(labels)), list(labels.values()))
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    figure.suptitle(title)
    return figure


def _by_phase(points: Sequence[Point]) -> dict[str, list[Point]]:
    groups = grouped(points, lambda point: "Prefill" if point.is_prefill else "Decode")
    return {phase: groups[phase] for phase in ("Prefill", "Decode") if phase in groups}


def _label_width(labels: Sequence[str]) -> float:
    return 0.8 + 0.085 * max(map(len, labels))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _threads_text(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def _number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
