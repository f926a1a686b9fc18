"""The devices that the settings name, or that `--device auto` finds."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import TYPE_CHECKING

from stretto.backends.cpu.backend import CPU
from stretto.backends.interface import Backend, Device
from stretto.base import machine
from stretto.base.errors import DeviceError
from stretto.base.files import human_size
from stretto.base.settings import PlacementSettings
from stretto.planning.ledger import MemoryLedger

if TYPE_CHECKING:
    from stretto.backends.gpu.backend import GpuBackend

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Devices:
    """The devices of one model, by their role."""

    cpu: Device  # It runs whatever no other device does.
    gpu: Device | None  # It runs the last layers of a model that is not sharded.
    shards: list[Device]  # from --target-devices
    draft: Device | None  # from --draft-device


def _gpu_backends() -> tuple["GpuBackend", ...]:
    from stretto.backends import registry  # A start on the CPU does without these imports.

    return registry.GPU_BACKENDS


def list_devices() -> list[str]:
    """The lines that `--list-devices` prints."""
    lines = [f"cpu ({machine.cpu_name()}): {human_size(machine.available_memory())} free"]
    for backend in _gpu_backends():
        if not (backend.is_automatic or backend.is_installed()):
            continue
        try:
            lines += [f"{gpu}: {human_size(gpu.memory)} free" for gpu in backend.devices()]
        except DeviceError as error:
            lines.append(f"({error})")
    return lines


def hardware_gpu_count() -> int:
    """How many of gpu:0, gpu:1 and so on are not software drivers, which come last."""
    if not machine.may_have_gpu():
        return 0
    backend = next(each for each in _gpu_backends() if each.prefix == "gpu")
    return len(_hardware_gpus(backend))


def _hardware_gpus(backend: "GpuBackend") -> list[Device]:
    try:
        return [gpu for gpu in backend.devices() if not gpu.is_emulated]
    except DeviceError:
        return []


def why_unusable(name: str) -> str | None:
    """Why the GPU of a name such as "cuda:1" cannot be used, or None if it can."""
    try:
        _named_gpu(name, PlacementSettings(), ())
    except DeviceError as error:
        return str(error)
    return None


def _with_settings(gpu: Device, settings: PlacementSettings) -> Device:
    memory = settings.gpu_memory << 20 if settings.gpu_memory else gpu.memory
    return replace(gpu, memory=memory, threads=settings.workers)


def _named_gpu(name: str, settings: PlacementSettings, skip: Collection[Backend]) -> Device | None:
    """The GPU of a name such as "gpu:1", or None if the CPU must take its place.

    If the name's back end is in `skip`, it is the GPU of that number in the next back end.
    """
    prefix, _, digits = name.partition(":")
    number = int(digits or 0)
    for backend in dropwhile(lambda each: each.prefix != prefix, _gpu_backends()):
        if backend in skip:
            continue
        if backend.prefix == prefix:
            return _with_settings(backend.device_at(number), settings)
        if stand_ins := _hardware_gpus(backend)[number:]:
            return _with_settings(stand_ins[0], settings)
        log.warning("the %s back end has no GPU for %s, so the CPU runs it", backend.name, name)
    return None


def choose_gpu(settings: PlacementSettings, skip: Collection[Backend] = ()) -> Device | None:
    """The GPU that `--device` leads to, if any, in a back end that is not in `skip`.

    `auto` takes the first GPU that is real hardware and passes a quick check against the CPU.
    """
    if settings.device == "cpu":
        return None
    if settings.device != "auto":
        return _named_gpu(settings.device, settings, skip)
    if settings.shards or settings.n_gpu_layers == 0 or not machine.may_have_gpu():
        return None
    from stretto.planning import gpu_check

    for backend in _gpu_backends():
        if backend in skip or not (backend.is_automatic and backend.is_installed()):
            continue
        try:
            if (index := gpu_check.first_sound_gpu(backend)) is not None:
                return _with_settings(backend.device_at(index), settings)
        except DeviceError as error:
            log.warning("%s", error)
    return None


def choose_devices(
    settings: PlacementSettings,
    ledger: MemoryLedger,
    *,
    has_drafter: bool,
    skip: Collection[Backend] = (),
) -> Devices:
    """Find a model's devices, each with the memory that the ledger leaves free in its domain."""

    def unreserved(device: Device) -> Device:
        return replace(device, memory=ledger.free(device.memory_domain, device.memory))

    cpu = unreserved(replace(CPU.devices()[0], threads=settings.workers))
    gpu = choose_gpu(settings, skip)
    gpu = unreserved(gpu) if gpu else None

    shard_names = settings.shards
    draft_name = settings.draft_device if has_drafter else None
    names = [*shard_names, draft_name] if draft_name else shard_names
    ray_names = [name for name in dict.fromkeys(names) if name.startswith("ray")]
    gpu_names = [name for name in dict.fromkeys(names) if name != "cpu" and name not in ray_names]
    named = {name: _named_gpu(name, settings, skip) for name in gpu_names}

    # Shards on this machine's CPU share its cores, whether they run in this process or in actors.
    in_process = [name for name in shard_names if name not in ray_names and not named.get(name)]
    remote: dict[str, Device] = {}
    if ray_names:
        from stretto.cluster.placement import remote_devices

        remote = {each.name: each for each in remote_devices(ray_names, settings, len(in_process))}
    local_actors = [name for name in shard_names if name in remote and not remote[name].node]
    shard_threads = settings.workers_among(len(in_process) + len(local_actors), cpu.threads)
    named |= remote

    def new_device(name: str) -> Device:
        found = named.get(name)
        return unreserved(found) if found else replace(cpu, threads=shard_threads)

    shards = [new_device(name) for name in shard_names]
    draft = None
    if draft_name:
        # On a device that the model uses too, the drafter can share its weights and KV cache.
        draft = new_device(draft_name)
        in_use = [each for each in (*shards, gpu, cpu) if each and each.name == draft.name]
        if in_use:
            draft = in_use[0]
    return Devices(cpu, gpu, shards, draft)
