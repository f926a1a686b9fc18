"""What a user can choose: settings for an engine, and options for a request. Checked on entry."""

import difflib
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self

from stretto.base import machine
from stretto.base.errors import InputError

CPU_TARGETS = ("native", "avx512", "avxvnni", "avx2", "neon", "generic")
SPEC_TYPES = ("lookup", "draft-simple", "draft-mtp", "draft-dflash")
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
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
_HUGE = 2**31 - 1


def _whole(default: int | None, least: int, most: int = _HUGE) -> Any:
    return field(default=default, metadata={"kind": Integral, "range": (least, most)})


def _real(default: float | None, least: float, most: float) -> Any:
    return field(default=default, metadata={"kind": Real, "range": (least, most)})


def _one_of(*choices: Any) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


def _switch() -> Any:
    """On wherever it applies, unless it is False."""
    return field(default=None, metadata={"choices": (True, False)})


class _Checked:
    """A dataclass whose fields declare their range or their choices."""

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value, rule = getattr(self, each.name), each.metadata
            if value is None and each.default is None:
                continue
            if "choices" in rule:
                value = _choose(each.name, value, rule["choices"])
            elif "path" in rule:
                if not isinstance(value, str | os.PathLike):
                    raise InputError(f"{each.name} must be a path", each.name)
                value = os.fspath(value)
            elif "kind" in rule:
                value = _number(each.name, value, rule["kind"], *rule["range"])
            object.__setattr__(self, each.name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls)]  # type: ignore[arg-type]

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these changes. None leaves a field as it is."""
        refuse_unknown(changes, self.names())
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)  # type: ignore[type-var]


def refuse_unknown(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{name!r} is not a known option{hint}", name)


def _choose(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    value = value.lower() if isinstance(value, str) else value
    if isinstance(value, bool) and "on" in choices:
        value = "on" if value else "off"
    if type(value) is not type(choices[0]) or value not in choices:
        known = ", ".join(map(str, choices))
        raise InputError(f"{name} must be one of {known}, not {str(value)[:40]!r}", name)
    return value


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
        {_choose("spec_type", w.strip() if isinstance(w, str) else w, choices) for w in words}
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


def _number(name: str, value: Any, kind: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:
        noun = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} must be {noun} from {least} to {most}, not {value!r:.40}", name)
    return int(value) if kind is Integral else float(value)


@dataclass(frozen=True)
class Settings(_Checked):
    """How a model is loaded and run. On one CPU target, only those in `LOSSY` change a logit."""

    threads: int = _whole(-1, -1, 1024)  # not positive: one for each physical core
    ctx_size: int = _whole(0, 0, 2**24)  # 0: the model's own, as far as memory allows
    batch_size: int = _whole(2048, 1, 2**16)
    ubatch_size: int = _whole(512, 1, 2**16)
    parallel: int = _whole(8, 1, 256)
    device: str = "auto"  # or "cpu", "gpu" or "gpu:N"
    cpu_target: str = _one_of(*CPU_TARGETS)
    spec_type: str = "auto"  # or "none", or a comma list of `SPEC_TYPES`
    cache_type_k: str = _one_of(*CACHE_TYPES)
    cache_type_v: str = _one_of(*CACHE_TYPES[:-1])
    offline: bool = _one_of(False, True)
    chat_template: str | None = None  # Jinja text or "chatml", in place of the model's
    n_cpu_moe: int = _whole(0, 0)  # layers' worth of experts that stay off the GPU
    max_queue: int = _whole(1024, 1)  # requests that may wait
    cache_ram: int = _whole(-1, -1)  # MiB for prefixes; -1: whatever the context's pages have spare
    ctx_checkpoints: int = _whole(8, 0, 1024)  # windows kept for prefixes of windowed layers
    prefix_cache_slots: int = _whole(-1, -1)  # finished requests whose prefix is kept; -1: any
    prefill_cache_slots: int = _whole(4, 0, 1024)  # whole prompts kept to their last token
    kv_cache_dir: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    kv_cache_budget: int = _whole(4096, 0)  # MiB
    fit: str = _one_of("on", "off")
    load_mode: str = _one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")
    lazy_mode: str = _one_of("auto", "on", "off")
    ple_prefetch: bool = _one_of(False, True)
    moe_expert_cache_size: int = _whole(0, 0)  # slots in each layer; 0: all experts, if they fit
    moe_expert_cache_mib: int = _whole(0, 0)
    moe_expert_profile: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    moe_profile_adapt: str = _one_of("off", "on", "occurrence", "occurrence-sync")
    expert_top_k: int = _whole(0, 0)  # 0: the model's own
    adaptive_experts: float | None = _real(None, 1e-6, 1)
    model_draft: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    spec_draft_n_max: int = _whole(-1, -1)  # the depth of a draft; -1: as its nodes allow
    spec_draft_p_min: float = _real(0.0, 0, 1)
    spec_lookup_chain: int = _whole(-1, -1)  # tokens from history beside a network; -1: any
    spec_lookup_chain_min: int = _whole(1, 1, 22)
    ddtree: bool = _one_of(True, False)
    ddtree_budget: int = _whole(22, 1, 127)
    verify_width: int = _whole(0, 0, 128)  # 0: as the controller finds best
    draft_swa: int = _whole(0, 0)
    fa_window: int = _whole(0, 0, 2**24)  # 0: attention sees the whole context
    n_gpu_layers: int | str = "auto"  # or "all"
    spec_draft_ngl: int | str = "auto"
    gpu_memory: int = _whole(0, 0)  # MiB; 0: what the GPU has free
    kv_offload: bool | None = _switch()
    moe_gpu_miss_fraction: float = _real(0.17, 0, 1)
    backend_sampling: bool | None = _switch()
    command_batching: bool | None = _switch()
    decode_burst: int = _whole(4, 1, 32)
    decode_overlap: bool | None = _switch()
    decode_boundary_overlap: bool | None = _switch()
    phase_aware_workspace: bool = _one_of(False, True)
    rules: str | os.PathLike[str] | None = field(default=None, metadata={"path": True})
    target_devices: str | None = None  # a comma list of cpu, gpu:N and ray:N
    target_layer_split: str | None = None  # a weight for each
    target_split_mode: str = _one_of("layer", "tensor")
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


@dataclass(frozen=True)
class Options(_Checked):
    """How one answer is generated."""

    max_tokens: int = _whole(-1, -1)  # -1: until the model stops or the context is full
    temperature: float = _real(0.8, 0, 100)
    top_k: int = _whole(40, -1)
    top_p: float = _real(0.95, 0, 1)
    min_p: float = _real(0.05, 0, 1)
    seed: int = _whole(-1, -(2**63), 2**64 - 1)  # -1: a new one for each request
    repeat_penalty: float = _real(1.0, 0.01, 100)
    repeat_last_n: int = _whole(64, -1)  # -1: the whole context
    presence_penalty: float = _real(0.0, -2, 2)
    frequency_penalty: float = _real(0.0, -2, 2)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    ignore_eos: bool = _one_of(False, True)
    logprobs: int | None = _whole(None, 0, MAX_LOGPROBS)  # how many alternatives to report
    cache_prompt: bool = _one_of(True, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", _stops(self.stop))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))


def _stops(stop: Any) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) for each in stops):
        raise InputError("stop must be a string or a list of strings", "stop")
    if len(stops) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise InputError(f"stop takes {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters", "stop")
    return tuple(each for each in stops if each)


def _biases(biases: Any) -> dict[int, float]:
    """Ids may come as text, since JSON keys do. False bans a token."""
    try:
        pairs = [(int(t) if isinstance(t, str) else t, bias) for t, bias in dict(biases).items()]
    except (TypeError, ValueError):
        raise InputError("logit_bias must map token ids to numbers", "logit_bias") from None
    return {
        int(_number("logit_bias", token, Integral, 0, _HUGE)): -math.inf
        if bias is False or bias == -math.inf
        else _number("logit_bias", bias, Real, -1e30, 1e30)
        for token, bias in pairs
    }
