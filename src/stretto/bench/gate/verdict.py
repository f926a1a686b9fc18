"""Judging the rows of a gate's report, and printing them as a table."""

from collections.abc import Iterator
from typing import Any

from stretto.bench.gate.baseline import Baseline
from stretto.bench.report import Column, Result, table

_METRIC_NAMES = {"avgTokPerSec": "tokens a second", "klMean": "KL"}


def judge(
    report: dict[str, Any], baseline: Baseline | None, *, require_all: bool
) -> dict[str, Any]:
    """Return the report with its violations, and `failures`: a line for each reason to fail."""
    rows = report["variants"]
    succeeded = [row for row in rows if row.get("ok")]
    changes = list(baseline.changes(report)) if baseline else []
    backend = report["hardware"]["backend"]
    report = report | {
        "thresholdViolations": [
            _pick(row, "name", "avgTokPerSec", "thresholdTokPerSec") | {"backend": backend}
            for row in succeeded
            if _is_too_slow(row)
        ],
        "klViolations": [
            _pick(row, "name", "klMean", "klCeiling") for row in succeeded if _diverges_too_far(row)
        ],
        "comparison": {"report": baseline.source, "changes": changes} if baseline else None,
    }
    failures = [
        f"{row['name']} {problem}"
        for row in rows
        if require_all or not row.get("skipped")
        for problem in _problems(report, row)
    ]
    if all(row.get("skipped") for row in rows):
        failures = [f"nothing ran: {rows[0]['skipReason']}"]
    elif baseline and succeeded and not changes:
        failures.append(f"nothing could be compared: {baseline.source} ran none of these variants")
    return report | {"failures": failures, "passed": not failures}


def verdict_table(report: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of a Markdown table of a judged report."""

    def figure(heading: str, key: str, format: str) -> Column:
        return Column(
            heading, 8, lambda row: "" if row.get(key) is None else f"{row[key]:{format}}"
        )

    def earlier_figure(heading: str, metric: str, format: str) -> Column:
        def cell(row: Result) -> str:
            earlier = {change["metric"]: change["earlier"] for change in _changes(report, row)}
            return f"{earlier[metric]:{format}}" if metric in earlier else ""

        return Column(heading, 11, cell)

    def outcome(row: Result) -> str:
        if row.get("skipped"):
            return "skipped"
        return "FAIL" if any(_problems(report, row)) else "ok"

    columns = [
        Column("variant", 16, lambda row: row["name"]),
        figure("t/s", "avgTokPerSec", ".2f"),
        figure("floor", "thresholdTokPerSec", "g"),
        figure("KL", "klMean", ".4f"),
        figure("ceiling", "klCeiling", "g"),
        Column("drafts accepted", 25, _describe_drafts),
    ]
    if report["comparison"]:
        columns.append(earlier_figure("earlier t/s", "avgTokPerSec", ".2f"))
        columns.append(earlier_figure("earlier KL", "klMean", ".4f"))
    columns.append(Column("result", 7, outcome))
    return table(columns, report["variants"])


def _is_too_slow(row: Result) -> bool:
    floor = row["thresholdTokPerSec"]
    return floor is not None and row["avgTokPerSec"] < floor


def _diverges_too_far(row: Result) -> bool:
    ceiling = row.get("klCeiling")
    return ceiling is not None and row["klMean"] > ceiling


def _pick(row: Result, *keys: str) -> Result:
    return {key: row[key] for key in keys}


def _changes(report: dict[str, Any], row: Result) -> list[Result]:
    """The comparisons of one variant's figures with the baseline's."""
    changes = report["comparison"]["changes"] if report["comparison"] else []
    return [change for change in changes if change["name"] == row["name"]]


def _problems(report: dict[str, Any], row: Result) -> Iterator[str]:
    """Yield each thing that is wrong with a variant, as a phrase that follows its name."""
    if row.get("skipped"):
        yield f"was skipped: {row['skipReason']}"
        return
    if not row["ok"]:
        yield f"failed: {row['error']}"
        return
    if _is_too_slow(row):
        floor = row["thresholdTokPerSec"]
        yield f"gave {row['avgTokPerSec']:.2f} tokens a second, below its floor of {floor:g}"
    if _diverges_too_far(row):
        yield f"has KL {row['klMean']:.3g}, above its ceiling of {row['klCeiling']:g}"
    for change in _changes(report, row):
        if change["regressed"]:
            unit = _METRIC_NAMES[change["metric"]]
            yield f"went from {change['earlier']:.4g} to {change['now']:.4g} {unit}"


def _describe_drafts(row: Result) -> str:
    if not (row.get("ok") and row["speculation"]):
        return ""
    accepted = sum(run["draftTokensAccepted"] for run in row["runs"])
    drafted = sum(run["draftTokens"] for run in row["runs"])
    drafter = "its head" if row["speculation"]["source"] == "head" else "-md"
    return f"{accepted} of {drafted} from {drafter}"
