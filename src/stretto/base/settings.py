"""The settings of an engine: how a model is loaded and run. Checked on entry."""

import os
import re
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from stretto.base import machine
from stretto.base.checks import Checked, check_choice, one_of, real, whole
from stretto.base.errors import InputError

CPU_TARGETS = ("native", "avx512", "avxvnni", "avx2", "neon", "generic")
SPEC_TYPES = ("lookup", "draft-simple", "draft-mtp", "draft-dflash")
USUAL_TAU = 0.8
MAX_SHARDS = 64
CACHE_TYPES = ("f16", "q8_0", "q4_0", "turbo4", "turbo3", "tcq3", "qjl")  # the last for keys only
_CACHE_ALIASES = {"tbq4_0": "turbo4", "q4_polar": "turbo4", "tbq3_0": "turbo3", "qjl1_256": "qjl"}
LOSSY = ("expert_top_k", "adaptive_experts", "cache_type_k", "cache_type_v", "fa_window")
DRAFTING = (
    *("spec_type", "model_draft", "spec_draft_n_max", "spec_draft_p_min", "spec_lookup_chain"),
    *("spec_lookup_chain_min", "ddtree", "ddtree_budget", "verify_width", "draft_swa"),
)
FOR_GPU = (
    *("n_gpu_layers", "spec_draft_ngl", "gpu_memory", "kv_offload", "moe_gpu_miss_fraction"),
    *("backend_sampling", "command_batching", "decode_burst", "decode_overlap"),
    *("decode_boundary_overlap", "phase_aware_workspace", "rules", "n_cpu_moe"),
)


def _switch() -> Any:
    """On wherever it applies, unless it is False."""
    return field(default=None, metadata={"choices": (True, False)})


def _spec_type(value: Any) -> str:
    choices = ("auto", "none", *SPEC_TYPES)
    words = (
        value.split(",")
        if isinstance(value, str)
        else value
        if isinstance(value, list | tuple)
        else [value]
    )
    names = sorted(
        {check_choice("spec_type", w.strip() if isinstance(w, str) else w, choices) for w in words}
    )
    if (
        len(set(names) - {"lookup"}) > 1
        or not names
        or (len(names) > 1 and set(names) - set(SPEC_TYPES))
    ):
        raise InputError(
            "spec_type is auto, none, or lookup and at most one other drafter", "spec_type"
        )
    return ",".join(names)


def _device(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,3})?", value.lower())):
        raise InputError(f"device must be auto, cpu, gpu or gpu:N, not {value!r:.40}", "device")
    return value.lower()


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip().lower() for item in items]


def _sites(name: str, value: Any, most: int) -> str:
    names = ["gpu:0" if word == "gpu" else word for word in _words(value)]
    for word in names:
        if not re.fullmatch(r"cpu|(gpu|ray):(0|[1-9][0-9]{0,2})", word):
            raise InputError(f"{name} takes cpu, gpu:N and ray:N, not {word!r:.40}", name)
        if word.startswith("ray") and names.count(word) > 1:
            raise InputError(f"{name} has {word} twice; give each actor its own number", name)
    if not 0 < len(names) <= most:
        raise InputError(f"{name} takes from 1 to {most} devices", name)
    return ",".join(names)


def _weights(value: Any, count: int) -> str:
    name, words = "target_layer_split", _words(value)
    if not all(re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,20}", w) and float(w) > 0 for w in words):
        raise InputError(f"{name} takes positive numbers, not {value!r:.40}", name)
    if len(words) != count:
        raise InputError(f"{name} has {len(words)} weights for {count} --target-devices", name)
    return ",".join(words)


def _layers(name: str, value: Any) -> int | str:
    """As in llama.cpp, -1 is auto and a lower number all."""
    if isinstance(value, str) and value.lower() in ("auto", "all"):
        return value.lower()
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, all or auto, not {value!r:.40}", name)
    return "auto" if value == -1 else "all" if value < 0 else int(value)


