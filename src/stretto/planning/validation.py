"""A plan that cannot fit is refused with what would; of any other, idle settings are announced."""

import logging

from stretto.backends.devices import Device
from stretto.base.errors import DeviceError, InputError, ModelError, StrettoError
from stretto.base.files import human_size
from stretto.base.settings import FOR_GPU, SETTINGS, Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.cache_kinds import STATE
from stretto.graph.step import PAGE
from stretto.models import trained_context
from stretto.planning.drafting import idle_settings
from stretto.planning.fitting import make_plan
from stretto.planning.plan import Plan

log = logging.getLogger(__name__)

_BURSTS = ("decode_burst", "decode_overlap")


def validate_plan(plan: Plan, file: ModelFile, settings: Settings) -> None:
    if site := plan.overfull:
        raise _site_refusal(plan, site, file, settings)
    if not plan.fits:
        raise _refusal(plan, file, settings)
    context, trained = plan.limits.context, trained_context(file)
    if context < trained and not settings.scheduler.ctx_size:
        log.info("the model's own context is %d tokens; --ctx-size changes it", trained)
    if context > trained:
        log.warning("the context of %d tokens is longer than the model's own %d", context, trained)
    if settings.lossy.cache_type_k == "qjl":
        log.warning("qjl keys change answers far more than tcq3 keys, and save under a bit")
    if (
        most := STATE.max_sequences(plan.limits.pages.get(STATE, 2**31))
    ) < settings.scheduler.parallel:
        log.warning("there is memory for the recurrent states of only %d requests at once", most)
    given = settings.non_default()
    idle = _idle(plan, settings) | _idle_for_gpu(plan, settings) | _idle_for_sites(plan)
    for name, reason in idle.items():
        if name in given:
            log.warning("--%s has no effect: %s", name.replace("_", "-"), reason)


def _idle_for_gpu(plan: Plan, settings: Settings) -> dict[str, str]:
    if not any(site.adapter for site in plan.sizes):
        idle = dict.fromkeys(FOR_GPU, "no GPU is in use (see --list-devices)")
        for name in _BURSTS * plan.can_burst:
            del idle[name]
        values = settings.by_name()
        return {name: reason for name, reason in idle.items() if values[name] != 0}
    idle = {}
    if not plan.draft or plan.draft.graph.borrowed:
        idle["spec_draft_ngl"] = (
            "the drafter follows the caches it reads" if plan.draft else "no network drafts"
        )
    if plan.slots == plan.experts:
        idle["moe_gpu_miss_fraction"] = "no expert is missing from the GPU"
    if plan.adapter and settings.prefix_cache.cache_ram > 0:
        log.warning("--cache-ram adds no pages on a GPU: prefixes keep the context's spare ones")
    if not plan.can_burst:
        idle |= dict.fromkeys(_BURSTS, "a drafter or the CPU takes part in every step")
    return idle


def _idle_for_sites(plan: Plan) -> dict[str, str]:
    idle = dict[str, str]()
    if len(plan.devices.shards) < 2:
        idle |= dict.fromkeys(("target_split_mode", "target_layer_split"), "the model is not split")
    if not plan.draft:
        idle["draft_device"] = "no network drafts"
    elif plan.devices.draft:
        idle["spec_draft_ngl"] = "--draft-device places all of the drafter"
    if not any(site.is_remote for site in plan.sizes):
        idle["ray_address"] = "no device is ray:N"
    return idle


def _idle(plan: Plan, settings: Settings) -> dict[str, str]:
    idle = dict[str, str]()
    if plan.slots == plan.experts:
        idle |= dict.fromkeys(("moe_expert_profile", "moe_profile_adapt"), "all experts are held")
    if not plan.experts:
        names = (name for name in SETTINGS if "expert" in name or "moe" in name)
        idle |= dict.fromkeys(names, "the model has no experts")
    caches = plan.graph.caches
    if not any(cache.is_packed for cache in caches):
        idle |= dict.fromkeys(("cache_type_k", "cache_type_v"), "no layer has a cache to pack")
    if (
        any(isinstance(cache.values, int) for cache in caches)
        and settings.lossy.cache_type_v != settings.lossy.cache_type_k
    ):
        idle["cache_type_v"] = "the model's values are part of its keys"
    if all(cache.window for cache in caches):
        idle["fa_window"] = "every layer has a window of its own"
    if plan.graph.entries:
        reason = "the model's attention is sparse, with a cache of its own kind"
        idle |= dict.fromkeys(("cache_type_k", "cache_type_v", "fa_window"), reason)
    if not plan.residency.lazy:
        idle["ple_prefetch"] = "no table is lazy"
    idle |= idle_settings(plan.draft.network if plan.draft else None, settings.speculation)
    return idle


def _site_refusal(plan: Plan, site: Device, file: ModelFile, settings: Settings) -> DeviceError:
    size, adapter = plan.beside(site), site.adapter
    where = adapter or site.memory_domain
    fault = f"needs {human_size(size.total)} on {where}, which has {human_size(site.memory)}"
    if adapter and size.largest > adapter.binding_limit:
        limit = human_size(adapter.binding_limit)
        fault = f"needs an array of {human_size(size.largest)}, and {adapter} binds {limit}"
    chosen = (
        "ctx_size",
        "moe_expert_cache_size",
        "moe_expert_cache_mib",
        "fit",
        "n_gpu_layers",
        "cache_ram",
    )
    least = make_plan(file, settings.with_defaults(*chosen))
    remedy = "lower -ub or -np, or use --device cpu"
    if site is not plan.devices.gpu:
        remedy = f"use --ctx-size {least.limits.context}" if least.fits else "change the split"
    elif least.fits:
        remedy = f"use --ctx-size {least.limits.context} -ngl {least.gpu_layers}"
        remedy += f" --moe-expert-cache-size {least.slots}" * (least.slots < least.experts)
    return DeviceError(f"{file.path.name} {fault}; {remedy}")


def _refusal(plan: Plan, file: ModelFile, settings: Settings) -> StrettoError:
    size, context = plan.in_ram, plan.limits.context
    room = plan.available - size.total + size.cache - size.states
    fitting = context * room // max(size.cache - size.states, 1) // PAGE * PAGE
    for _ in range(4):  # Some pools do not shrink with the context.
        if fitting > 0 and make_plan(file, settings.changed({"ctx_size": fitting})).fits:
            return InputError(
                f"a context of {context} tokens needs {human_size(size.cache - size.states)} of "
                f"memory and {human_size(room)} is left beside the weights; "
                f"use --ctx-size {fitting} or less",
                "ctx_size",
            )
        fitting = fitting // 2 // PAGE * PAGE
    chosen = (
        "ctx_size",
        "moe_expert_cache_size",
        "moe_expert_cache_mib",
        "lazy_mode",
        "fit",
        "cache_ram",
    )
    least = make_plan(file, settings.with_defaults(*chosen))
    remedy = f"use a smaller model or quantisation (at best {human_size(least.in_ram.total)})"
    if least.fits:
        remedy = f"use --ctx-size {least.limits.context}" + " --lazy-mode on" * bool(
            least.residency.lazy
        )
        remedy += f" --moe-expert-cache-size {least.slots}" * (least.slots < least.experts)
        remedy += " and no --cache-ram" * (settings.prefix_cache.cache_ram > 0)
    elif plan.draft:
        remedy += ", or --spec-type none"
    return ModelError(
        f"{file.path.name} needs {human_size(size.total)} of memory and "
        f"{human_size(plan.available)} is available; {remedy}"
    )
