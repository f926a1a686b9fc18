"""Running the variants, each into a row of the report."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import StrettoError
from stretto.bench import children
from stretto.bench.gate.divergence import Scorer
from stretto.bench.gate.floors import Floors, floor_of
from stretto.bench.gate.throughput import Load, time_server
from stretto.bench.gate.variants import Drafter, Variant

_SERVER = {"host": "127.0.0.1", "port": 0, "parallel": 1, "batch_size": 256, "ubatch_size": 64}
_DRAFT_DEPTH = 16
_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Gate:
    flags: Mapping[str, Any]  # for every server
    load: Load
    drafter: Drafter | None
    scorer: Scorer | None
    floors: Floors
    keys: Sequence[str]
    ceilings: Mapping[str, float]
    scratch: Path

    def row(self, variant: Variant) -> dict[str, Any]:
        row: dict[str, Any] = {"name": variant.name, "label": variant.label}
        drafter = self.drafter if variant.speculates else None
        if variant.speculates and not drafter:
            reason = "the model has no MTP head; name a drafter with -md"
            return row | {"skipped": True, "skipReason": reason}
        row |= {"ok": False, "args": self._arguments(variant, drafter)}
        row["speculation"] = drafter and {
            "source": drafter.source,
            "specType": drafter.spec_type,
            "drafter": str(drafter.path),
        }
        log = self.scratch / "server.log"
        try:
            row["runs"] = time_server(row["args"], self.load, log)
            scores = self.scorer.score(variant) if self.scorer else None
        except StrettoError as error:
            said = log.read_text("utf-8", "replace")
            return row | {"error": str(error), "logs": said[-_LOG_CHARACTERS:]}
        speeds = [run["tokPerSec"] for run in row["runs"]]
        floor, place = floor_of(self.floors, self.keys, variant.name)
        row |= {
            "ok": True,
            "avgTokPerSec": statistics.mean(speeds),
            "minTokPerSec": min(speeds),
            "maxTokPerSec": max(speeds),
            "thresholdTokPerSec": floor,
            "thresholdKeys": list(self.keys),
            "thresholdSource": place,
        }
        return row | scores | {"klCeiling": self.ceilings.get(variant.name)} if scores else row

    def _arguments(self, variant: Variant, drafter: Drafter | None) -> list[str]:
        flags = {**self.flags, **_SERVER, "spec_type": "none"}
        flags |= {"cache_type_k": variant.keys, "cache_type_v": variant.values}
        if drafter:
            flags |= {"spec_type": drafter.spec_type, "spec_draft_n_max": _DRAFT_DEPTH}
            flags["model_draft"] = drafter.path if drafter.source != "head" else None
        return children.words(flags)
