"""Refusing a plan that does not fit, with settings that would, and warning about one that does."""

import logging

from stretto.backends.interface import Device
from stretto.base.errors import DeviceError, InputError, ModelError, StrettoError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.cache_kinds import STATE
from stretto.graph.step import PAGE
from stretto.models import trained_context
from stretto.planning.fitting import make_plan
from stretto.planning.ignored import ignored_settings
from stretto.planning.ledger import MemoryLedger
from stretto.planning.plan import Plan

log = logging.getLogger(__name__)

# When a user has set one of these, fitting cannot make it smaller.
_SIZE_SETTINGS = ("ctx_size", "moe_expert_cache_size", "moe_expert_cache_mib", "fit", "cache_ram")
# Some pools do not shrink with the context, so an estimate of what fits may need halving.
_CONTEXT_ATTEMPTS = 4


def validate_plan(plan: Plan, file: ModelFile, settings: Settings, ledger: MemoryLedger) -> None:
    """Raise an error that names a remedy if the plan does not fit, and otherwise log warnings."""
    if device := plan.overfull_device:
        raise _device_error(plan, device, file, settings, ledger)
    if not plan.fits:
        raise _ram_error(plan, file, settings, ledger)
    _warn(plan, file, settings)


def _warn(plan: Plan, file: ModelFile, settings: Settings) -> None:
    context = plan.limits.context
    trained = trained_context(file)
    if context < trained and not settings.scheduler.ctx_size:
        log.info("the model's own context is %d tokens; --ctx-size changes it", trained)
    if context > trained:
        log.warning("the context of %d tokens is longer than the model's own %d", context, trained)
    if plan.tower_notice:
        log.warning("%s", plan.tower_notice)
    if settings.lossy.cache_type_k == "qjl":
        log.warning("qjl keys change answers far more than tcq3 keys, and save less than one bit")
    if STATE in plan.limits.pages:
        most = STATE.max_sequences(plan.limits.pages[STATE])
        if most < settings.scheduler.parallel:
            log.warning(
                "there is memory for the recurrent states of only %d requests at once", most
            )
    if plan.gpu and settings.prefix_cache.cache_ram > 0:
        log.warning("--cache-ram adds no pages on a GPU; prefixes use the context's spare pages")
    for name, reason in ignored_settings(plan, settings).items():
        log.warning("--%s has no effect: %s", name.replace("_", "-"), reason)


def _expert_cache_flag(plan: Plan) -> str:
    return f" --moe-expert-cache-size {plan.slots}" if plan.slots < plan.experts else ""


def _device_error(
    plan: Plan, device: Device, file: ModelFile, settings: Settings, ledger: MemoryLedger
) -> DeviceError:
    """The error for a GPU or another machine that cannot hold its part."""
    size = plan.in_domain_of(device)
    if device.can_bind(size.largest_buffer):
        place = str(device) if device.is_gpu else device.memory_domain
        fault = f"needs {human_size(size.total)} on {place}, which has {human_size(device.memory)}"
    else:
        fault = (
            f"needs a buffer of {human_size(size.largest_buffer)}, and {device} allows at most "
            f"{human_size(device.max_buffer_bytes or 0)}"
        )

    smallest = make_plan(file, settings.with_defaults(*_SIZE_SETTINGS, "n_gpu_layers"), ledger)
    use_context = f"use --ctx-size {smallest.limits.context}"
    if device is not plan.devices.gpu:
        remedy = use_context if smallest.fits else "change the split"
    elif smallest.fits:
        remedy = f"{use_context} -ngl {smallest.gpu_layers}{_expert_cache_flag(smallest)}"
    else:
        remedy = "lower -ub or -np, or use --device cpu"
    return DeviceError(f"{file.path.name} {fault}; {remedy}")


def _ram_error(
    plan: Plan, file: ModelFile, settings: Settings, ledger: MemoryLedger
) -> StrettoError:
    """The error for too little RAM. It blames the context if a shorter one is all that it takes."""
    size = plan.in_ram
    context = plan.limits.context
    room = plan.available - (size.total - size.kv_cache)
    shorter = context * room // max(size.kv_cache, 1) // PAGE * PAGE
    for _ in range(_CONTEXT_ATTEMPTS):
        if shorter > 0 and make_plan(file, settings.changed({"ctx_size": shorter}), ledger).fits:
            return InputError(
                f"a context of {context} tokens needs {human_size(size.kv_cache)} of memory and "
                f"{human_size(room)} is left beside the weights; use --ctx-size {shorter} or less",
                "ctx_size",
            )
        shorter = shorter // 2 // PAGE * PAGE

    smallest = make_plan(file, settings.with_defaults(*_SIZE_SETTINGS, "lazy_mode"), ledger)
    if smallest.fits:
        remedy = f"use --ctx-size {smallest.limits.context}"
        if smallest.residency.lazy:
            remedy += " --lazy-mode on"
        remedy += _expert_cache_flag(smallest)
        if settings.prefix_cache.cache_ram > 0:
            remedy += " and no --cache-ram"
    else:
        remedy = (
            f"use a smaller model or quantisation (at best {human_size(smallest.in_ram.total)})"
        )
        if plan.draft:
            remedy += ", or --spec-type none"
    return ModelError(
        f"{file.path.name} needs {human_size(size.total)} of memory and "
        f"{human_size(plan.available)} is available; {remedy}"
    )