@dataclass(frozen=True)
class Settings(Checked):
    """How a model is loaded and run. On one CPU target, only those in `LOSSY` change a logit."""

    threads: int = whole(-1, -1, 1024)  # not positive: one for each physical core
    ctx_size: int = whole(0, 0, 2**24)  # 0: the model's own, as far as memory allows
    batch_size: int = whole(2048, 1, 2**16)
    ubatch_size: int = whole(512, 1, 2**16)
    parallel: int = whole(8, 1, 256)
    device: str = "auto"  # or "cpu", "gpu" or "gpu:N"
    cpu_target: str = one_of(*CPU_TARGETS)
    spec_type: str = "auto"  # or "none", or a comma list of `SPEC_TYPES`
    cache_type_k: str = one_of(*CACHE_TYPES)
    cache_type_v: str = one_of(*CACHE_TYPES[:-1])
    offline: bool = one_of(False, True)
    chat_template: str | None = None  # Jinja text or "chatml", in place of the model's
    n_cpu_moe: int = whole(0, 0)  # layers' worth of experts that stay off the GPU
    max_queue: int = whole(1024, 1)  # requests that may wait
    cache_ram: int = whole(-1, -1)  # MiB for prefixes; -1: whatever the context's pages have spare
    ctx_checkpoints: int = whole(8, 0, 1024)  # windows kept for prefixes of windowed layers
    prefix_cache_slots: int = whole(-1, -1)  # finished requests whose prefix is kept; -1: any
    prefill_cache_slots: int = whole(4, 0, 1024)  # whole prompts kept to their last token
    kv_cache_dir: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    kv_cache_budget: int = whole(4096, 0)  # MiB
    fit: str = one_of("on", "off")
    load_mode: str = one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
    lazy_mode: str = one_of("auto", "on", "off")
    ple_prefetch: bool = one_of(False, True)
    moe_expert_cache_size: int = whole(0, 0)  # slots in each layer; 0: all experts, if they fit
    moe_expert_cache_mib: int = whole(0, 0)
    moe_expert_profile: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    moe_profile_adapt: str = one_of("off", "on", "occurrence", "occurrence-sync")
    expert_top_k: int = whole(0, 0)  # 0: the model's own
    adaptive_experts: float | None = real(None, 1e-6, 1)
    model_draft: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    spec_draft_n_max: int = whole(-1, -1)  # the depth of a draft; -1: as its nodes allow
    spec_draft_p_min: float = real(0.0, 0, 1)
    spec_lookup_chain: int = whole(-1, -1)  # tokens from history beside a network; -1: any
    spec_lookup_chain_min: int = whole(1, 1, 22)
    ddtree: bool = one_of(True, False)
    ddtree_budget: int = whole(22, 1, 127)
    verify_width: int = whole(0, 0, 128)  # 0: as the controller finds best
    draft_swa: int = whole(0, 0)
    fa_window: int = whole(0, 0, 2**24)  # 0: attention sees the whole context
    n_gpu_layers: int | str = "auto"  # or "all"
    spec_draft_ngl: int | str = "auto"
    gpu_memory: int = whole(0, 0)  # MiB; 0: what the GPU has free
    kv_offload: bool | None = _switch()
    moe_gpu_miss_fraction: float = real(0.17, 0, 1)
    backend_sampling: bool | None = _switch()
    command_batching: bool | None = _switch()
    decode_burst: int = whole(4, 1, 32)
    decode_overlap: bool | None = _switch()
    decode_boundary_overlap: bool | None = _switch()
    phase_aware_workspace: bool = one_of(False, True)
    rules: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    target_devices: str | None = None  # a comma list of cpu, gpu:N and ray:N
    target_layer_split: str | None = None  # a weight for each
    target_split_mode: str = one_of("layer", "tensor")
    draft_device: str | None = None
    ray_address: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "spec_type", _spec_type(self.spec_type))
        if isinstance(self.adaptive_experts, bool):
            object.__setattr__(self, "adaptive_experts", self.adaptive_experts * USUAL_TAU or None)
        object.__setattr__(self, "device", _device(self.device))
        for name in ("n_gpu_layers", "spec_draft_ngl"):
            object.__setattr__(self, name, _layers(name, getattr(self, name)))
        self._check_devices()
        if self.device.startswith("gpu") and self.n_gpu_layers == 0:
            raise InputError("--device gpu contradicts -ngl 0; drop one of them", "n_gpu_layers")
        for name in ("cache_type_k", "cache_type_v"):
            given = getattr(self, name)
            object.__setattr__(self, name, _CACHE_ALIASES.get(str(given).lower(), given))
        if str(self.cache_type_v).lower() == "qjl":
            raise InputError("qjl is for keys only; use tcq3 for --cache-type-v", "cache_type_v")
        super().__post_init__()
        if not re.search(r"^chatml$|\{[{%]", str(self.chat_template or "chatml")):
            message = (
                "--chat-template must be Jinja text or chatml; without it, the model's is used"
            )
            raise InputError(message, "chat_template")
        if self.moe_expert_cache_size and self.moe_expert_cache_mib:
            message = "give --moe-expert-cache-size or --moe-expert-cache-mib, not both"
            raise InputError(message, "moe_expert_cache_mib")

    def _check_devices(self) -> None:
        for name, most in (("target_devices", MAX_SHARDS), ("draft_device", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _sites(name, getattr(self, name), most))
        if self.target_layer_split is not None:
            weights = _weights(self.target_layer_split, len(self.shards))
            object.__setattr__(self, "target_layer_split", weights)
        if self.shards and (self.device != "auto" or not isinstance(self.n_gpu_layers, str)):
            message = "--target-devices places the layers itself; drop --device and -ngl N"
            raise InputError(message, "target_devices")
        if not isinstance(self.ray_address, str | None):
            raise InputError("ray_address must be HOST:PORT", "ray_address")

    @property
    def shards(self) -> list[str]:
        return self.target_devices.split(",") if self.target_devices else []

    @property
    def divides_tensors(self) -> bool:
        return self.target_split_mode == "tensor" and len(self.shards) > 1

    @property
    def spec_types(self) -> set[str]:
        return set(self.spec_type.split(","))

    @property
    def draft_nodes(self) -> int:
        """The most in one sequence's draft."""
        return self.verify_width - 1 if self.verify_width else self.ddtree_budget

    @property
    def workers(self) -> int:
        return self.threads if self.threads > 0 else machine.default_threads()

    def workers_among(self, sharers: int, cores: int) -> int:
        """Of each of those that share the cores."""
        return self.threads if self.threads > 0 else max(cores // max(sharers, 1), 1)

    @property
    def rows_per_step(self) -> int:
        return min(self.batch_size, self.ubatch_size)
