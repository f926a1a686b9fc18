"""Comparing a gate's report with an earlier one."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from pydantic import Field

from stretto.base import documents
from stretto.base.documents import Amount, Document
from stretto.bench.gate.variants import VARIANTS

log = logging.getLogger(__name__)

REPORT_VERSION = 1
_KL_NOISE = 1e-4  # as between two CPU targets


class _Row(Document):
    name: str
    ok: bool = False
    avgTokPerSec: Amount | None = None
    klMean: Amount | None = None


class _Hardware(Document):
    cpu: Any = None
    backend: str | None = None
    threads: int | None = None


class _Text(Document):
    digest: str


class _Report(Document):
    variants: list[_Row]
    model: str = ""
    maxTokens: int | None = None
    hardware: _Hardware = Field(default_factory=_Hardware)
    kl: _Text | None = None

    @property
    def conditions(self) -> dict[str, Any]:
        own = {"model": PureWindowsPath(self.model).name, "maxTokens": self.maxTokens}
        return own | self.hardware.model_dump()


@dataclass(frozen=True)
class Earlier:
    source: str
    report: _Report
    max_slowdown: float  # percent
    max_kl_growth: float

    @classmethod
    def read(cls, text: str, source: str, max_slowdown: float, max_kl_growth: float) -> "Earlier":
        document = documents.parse(text, source)
        documents.Version("report_version", REPORT_VERSION).check(document, source)
        report = documents.validate(_Report, document, source)
        for index, row in enumerate(report.variants):
            where = f"{source}, in variants[{index}].name"
            documents.check_names([row.name], VARIANTS, "variant", where)
        return cls(source, report, max_slowdown, max_kl_growth)

    def changes(self, report: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Each figure that both reports have, and whether it has worsened beyond its limit."""
        now, before = _Report.model_validate(report), self.report
        for name, value in before.conditions.items():
            if value and value != now.conditions[name]:
                log.warning("%s has another %s: %.80r", self.source, name, value)
        is_same_text = now.kl == before.kl
        if now.kl and not is_same_text:
            log.warning("KL is not compared: %s did not score the same text", self.source)
        rows = {row.name: row for row in before.variants if row.ok}
        for new in (row for row in now.variants if row.ok):
            if not (old := rows.get(new.name)):
                log.warning("%s is not compared: it did not run in %s", new.name, self.source)
                continue
            if old.avgTokPerSec and new.avgTokPerSec is not None:
                least = old.avgTokPerSec * (1 - self.max_slowdown / 100)
                yield _change(old, new, "avgTokPerSec", least, new.avgTokPerSec < least)
            if is_same_text and old.klMean is not None and new.klMean is not None:
                most = old.klMean * (1 + self.max_kl_growth / 100) + _KL_NOISE
                yield _change(old, new, "klMean", most, new.klMean > most)


def _change(old: _Row, new: _Row, metric: str, limit: float, regressed: bool) -> dict[str, Any]:
    figures = {"earlier": getattr(old, metric), "now": getattr(new, metric), "limit": limit}
    return {"name": new.name, "metric": metric, **figures, "regressed": regressed}
