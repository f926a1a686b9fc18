"""The memory plan of an encoder. It runs on the CPU, and has no KV cache to fit."""

from dataclasses import dataclass

from stretto.backends.cpu.program import footprint
from stretto.backends.footprint import Footprint
from stretto.backends.interface import RAM
from stretto.backends.residency import Residency
from stretto.base import machine
from stretto.base.errors import InputError
from stretto.base.files import human_size
from stretto.base.settings import Settings
from stretto.formats.model_file import ModelFile
from stretto.graph.step import Limits
from stretto.jit.targets import Target, choose_target
from stretto.models.encoders.graphs import EncoderGraph, build_encoder, trained_length
from stretto.planning.ledger import MemoryLedger

# A step holds a whole input, so the workspace grows with the context. Few inputs are longer.
DEFAULT_LONGEST_INPUT = 8192
MAX_INPUTS_PER_STEP = 256
_SETTINGS_WITH_EFFECT = (
    *("ctx_size", "batch_size", "ubatch_size", "max_queue"),
    *("threads", "cpu_target", "load_mode", "offline"),
)


@dataclass(frozen=True)
class EncoderPlan:
    """An encoder's graph, and what its program will take."""

    encoder: EncoderGraph
    limits: Limits
    residency: Residency
    target: Target
    threads: int
    footprint: Footprint
    available: int

    @property
    def fits(self) -> bool:
        return self.footprint.total <= self.available

    def __str__(self) -> str:
        return (
            f"memory plan: weights {human_size(self.footprint.weights)}, workspace "
            f"{human_size(self.footprint.workspace)} for inputs of up to {self.limits.context} "
            f"tokens; {self.threads} threads, {self.target.name}"
        )


def encoder_limits(context: int, settings: Settings) -> Limits:
    """A step packs inputs up to `--ubatch-size` tokens. A longer input has a step to itself."""
    rows = max(context, settings.scheduler.rows_per_step)
    return Limits(rows, MAX_INPUTS_PER_STEP, context, pages={})


def plan_encoder(
    file: ModelFile, settings: Settings, ledger: MemoryLedger, pooling: str | None = None
) -> EncoderPlan:
    """A `--ctx-size` beyond the model's own context is cut to that, since it is only a limit."""
    context = min(settings.scheduler.ctx_size or DEFAULT_LONGEST_INPUT, trained_length(file))
    if settings.placement.shards:
        message = f"{file.path} is an encoder, which runs whole on this machine's CPU"
        raise InputError(f"{message}; leave out --target-devices", "target_devices")
    if settings.adapters.choices:
        raise InputError(f"{file.path.name} is an encoder, which takes no --lora", "lora")
    encoder = build_encoder(file, context, pooling)
    limits = encoder_limits(context, settings)
    load_mode = settings.memory.load_mode
    residency = Residency(is_direct=load_mode == "dio", is_locked=load_mode == "mlock")
    target = choose_target(settings.placement.cpu_target)
    (sizes,) = footprint([(encoder.graph, limits, residency)], target)
    available = ledger.free(RAM, machine.available_memory())
    threads = settings.placement.workers
    return EncoderPlan(encoder, limits, residency, target, threads, sizes, available)


def ignored_by_encoder(settings: Settings) -> list[str]:
    """The settings that differ from their defaults and have no effect on an encoder."""
    return [
        name
        for name, value in settings.non_default().items()
        if name not in _SETTINGS_WITH_EFFECT and (name, value) != ("device", "cpu")
    ]
