"""A sweep's report: the system, and for each cell a command, its output and the parsed results."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field

import stretto
from stretto.base import documents
from stretto.base.documents import Amount, Count, Document
from stretto.base.errors import InputError
from stretto.base.outputs import SWEEP_REPORT
from stretto.bench.system import describe_system

REPORT_VERSION = 1


class Result(Document):
    """One test, in llama-bench's fields."""

    model_filename: str
    n_threads: Count
    n_batch: Count
    n_ubatch: Count
    n_prompt: Count
    n_gen: Count
    avg_ts: Amount
    n_depth: Count = 0
    type_k: str = "f16"
    type_v: str = "f16"
    cpu_info: str = ""
    median_ts: Amount | None = None
    peer_ts: Amount | None = None
    peer_type_k: str | None = None
    peer_type_v: str | None = None


class Params(Document):
    model_path: str = ""
    model_repo: str | None = None
    quantization: str | None = None
    threads: int = 0
    batch_size: int = 0
    ubatch_size: int = 0
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    n_depth: int = 0
    n_prompt: int = 0
    n_gen: int = 0

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple(self.model_dump(exclude={"model_repo", "quantization"}).values())


class Run(Document):
    returncode: int | None = 0
    parsed: list[Result] | None = None
    params: Params = Field(default_factory=Params)
    elapsed_s: Amount = 0

    @property
    def is_ok(self) -> bool:
        return self.returncode == 0 and bool(self.parsed)


class Report(Document):
    runs: list[Run]
    system: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)


def now() -> str:
    return datetime.now(UTC).isoformat()


def read_runs(text: str, source: str) -> list[Run]:
    """Of a sweep, or of one run of llama-bench or `stretto bench` with `-o json`."""
    document = documents.parse(text, source)
    if isinstance(document, list):
        return [Run(parsed=documents.validate(list[Result], document, source))]
    return _checked(document, source).runs


def _checked(document: Any, source: str) -> Report:
    documents.Version("report_version", REPORT_VERSION).check(document, source)
    return documents.validate(Report, document, source)


def open_report(path: Path, settings: dict[str, Any], *, fresh: bool) -> dict[str, Any]:
    """The report to add to. Of one that exists, the cells that succeeded stay."""
    new: dict[str, Any] = {
        "report_version": REPORT_VERSION,
        "timestamp_utc": now(),
        "bench_binary": f"stretto-{stretto.__version__}",
        "system": describe_system(),
        "settings": settings,
        "runs": [],
        "plots": [],
    }
    if fresh or not SWEEP_REPORT.matches(path):
        return new
    old, source = documents.read(path), str(path)
    runs = _checked(old, source).runs
    before = _conditions(old)
    for name, value in _conditions(new).items():
        if before.get(name) != value and any(run.is_ok for run in runs):
            raise InputError(
                f"{source} was measured with {name} {before.get(name)!r}, not {value!r}; "
                "name another report with -o, or start again with --fresh",
                name,
            )
    kept = [record for record, run in zip(old["runs"], runs, strict=True) if run.is_ok]
    kept = [record | {"run_index": index} for index, record in enumerate(kept)]
    return new | old | {"runs": kept, "plots": []} if kept else new


def _conditions(report: dict[str, Any]) -> dict[str, Any]:
    """Figures that differ in these do not belong on one chart."""
    processor = {name: report.get("system", {}).get(name) for name in ("cpu_name", "cpu_count")}
    return {"bench_binary": report["bench_binary"], **processor, **report.get("settings", {})}
