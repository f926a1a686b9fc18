"""From the rows to the verdict, and the table that people read."""

from collections.abc import Iterator
from typing import Any

from stretto.bench.gate.earlier import Earlier
from stretto.bench.report import Columns, Result, table_lines

_METRICS = {"avgTokPerSec": "tokens a second", "klMean": "KL"}


def judged(report: dict[str, Any], earlier: Earlier | None, *, require_all: bool) -> dict[str, Any]:
    """The report with its violations, and `failures`: a line for each reason to fail."""
    rows, backend = report["variants"], report["hardware"]["backend"]
    ran = [row for row in rows if row.get("ok")]
    changes = list(earlier.changes(report)) if earlier else []
    report = report | {
        "thresholdViolations": [
            _pick(row, "name", "avgTokPerSec", "thresholdTokPerSec") | {"backend": backend}
            for row in ran
            if row["avgTokPerSec"] < (row["thresholdTokPerSec"] or 0)
        ],
        "klViolations": [
            _pick(row, "name", "klMean", "klCeiling")
            for row in ran
            if row.get("klCeiling") is not None and row["klMean"] > row["klCeiling"]
        ],
        "comparison": earlier and {"report": earlier.source, "changes": changes},
    }
    failures = [
        f"{row['name']} {problem}"
        for row in rows
        for problem in _problems(report, row)
        if require_all or not row.get("skipped")
    ]
    if all(row.get("skipped") for row in rows):
        failures = [f"nothing ran: {rows[0]['skipReason']}"]
    elif earlier and ran and not changes:
        failures.append(f"nothing could be compared: {earlier.source} ran none of these variants")
    return report | {"failures": failures, "passed": not failures}


def _pick(row: Result, *names: str) -> Result:
    return {name: row[name] for name in names}


def _changes(report: dict[str, Any], row: Result) -> list[Result]:
    changes = report["comparison"]["changes"] if report["comparison"] else []
    return [change for change in changes if change["name"] == row["name"]]


def _problems(report: dict[str, Any], row: Result) -> Iterator[str]:
    if row.get("skipped"):
        yield f"was skipped: {row['skipReason']}"
    elif not row["ok"]:
        yield f"failed: {row['error']}"
    if any(each["name"] == row["name"] for each in report["thresholdViolations"]):
        speed, floor = row["avgTokPerSec"], row["thresholdTokPerSec"]
        yield f"gave {speed:.2f} tokens a second, below its floor of {floor:g}"
    if any(each["name"] == row["name"] for each in report["klViolations"]):
        yield f"has KL {row['klMean']:.3g}, above its ceiling of {row['klCeiling']:g}"
    for each in _changes(report, row):
        if each["regressed"]:
            yield f"went from {each['earlier']:.4g} to {each['now']:.4g} {_METRICS[each['metric']]}"


def table(report: dict[str, Any]) -> Iterator[str]:
    def figure(name: str, format: str) -> tuple[int, Any]:
        return 8, lambda r: "" if r.get(name) is None else f"{r[name]:{format}}"

    def earlier(metric: str, format: str) -> tuple[int, Any]:
        return 11, lambda r: "".join(
            f"{c['earlier']:{format}}" for c in _changes(report, r) if c["metric"] == metric
        )

    def result(row: Result) -> str:
        return "skipped" if row.get("skipped") else "FAIL" if any(_problems(report, row)) else "ok"

    columns: Columns = {
        "variant": (16, lambda r: r["name"]),
        "t/s": figure("avgTokPerSec", ".2f"),
        "floor": figure("thresholdTokPerSec", "g"),
        "KL": figure("klMean", ".4f"),
        "ceiling": figure("klCeiling", "g"),
        "drafts accepted": (25, _drafts),
    }
    if report["comparison"]:
        columns["earlier t/s"] = earlier("avgTokPerSec", ".2f")
        columns["earlier KL"] = earlier("klMean", ".4f")
    columns["result"] = 7, result
    for number, row in enumerate(report["variants"]):
        yield from table_lines(columns, row, is_first=number == 0)


def _drafts(row: Result) -> str:
    if not (row.get("ok") and row["speculation"]):
        return ""
    taken, made = (sum(r[n] for r in row["runs"]) for n in ("draftTokensAccepted", "draftTokens"))
    return (
        f"{taken} of {made} from {'its head' if row['speculation']['source'] == 'head' else '-md'}"
    )
