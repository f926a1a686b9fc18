"""The sites that the settings name, or that `auto` finds."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

from stretto.backends.devices import Device
from stretto.backends.webgpu import check
from stretto.backends.webgpu.adapters import Adapter, adapters, choose_adapter
from stretto.base import machine
from stretto.base.errors import DeviceError
from stretto.base.files import human_size
from stretto.base.settings import PlacementSettings
from stretto.cluster.placement import remote_sites
from stretto.formats.weights import FORMATS
from stretto.jit.targets import choose_target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Devices:
    host: Device
    gpu: Device | None  # for the last layers, where there are no shards
    shards: list[Device]
    draft: Device | None  # if the user has chosen


def list_devices() -> list[str]:
    lines = [f"cpu ({machine.cpu_name()}): {human_size(machine.available_memory())} free"]
    try:
        return lines + [f"{each}: {human_size(each.memory)} free" for each in adapters()]
    except DeviceError as error:
        return [*lines, f"({error})"]


@cache
def _passes(adapter: Adapter) -> bool:
    try:
        if check.deviation(adapter, choose_target("native"), FORMATS["Q4_0"]) < check.TOLERANCE:
            return True
        log.warning("%s computes wrong results, and is not used; see `stretto gpu`", adapter)
    except DeviceError as error:
        log.warning("%s", error)
    return False


def _budgeted(adapter: Adapter, settings: PlacementSettings) -> Adapter:
    return replace(adapter, memory=settings.gpu_memory << 20 or adapter.memory)


def _named_adapter(name: str, settings: PlacementSettings) -> Adapter:
    return _budgeted(choose_adapter(int(name.partition(":")[2] or 0)), settings)


def adapter_for(settings: PlacementSettings) -> Adapter | None:
    """`auto` takes the first that is hardware and passes a quick check."""
    if settings.device.startswith("gpu"):
        return _named_adapter(settings.device, settings)
    if (
        settings.device == "cpu"
        or settings.shards
        or settings.n_gpu_layers == 0
        or not find_spec("wgpu")
    ):
        return None
    try:
        for each in adapters():
            if each.kind != "software" and _passes(replace(each, memory=0)):
                return _budgeted(each, settings)
    except DeviceError as error:
        log.warning("%s", error)
    return None


def choose_devices(settings: PlacementSettings, *, drafts: bool) -> Devices:
    def on_gpu(adapter: Adapter) -> Device:
        name = f"gpu:{adapter.number}"
        return Device(name, settings.workers, adapter.memory, name, adapter)

    host = Device("cpu", settings.workers, machine.available_memory())
    gpu, names = (adapter := adapter_for(settings)) and on_gpu(adapter), settings.shards
    draft = settings.draft_device if drafts else None
    numbered = list(dict.fromkeys(name for name in (*names, draft or "") if name.startswith("ray")))
    remote = {each.name: each for each in remote_sites(numbered, settings, names.count("cpu"))}
    sharers = names.count("cpu") + sum(name in remote and not remote[name].node for name in names)
    threads = settings.workers_among(sharers, host.threads)

    def site(name: str) -> Device:
        if name.startswith("gpu"):
            return on_gpu(_named_adapter(name, settings))
        return remote.get(name) or replace(host, threads=threads)

    shards = list(map(site, names))
    known = (each for each in (*shards, gpu, host) if each and each.name == draft)
    return Devices(host, gpu or None, shards, next(known, None) or site(draft) if draft else None)
