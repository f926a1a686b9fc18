"""A thresholds file: for each kind of machine, the least speed of each variant."""

from collections.abc import Sequence

from stretto.base import documents
from stretto.base.documents import Amount
from stretto.base.settings import Settings
from stretto.bench.gate.variants import VARIANTS
from stretto.bench.system import spellings
from stretto.planning.devices import choose_gpu

THRESHOLDS_VERSION = 1

Floors = dict[str, dict[str, Amount]]


def read_floors(text: str, source: str) -> Floors:
    document = documents.parse(text, source)
    documents.Version("version", THRESHOLDS_VERSION).check(document, source)
    if isinstance(document, dict):
        document.pop("version", None)
    floors = documents.validate(Floors, document, source)
    for key, block in floors.items():
        documents.check_names(block, [*VARIANTS, "default"], "variant", f"{source}, in {key:.60}")
    return floors


def backend_of(settings: Settings) -> str:
    """What thresholds files call the back end that `--device` leads to. They know no Direct3D."""
    gpu = choose_gpu(settings.placement)
    return "cpu" if not gpu else "metal" if gpu.api == "metal" else "vulkan"


def lookup_keys(platform: str, architecture: str, backend: str) -> list[str]:
    """The most specific first."""
    machines = [f"{p}-{a}" for p in spellings(platform) for a in spellings(architecture)]
    return [*(f"{machine}-{backend}" for machine in machines), *machines, backend]


def floor_of(floors: Floors, keys: Sequence[str], variant: str) -> tuple[float | None, str | None]:
    """The floor and where it stands. A block's `default` comes before the next block."""
    for key in keys:
        for name in (variant, "default"):
            if name in floors.get(key, {}):
                return floors[key][name], f"{key}.{name}"
    return None, None
