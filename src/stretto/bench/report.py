"""Results as llama-bench prints them: Markdown, CSV, JSON or JSON lines."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Result = dict[str, Any]
Columns = dict[str, tuple[int, Callable[[Result], str]]]  # heading: width and content

_CSV_EXTRA = ("int8_peak_gops", "gops", "read_bandwidth_gbs", "gbs", "f32_peak_gops")


def _limit(r: Result) -> str:
    if r["n_gen"]:
        return f"{r['share']:.0%} of {r['read_bandwidth_gbs']:.1f} GB/s read"
    if "f32_peak_gops" in r:
        return f"{r['share']:.0%} of {r['f32_peak_gops']:.0f} GOPS f32"
    return f"{r['share']:.0%} of {r['int8_peak_gops']:.0f} GOPS int8"


_COLUMNS: Columns = {
    "model": (22, lambda r: r["model_type"].replace("|", " ")),
    "size": (11, lambda r: f"{r['model_size'] / 2**20:.2f} MiB"),
    "threads": (7, lambda r: str(r["n_threads"])),
    "batch": (9, lambda r: f"{r['n_batch']}/{r['n_ubatch']}"),
    "type": (13, lambda r: cache_name(r["type_k"], r["type_v"])),
    "test": (14, lambda r: str(r["test"])),
    "t/s": (17, lambda r: f"{r['avg_ts']:.2f} ± {r['stddev_ts']:.2f}"),
    "share of the limit": (22, _limit),
}
_PEER_COLUMNS: Columns = {
    "median": (8, lambda r: f"{r['median_ts']:.2f}"),
    "peer": (8, lambda r: f"{r['peer_ts']:.2f}"),
    "peer type": (9, lambda r: cache_name(r["peer_type_k"], r["peer_type_v"])),
    "ratio": (6, lambda r: f"{r['ratio']:.2f}x"),
}

_PROMPT_COLUMNS: Columns = {
    "kind": (10, lambda r: r["kind"].replace("|", " ")),
    "type": (13, lambda r: cache_name(r["type_k"], r["type_v"])),
    "prompts": (7, lambda r: str(r["prompts"])),
    "tokens": (6, lambda r: str(r["tokens"])),
    "plain t/s": (9, lambda r: f"{r['plain_ts']:.2f}"),
    "speculative t/s": (15, lambda r: f"{r['speculative_ts']:.2f}"),
    "speed-up": (8, lambda r: f"{r['speedup']:.2f}x"),
    "least": (6, lambda r: f"{r['least_speedup']:.2f}x"),
    "drafts accepted": (15, lambda r: f"{r['draft_n_accepted']} of {r['draft_n']}"),
}


_PROFILE_COLUMNS: Columns = {
    "op": (14, lambda r: str(r["op"])),
    "jobs": (4, lambda r: str(r["jobs"])),
    "least tiles": (11, lambda r: str(r["least_tiles"])),
    "ms": (9, lambda r: f"{r['ms']:.3f}"),
    "share": (6, lambda r: f"{r['share']:.1%}"),
    "ms at the limit": (15, lambda r: f"{r['limit_ms']:.3f}" if r["limit_ms"] else ""),
}


def cache_name(keys: str, values: str) -> str:
    return keys if keys == values else f"{keys}/{values}"


def table_lines(columns: Columns, result: Result, *, is_first: bool) -> Iterator[str]:
    widths = [width for width, _ in columns.values()]
    heading = [list(columns), ["-" * (width - 1) + ":" for width in widths]]
    for cells in (*heading * is_first, [show(result) for _, show in columns.values()]):
        yield f"| {' | '.join(map(str.rjust, cells, widths))} |"


def markdown(results: Iterable[Result], *, with_types: bool = False) -> Iterator[str]:
    """Rows appear as they are measured, so the caller says whether any cache is compressed."""
    profiled: list[Result] = []
    for number, result in enumerate(results):
        columns = _COLUMNS | (_PEER_COLUMNS if "peer" in result else {})
        columns = _PROMPT_COLUMNS if "kind" in result else columns
        if not with_types:
            columns = {name: each for name, each in columns.items() if not name.endswith("type")}
        yield from table_lines(columns, result, is_first=number == 0)
        profiled += [result] * ("profile" in result)
    for result in profiled:
        yield from ("", f"{result['model_type']}, one step of {result['test']}:", "")
        for number, row in enumerate(result["profile"]):
            yield from table_lines(_PROFILE_COLUMNS, row, is_first=number == 0)


def as_csv(results: Iterable[Result]) -> Iterator[str]:
    for number, result in enumerate(results):
        names = [n for n, v in result.items() if not isinstance(v, list) and n not in _CSV_EXTRA]
        names += () if "kind" in result else _CSV_EXTRA
        for cells in (*[names] * (number == 0), [_inert(result.get(name, "")) for name in names]):
            line = io.StringIO()
            csv.writer(line, lineterminator="", quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
            yield line.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


FORMATS: dict[str, Callable[[Iterable[Result]], Iterable[str]]] = {
    "md": markdown,
    "csv": as_csv,
    "json": lambda results: [json.dumps(list(results), indent=2)],
    "jsonl": lambda results: map(json.dumps, results),
}
