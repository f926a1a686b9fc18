"""The gate's variants, and the drafter for those that speculate."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stretto.base.documents import check_names
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.models.drafters.heads import has_head
from stretto.planning.drafting import choose_network

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """One configuration of the server. `is_quick` marks those that `--quick` runs."""

    name: str
    label: str
    type_k: str
    type_v: str
    speculates: bool = False
    is_quick: bool = False

    @property
    def is_lossy(self) -> bool:
        return (self.type_k, self.type_v) != ("f16", "f16")


VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("baseline_f16_kv", "f16 cache", "f16", "f16", is_quick=True),
        Variant("turbo4_polar_kv", "turbo4 cache", "turbo4", "turbo4", is_quick=True),
        Variant("turbo3_polar_kv", "turbo3 cache", "turbo3", "turbo3"),
        Variant("qjl_tcq_forced", "qjl keys, tcq3 values", "qjl", "tcq3"),
        Variant("mtp_only", "speculation, f16 cache", "f16", "f16", speculates=True, is_quick=True),
        Variant(
            "mtp_turbo4_polar", "speculation, turbo4 cache", "turbo4", "turbo4", speculates=True
        ),
        Variant(
            "all_mtp_qjl_tcq", "speculation, qjl keys, tcq3 values", "qjl", "tcq3", speculates=True
        ),
    )
}


def select(names: Sequence[str], *, quick: bool) -> list[Variant]:
    """Return the named variants, or without names all of them or the quick ones."""
    check_names(names, VARIANTS, "variant", "--variants")
    if names:
        return [VARIANTS[name] for name in dict.fromkeys(names)]
    return [variant for variant in VARIANTS.values() if variant.is_quick or not quick]


@dataclass(frozen=True)
class Drafter:
    """What drafts for the variants that speculate, as the report records it."""

    source: str  # "head" or "model-draft"
    spec_type: str
    path: Path


def choose_drafter(file: ModelFile, settings: Settings) -> Drafter | None:
    """Choose the model's own MTP head if it has one, and otherwise the drafter of `-md`."""
    if has_head(file):
        if settings.speculation.model_draft:
            log.warning("-md has no effect: %s has an MTP head of its own", file.path.name)
        return Drafter("head", "draft-mtp", file.path)
    network = choose_network(file, settings.speculation, offline=settings.source.offline)
    return Drafter("model-draft", network.kind.spec_type, network.file.path) if network else None
