"""A sweep's report: the system, and for each cell a command, its output and the parsed results."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import Field

import stretto
from stretto.base import documents
from stretto.base.documents import Amount, Count, Document, Version
from stretto.base.errors import InputError
from stretto.base.outputs import SWEEP_REPORT
from stretto.bench.system import describe_system

REPORT_VERSION = Version("report_version", 1)


class Result(Document):
    """The result of one test, in llama-bench's fields."""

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
    """The model and the settings of one cell."""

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
        """What identifies the cell when a sweep resumes."""
        return tuple(self.model_dump(exclude={"model_repo", "quantization"}).values())


class Run(Document):
    """The record of one cell: how its command ended, and the results that it printed."""

    returncode: int | None = 0
    parsed: list[Result] | None = None
    params: Params = Field(default_factory=Params)
    elapsed_s: Amount = 0

    @property
    def is_ok(self) -> bool:
        return self.returncode == 0 and bool(self.parsed)


class Report(Document):
    """The keys of a sweep's report that resuming and drawing need."""

    runs: list[Run]
    system: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)


def timestamp() -> str:
    return datetime.now(UTC).isoformat()


def read_runs(path: Path) -> list[Run]:
    """Read a sweep's report, or what llama-bench or `stretto bench` printed with `-o json`."""
    data = documents.read(path, version=REPORT_VERSION)
    if isinstance(data, list):
        return [Run(parsed=documents.validate(list[Result], data, str(path)))]
    return documents.validate(Report, data, str(path)).runs


def open_report(path: Path, settings: dict[str, Any], *, fresh: bool) -> dict[str, Any]:
    """Return the report to add cells to. Of one that exists, the cells that succeeded stay."""
    new: dict[str, Any] = {
        REPORT_VERSION.key: REPORT_VERSION.newest,
        "timestamp_utc": timestamp(),
        "bench_binary": f"stretto-{stretto.__version__}",
        "system": describe_system(),
        "settings": settings,
        "runs": [],
        "plots": [],
    }
    if fresh or not SWEEP_REPORT.matches(path):
        return new
    old: dict[str, Any] = documents.read(path, version=REPORT_VERSION)
    runs = documents.validate(Report, old, str(path)).runs
    kept = [record for record, run in zip(old["runs"], runs, strict=True) if run.is_ok]
    if not kept:
        return new
    old_conditions = _conditions(old)
    for name, value in _conditions(new).items():
        if old_conditions.get(name) != value:
            raise InputError(
                f"{path} was measured with {name} {old_conditions.get(name)!r}, not {value!r}; "
                "name another report with -o, or start again with --fresh",
                name,
            )
    renumbered = [record | {"run_index": index} for index, record in enumerate(kept)]
    return new | old | {"runs": renumbered, "plots": []}


def _conditions(report: dict[str, Any]) -> dict[str, Any]:
    """What must be equal for the figures of two reports to belong on one chart."""
    system = report.get("system", {})
    return {
        "bench_binary": report["bench_binary"],
        "cpu_name": system.get("cpu_name"),
        "cpu_count": system.get("cpu_count"),
        **report.get("settings", {}),
    }
