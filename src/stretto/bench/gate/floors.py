"""A thresholds file: for each kind of machine, the lowest speed that each variant may have."""

from collections.abc import Sequence
from pathlib import Path

from stretto.base import documents
from stretto.base.documents import Amount, Version
from stretto.base.settings import PlacementSettings
from stretto.bench.gate.variants import VARIANTS
from stretto.bench.system import spellings
from stretto.planning.devices import choose_gpu

THRESHOLDS_VERSION = Version("version", 1)

Floors = dict[str, dict[str, Amount]]  # tokens a second, by machine and then by variant


def read_floors(path: Path) -> Floors:
    data = documents.read(path, version=THRESHOLDS_VERSION)
    if isinstance(data, dict):
        data.pop(THRESHOLDS_VERSION.key, None)
    floors = documents.validate(Floors, data, str(path))
    for machine, block in floors.items():
        where = f"{path}, in {machine:.60}"
        documents.check_names(block, [*VARIANTS, "default"], "variant", where)
    return floors


def backend_of(placement: PlacementSettings) -> str:
    """Name the back end of `--device` as thresholds files do. Direct3D counts as Vulkan."""
    gpu = choose_gpu(placement)
    if not gpu:
        return "cpu"
    return gpu.api if gpu.api in ("cuda", "metal") else "vulkan"


def lookup_keys(platform: str, architecture: str, backend: str) -> list[str]:
    """List the keys of a thresholds file that match a machine, the most specific first."""
    machines = [
        f"{system}-{processor}"
        for system in spellings(platform)
        for processor in spellings(architecture)
    ]
    return [*(f"{machine}-{backend}" for machine in machines), *machines, backend]


def floor_of(floors: Floors, keys: Sequence[str], variant: str) -> tuple[float | None, str | None]:
    """Return a variant's floor and its place in the file. A block's `default` ends the search."""
    for key in keys:
        for name in (variant, "default"):
            if name in floors.get(key, {}):
                return floors[key][name], f"{key}.{name}"
    return None, None
