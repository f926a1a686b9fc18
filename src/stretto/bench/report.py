"""Printing results as llama-bench does: in Markdown, CSV, JSON or JSON lines."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import tee
from typing import Any, NamedTuple

Result = dict[str, Any]


class Column(NamedTuple):
    """One column of a Markdown table. Its width is fixed, since rows appear one by one."""

    heading: str
    width: int
    cell: Callable[[Result], str]


# Each result has only some of these fields, but every row of a CSV file needs the same columns.
_LIMIT_FIELDS = ("int8_peak_gops", "gops", "read_bandwidth_gbs", "gbs", "f32_peak_gops")
_FORMULA_STARTS = tuple("=+-@\t\r")


def _share_of_limit(result: Result) -> str:
    if result["n_gen"]:
        limit = f"{result['read_bandwidth_gbs']:.1f} GB/s read"
    elif "f32_peak_gops" in result:
        limit = f"{result['f32_peak_gops']:.0f} GOPS f32"
    else:
        limit = f"{result['int8_peak_gops']:.0f} GOPS int8"
    return f"{result['share']:.0%} of {limit}"


_CACHE_TYPE = Column("type", 13, lambda r: cache_name(r["type_k"], r["type_v"]))
_PEER_CACHE_TYPE = Column("peer type", 9, lambda r: cache_name(r["peer_type_k"], r["peer_type_v"]))
_SPEED_COLUMNS = (
    Column("model", 22, lambda r: r["model_type"].replace("|", " ")),
    Column("size", 11, lambda r: f"{r['model_size'] / 2**20:.2f} MiB"),
    Column("threads", 7, lambda r: str(r["n_threads"])),
    Column("batch", 9, lambda r: f"{r['n_batch']}/{r['n_ubatch']}"),
    _CACHE_TYPE,
    Column("test", 14, lambda r: str(r["test"])),
    Column("t/s", 17, lambda r: f"{r['avg_ts']:.2f} ± {r['stddev_ts']:.2f}"),
    Column("share of the limit", 22, _share_of_limit),
)
_PEER_COLUMNS = (
    Column("median", 8, lambda r: f"{r['median_ts']:.2f}"),
    Column("peer", 8, lambda r: f"{r['peer_ts']:.2f}"),
    _PEER_CACHE_TYPE,
    Column("ratio", 6, lambda r: f"{r['ratio']:.2f}x"),
)
_PROMPT_COLUMNS = (
    Column("kind", 10, lambda r: r["kind"].replace("|", " ")),
    _CACHE_TYPE,
    Column("prompts", 7, lambda r: str(r["prompts"])),
    Column("tokens", 6, lambda r: str(r["tokens"])),
    Column("plain t/s", 9, lambda r: f"{r['plain_ts']:.2f}"),
    Column("speculative t/s", 15, lambda r: f"{r['speculative_ts']:.2f}"),
    Column("speed-up", 8, lambda r: f"{r['speedup']:.2f}x"),
    Column("least", 6, lambda r: f"{r['least_speedup']:.2f}x"),
    Column("drafts accepted", 15, lambda r: f"{r['draft_n_accepted']} of {r['draft_n']}"),
)
_PROFILE_COLUMNS = (
    Column("op", 14, lambda r: str(r["op"])),
    Column("jobs", 4, lambda r: str(r["jobs"])),
    Column("least tiles", 11, lambda r: str(r["least_tiles"])),
    Column("ms", 9, lambda r: f"{r['ms']:.3f}"),
    Column("share", 6, lambda r: f"{r['share']:.1%}"),
    Column("ms at the limit", 15, lambda r: f"{r['limit_ms']:.3f}" if r["limit_ms"] else ""),
)


def cache_name(type_k: str, type_v: str) -> str:
    """Name a pair of KV cache types, as in "q8_0" or "q8_0/f16"."""
    return type_k if type_k == type_v else f"{type_k}/{type_v}"


def table(columns: Sequence[Column], rows: Iterable[Result]) -> Iterator[str]:
    """Yield the lines of a Markdown table."""

    def line(cells: Iterable[str]) -> str:
        padded = (cell.rjust(column.width) for cell, column in zip(cells, columns, strict=True))
        return f"| {' | '.join(padded)} |"

    yield line(column.heading for column in columns)
    yield line("-" * (column.width - 1) + ":" for column in columns)
    for row in rows:
        yield line(column.cell(row) for column in columns)


def markdown(results: Iterable[Result], *, with_types: bool = False) -> Iterator[str]:
    """Yield a table of the results, and then one for each profile.

    The columns are chosen at the first result, so the caller says whether any later one has a
    quantised KV cache.
    """
    results, for_profiles, for_columns = tee(results, 3)
    first = next(for_columns, None)
    if first is None:
        return
    columns: Sequence[Column] = _SPEED_COLUMNS
    if "kind" in first:
        columns = _PROMPT_COLUMNS
    elif "peer" in first:
        columns = _SPEED_COLUMNS + _PEER_COLUMNS
    if not with_types:
        columns = [column for column in columns if column not in (_CACHE_TYPE, _PEER_CACHE_TYPE)]
    yield from table(columns, results)
    for result in for_profiles:
        if "profile" in result:
            yield from ("", f"{result['model_type']}, one step of {result['test']}:", "")
            yield from table(_PROFILE_COLUMNS, result["profile"])


def as_csv(results: Iterable[Result]) -> Iterator[str]:
    """Yield a heading and a line for each result. Lists, such as the samples, are left out."""
    for number, result in enumerate(results):
        fields = [
            field
            for field, value in result.items()
            if not isinstance(value, list) and field not in _LIMIT_FIELDS
        ]
        if "kind" not in result:
            fields += _LIMIT_FIELDS
        if number == 0:
            yield _csv_line(fields)
        yield _csv_line([_as_plain_text(result.get(field, "")) for field in fields])


def _csv_line(cells: Sequence[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="", quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue()


def _as_plain_text(cell: Any) -> Any:
    """Quote text that starts like a formula, which a spreadsheet would otherwise run."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


FORMATS: dict[str, Callable[[Iterable[Result]], Iterable[str]]] = {
    "md": markdown,
    "csv": as_csv,
    "json": lambda results: [json.dumps(list(results), indent=2)],
    "jsonl": lambda results: map(json.dumps, results),
}
