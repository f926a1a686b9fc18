"""The devices that the settings name, or that `--device auto` finds."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile
from typing import TYPE_CHECKING

from stretto.backends.cpu.backend import CPU
from stretto.backends.interface import Backend, Device
from stretto.base import machine
from stretto.base.errors import DeviceError
from stretto.base.files import human_size
from stretto.base.settings import PlacementSettings
from stretto.formats.weights import FORMATS
from stretto.jit.targets import choose_target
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
        try:
            lines += [f"{gpu}: {human_size(gpu.memory)} free" for gpu in backend.devices()]
        except DeviceError as error:
            lines.append(f"({error})")
    return lines


def hardware_gpu_count() -> int:
    """How many GPUs are not software drivers. They are numbered from 0, as those come last."""
    if not machine.may_have_gpu():
        return 0
    counts = [0]
    for backend in _gpu_backends():
        try:
            counts.append(sum(not gpu.is_emulated for gpu in backend.devices()))
        except DeviceError:
            continue
    return max(counts)  # Several back ends may list the same GPUs.


@cache
def _passes_check(backend: "GpuBackend", index: int) -> bool:
    """Whether a GPU computes what the CPU does. Each is checked once in a process."""
    from stretto.backends.gpu import diagnostics

    gpu = backend.devices()[index]
    try:
        error = diagnostics.deviation(gpu, choose_target("native"), FORMATS["Q4_0"])
    except DeviceError as failure:
        log.warning("%s", failure)
        return False
    if error >= diagnostics.TOLERANCE:
        log.warning("%s computes wrong results, so it is not used; run `stretto gpu`", gpu)
        return False
    return True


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
        gpus = backend.devices()
        if not gpus:
            raise DeviceError("no GPU was found; install its Vulkan driver, or use --device cpu")
        if number >= len(gpus):
            known = ", ".join(map(str, gpus))
            raise DeviceError(f"there is no {backend.prefix}:{number}; there is {known}")
        return _with_settings(gpus[number], settings)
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
    for backend in _gpu_backends():
        if backend in skip or not backend.is_installed():
            continue
        try:
            for index, gpu in enumerate(backend.devices()):
                if not gpu.is_emulated and _passes_check(backend, index):
                    return _with_settings(gpu, settings)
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
