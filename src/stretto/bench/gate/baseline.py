"""`--baseline`: comparing a gate's report with an earlier one."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import Field

from stretto.base import documents
from stretto.base.documents import Amount, Document, Version
from stretto.bench.gate.variants import VARIANTS

log = logging.getLogger(__name__)

REPORT_VERSION = Version("report_version", 1)

_KL_NOISE = 1e-4  # The mean KL differs this much between two CPU targets.


class _Row(Document):
    """One variant's results in a gate's report."""

    name: str
    ok: bool = False
    avgTokPerSec: Amount | None = None
    klMean: Amount | None = None


class _Hardware(Document):
    """The machine on which a report was measured."""

    cpu: Any = None
    backend: str | None = None
    threads: int | None = None


class _ScoredText(Document):
    """The tokens on which a report's KL divergence was measured, known by their digest."""

    digest: str


class _Report(Document):
    """The keys of a gate's report that a comparison needs."""

    variants: list[_Row]
    model: str = ""
    maxTokens: int | None = None
    hardware: _Hardware = Field(default_factory=_Hardware)
    kl: _ScoredText | None = None

    @property
    def conditions(self) -> dict[str, Any]:
        """What should be equal in two reports that are compared."""
        model_name = PureWindowsPath(self.model).name  # This splits at either kind of slash.
        return {"model": model_name, "maxTokens": self.maxTokens, **self.hardware.model_dump()}


@dataclass(frozen=True)
class Baseline:
    """An earlier report, and the percentages by which its figures may worsen."""

    source: str
    report: _Report
    max_slowdown: float
    max_kl_growth: float

    @classmethod
    def read(cls, path: Path, max_slowdown: float, max_kl_growth: float) -> "Baseline":
        report = documents.load(path, _Report, version=REPORT_VERSION)
        for index, row in enumerate(report.variants):
            where = f"{path}, in variants[{index}].name"
            documents.check_names([row.name], VARIANTS, "variant", where)
        return cls(str(path), report, max_slowdown, max_kl_growth)

    def changes(self, report: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield each figure that both reports have, and whether it has worsened past its limit."""
        current = _Report.model_validate(report)
        for name, value in self.report.conditions.items():
            if value and value != current.conditions[name]:
                log.warning("%s was measured with another %s: %.80r", self.source, name, value)
        is_same_text = current.kl == self.report.kl
        if current.kl and not is_same_text:
            log.warning("KL is not compared: %s did not score the same text", self.source)
        old_rows = {row.name: row for row in self.report.variants if row.ok}
        for new in current.variants:
            if not new.ok:
                continue
            old = old_rows.get(new.name)
            if old is None:
                log.warning("%s is not compared: it did not run in %s", new.name, self.source)
                continue
            if old.avgTokPerSec and new.avgTokPerSec is not None:
                floor = old.avgTokPerSec * (1 - self.max_slowdown / 100)
                yield _change(old, new, "avgTokPerSec", floor, new.avgTokPerSec < floor)
            if is_same_text and old.klMean is not None and new.klMean is not None:
                ceiling = old.klMean * (1 + self.max_kl_growth / 100) + _KL_NOISE
                yield _change(old, new, "klMean", ceiling, new.klMean > ceiling)


def _change(old: _Row, new: _Row, metric: str, limit: float, regressed: bool) -> dict[str, Any]:
    return {
        "name": new.name,
        "metric": metric,
        "earlier": getattr(old, metric),
        "now": getattr(new, metric),
        "limit": limit,
        "regressed": regressed,
    }
