"""Other programs' settings that every command and `LLM` accept, though the engine lacks them.

They are translated here, on the way in, so that `Settings` holds only what has an effect. The many
flags that only `stretto serve` accepts are in table.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stretto.base.declarations import Group, Switch, setting

KV_STAYS_WITH_LAYER = "a layer's KV cache is always on the layer's device"
NEVER_MAPPED = "weights are repacked, never mapped"

# For a setting of ours, other programs' values and the one of ours that does the same.
_VALUES = {
    "load_mode": {"none": "auto", "mmap": "auto", "mmap+mlock": "mlock"},
    "moe_profile_adapt": {"occurrence": "on", "occurrence-sync": "on"},
}


@dataclass(frozen=True)
class ForeignSettings(Group):
    """Settings that are accepted and checked, and then dropped."""

    kv_offload: bool | None = setting(
        None,
        Switch(),
        "-kvo/-nkvo --kv-offload/--no-kv-offload",
        f"Accepted from llama.cpp's command lines: {KV_STAYS_WITH_LAYER}, so -nkvo is refused "
        "on a GPU.",
    )


@dataclass(frozen=True)
class ForeignValues:
    """What is left of the foreign settings that a user gave."""

    ignored: Mapping[str, str]  # the flags that have no effect, each with the reason
    wants_kv_on_cpu: bool  # whether --no-kv-offload was given


def split_foreign(values: Mapping[str, Any]) -> tuple[dict[str, Any], ForeignValues]:
    """Divide settings by name into Stretto's own, with its own values, and the rest."""
    own = dict(values)
    given = {name: own.pop(name) for name in ForeignSettings.names() if name in own}
    foreign = ForeignSettings(**given)

    ignored = {}
    if foreign.kv_offload:
        ignored["--kv-offload"] = KV_STAYS_WITH_LAYER
    if str(own.get("load_mode")).lower() == "mmap":
        ignored["--load-mode mmap"] = NEVER_MAPPED
    for name, ours in _VALUES.items():
        if isinstance(own.get(name), str):
            own[name] = ours.get(own[name].lower(), own[name])
    return own, ForeignValues(ignored, wants_kv_on_cpu=foreign.kv_offload is False)
