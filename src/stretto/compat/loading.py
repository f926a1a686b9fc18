"""What other programs' settings and files need just before a model is planned."""

import logging

from stretto.base.errors import InputError
from stretto.base.settings import PlacementSettings, Settings, names_gpu
from stretto.compat.expert_profiles import fork_profile
from stretto.compat.keywords import KV_STAYS_WITH_LAYER, ForeignValues
from stretto.compat.rules import Rules
from stretto.compat.submit_rules import RuleFile
from stretto.planning.devices import choose_gpu

log = logging.getLogger(__name__)


def prepare_for_loading(settings: Settings, foreign: ForeignValues) -> Settings:
    """Return the settings with readers in place of the paths of other programs' files.

    A foreign setting that has no effect is logged, and one that cannot be honoured is refused.
    """
    for flag, reason in foreign.ignored.items():
        log.warning("%s has no effect: %s", flag, reason)
    if foreign.wants_kv_on_cpu and _uses_gpu(settings.placement):
        message = f"{KV_STAYS_WITH_LAYER}; in place of --no-kv-offload, lower -ngl"
        raise InputError(message, "kv_offload")
    profile = settings.memory.moe_expert_profile
    if isinstance(profile, str):
        settings = settings.changed({"moe_expert_profile": fork_profile(profile)})
    rules = settings.gpu.rules
    if isinstance(rules, str):
        settings = settings.changed({"rules": RuleFile(rules, Rules.load(rules))})
    return settings


def _uses_gpu(placement: PlacementSettings) -> bool:
    named = [*placement.shards, placement.draft_device or ""]
    return any(map(names_gpu, named)) or choose_gpu(placement) is not None
