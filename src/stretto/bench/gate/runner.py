"""Running one variant of the gate, and making its row of the report."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import StrettoError
from stretto.bench import children
from stretto.bench.gate.divergence import Scorer
from stretto.bench.gate.floors import Floors, floor_of
from stretto.bench.gate.throughput import Workload, time_server
from stretto.bench.gate.variants import Drafter, Variant

_SERVER_FLAGS = {
    "host": "127.0.0.1",
    "port": 0,
    "parallel": 1,
    "batch_size": 256,
    "ubatch_size": 64,
}
_MAX_DRAFT_TOKENS = 16
_KEPT_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Gate:
    """What all variants of one run share."""

    flags: Mapping[str, Any]  # for every server
    workload: Workload
    drafter: Drafter | None
    scorer: Scorer | None
    floors: Floors
    floor_keys: Sequence[str]  # the keys of `floors` that match this machine
    kl_ceilings: Mapping[str, float]
    scratch: Path

    def run(self, variant: Variant) -> dict[str, Any]:
        """Serve, time and score a variant. A failure is recorded in its row, and is not raised."""
        row: dict[str, Any] = {"name": variant.name, "label": variant.label}
        drafter = self.drafter if variant.speculates else None
        if variant.speculates and not drafter:
            reason = "the model has no MTP head; name a drafter with -md"
            return row | {"skipped": True, "skipReason": reason}
        row |= {"ok": False, "args": self._arguments(variant, drafter), "speculation": None}
        if drafter:
            row["speculation"] = {
                "source": drafter.source,
                "specType": drafter.spec_type,
                "drafter": str(drafter.path),
            }
        log_path = self.scratch / "server.log"
        try:
            row["runs"] = time_server(row["args"], self.workload, log_path)
            scores = self.scorer.score(variant) if self.scorer else None
        except StrettoError as error:
            log_text = log_path.read_text("utf-8", "replace")
            return row | {"error": str(error), "logs": log_text[-_KEPT_LOG_CHARACTERS:]}
        speeds = [run["tokPerSec"] for run in row["runs"]]
        floor, floor_source = floor_of(self.floors, self.floor_keys, variant.name)
        row |= {
            "ok": True,
            "avgTokPerSec": statistics.mean(speeds),
            "minTokPerSec": min(speeds),
            "maxTokPerSec": max(speeds),
            "thresholdTokPerSec": floor,
            "thresholdKeys": list(self.floor_keys),
            "thresholdSource": floor_source,
        }
        if scores:
            row |= scores
            row["klCeiling"] = self.kl_ceilings.get(variant.name)
        return row

    def _arguments(self, variant: Variant, drafter: Drafter | None) -> list[str]:
        flags = {
            **self.flags,
            **_SERVER_FLAGS,
            "spec_type": drafter.spec_type if drafter else "none",
            "cache_type_k": variant.type_k,
            "cache_type_v": variant.type_v,
        }
        if drafter:
            flags["spec_draft_n_max"] = _MAX_DRAFT_TOKENS
            if drafter.source != "head":
                flags["model_draft"] = drafter.path
        return children.as_arguments(flags)
