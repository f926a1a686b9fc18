"""The settings that have no effect under a plan, so that the user can be told of each."""

from typing import TypeAlias

from stretto.base.settings import FOR_GPU, SETTINGS, LossySettings, Settings, SpeculationSettings
from stretto.models.drafters.network import Kind
from stretto.planning.plan import Plan

Reasons: TypeAlias = dict[str, str]  # why each setting has no effect, by the setting's name

_BURST_SETTINGS = ("decode_burst", "decode_overlap")
_CACHE_TYPE_SETTINGS = ("cache_type_k", "cache_type_v")
_NO_DRAFTER = "no drafter model is in use"


def ignored_settings(plan: Plan, settings: Settings) -> Reasons:
    """The settings that differ from their defaults and yet have no effect, with the reasons."""
    changed = settings.non_default()
    reasons = _for_weights(plan)
    reasons |= _for_kv_cache(plan, settings.lossy)
    reasons |= _for_speculation(plan, settings.speculation)
    if any(device.is_gpu for device in plan.sizes):
        reasons |= _with_gpu(plan)
    else:
        # A value such as `-ngl 0` asks for no GPU, which is what it gets.
        reasons |= {name: why for name, why in _without_gpu(plan).items() if changed.get(name)}
    reasons |= _for_shards(plan)
    reasons |= _for_pictures(plan)
    return {name: why for name, why in reasons.items() if name in changed}


def _for_weights(plan: Plan) -> Reasons:
    reasons = {}
    if not plan.experts:
        names = [name for name in SETTINGS if "expert" in name or "moe" in name]
        reasons = dict.fromkeys(names, "the model has no experts")
    elif plan.slots == plan.experts:
        names = ["moe_expert_profile", "moe_profile_adapt"]
        reasons = dict.fromkeys(names, "all experts are held in memory")
    if not plan.residency.lazy:
        reasons["ple_prefetch"] = "no embedding table stays in the file"
    return reasons


def _for_pictures(plan: Plan) -> Reasons:
    limits = {"least": "image_min_tokens", "most": "image_max_tokens"}
    if not plan.tower:
        return dict.fromkeys(("mmproj", *limits.values()), "no vision tower is in use")
    unused = (name for limit, name in limits.items() if limit not in plan.tower.tower.obeys)
    return dict.fromkeys(unused, "this model's vision tower fixes that size")


def _for_kv_cache(plan: Plan, settings: LossySettings) -> Reasons:
    if plan.graph.entries:
        reason = "the model's attention is sparse, with a cache of its own kind"
        return dict.fromkeys((*_CACHE_TYPE_SETTINGS, "fa_window"), reason)
    caches = plan.graph.caches
    reasons = {}
    if not any(cache.is_packed for cache in caches):
        reasons = dict.fromkeys(_CACHE_TYPE_SETTINGS, "no layer has a KV cache to quantise")
    has_latent_cache = any(isinstance(cache.values, int) for cache in caches)
    if has_latent_cache and settings.cache_type_v != settings.cache_type_k:
        reasons["cache_type_v"] = "the model's values are part of its keys"
    if all(cache.window for cache in caches):
        reasons["fa_window"] = "every layer has a sliding window of its own"
    return reasons


def _for_speculation(plan: Plan, settings: SpeculationSettings) -> Reasons:
    reasons = {}
    if not (plan.draft and plan.draft.network.kind is Kind.BLOCK):
        reasons["draft_swa"] = "no block drafter is in use"
    if not plan.draft:
        names = ["model_draft", "spec_draft_p_min", "spec_lookup_chain"]
        reasons |= dict.fromkeys(names, _NO_DRAFTER)
    if "none" in settings.spec_types:
        names = ["ddtree_budget", "verify_width", "spec_draft_n_max", "spec_lookup_chain_min"]
        reasons |= dict.fromkeys(names, "--spec-type is none")
    return reasons


def _without_gpu(plan: Plan) -> Reasons:
    names = list(FOR_GPU)
    if plan.can_burst:  # A layer split has bursts too.
        names = [name for name in names if name not in _BURST_SETTINGS]
    return dict.fromkeys(names, "no GPU is in use (see --list-devices)")


def _with_gpu(plan: Plan) -> Reasons:
    reasons = {}
    if not plan.draft:
        reasons["spec_draft_ngl"] = _NO_DRAFTER
    elif plan.draft.graph.borrowed:
        reasons["spec_draft_ngl"] = "the drafter runs on the device whose KV cache it reads"
    if plan.slots == plan.experts:
        reasons["moe_gpu_miss_fraction"] = "no expert is missing from the GPU"
    if not plan.can_burst:
        reasons |= dict.fromkeys(_BURST_SETTINGS, "a drafter or the CPU takes part in every step")
    return reasons


def _for_shards(plan: Plan) -> Reasons:
    reasons = {}
    if len(plan.devices.shards) < 2:
        names = ["target_split_mode", "target_layer_split"]
        reasons = dict.fromkeys(names, "the model is not split")
    if not plan.draft:
        reasons["draft_device"] = _NO_DRAFTER
    elif plan.devices.draft:
        reasons["spec_draft_ngl"] = "--draft-device places all of the drafter"
    if not any(device.is_remote for device in plan.sizes):
        reasons["ray_address"] = "no device is ray:N"
    return reasons
