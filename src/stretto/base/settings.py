"""The settings that decide how a model is loaded and run, in one group for each part of the engine.

To add a setting, declare it in its group (see declarations.py) and read it where it is used.
The options of a single request, such as its sampling parameters, are in options.py.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, cast

from stretto.base import machine
from stretto.base.declarations import (
    Choice,
    ExistingFile,
    FilePath,
    ForeignFile,
    Group,
    Integer,
    Number,
    Parsed,
    Setting,
    Switch,
    Text,
    refuse_unknown,
    setting,
    wrong_value,
)
from stretto.base.errors import InputError
from stretto.base.files import read_text
from stretto.base.lora import AdapterSettings
from stretto.base.tuning import Tuning, stored_tuning

SPEC_TYPES = ("lookup", "ngram", "draft-simple", "draft-mtp", "draft-eagle3", "draft-dflash")
CPU_TARGETS = ("native", "amx", "avx512", "avxvnni", "avx512bw", "avx2", "i8mm", "neon", "generic")
VALUE_CACHE_TYPES = ("f16", "q8_0", "q4_0", "turbo4", "turbo3", "tcq3")
CACHE_TYPES = (*VALUE_CACHE_TYPES, "qjl")  # qjl can hold only keys
MAX_CONTEXT = 2**24
MAX_SHARDS = 64
DEFAULT_ADAPTIVE_SHARE = 0.8  # of the routing weight, where --adaptive-experts has no value

_JINJA = re.compile(r"\{[{%]")
_CACHE_ALIASES = {"tbq4_0": "turbo4", "q4_polar": "turbo4", "tbq3_0": "turbo3", "qjl1_256": "qjl"}


def _comma_list(value: Any) -> list[str]:
    """The lower-case items of a comma-separated string, a list or a tuple."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip().lower() for item in items]


@dataclass(frozen=True)
class SourceSettings(Group):
    """Where a model's parts come from."""

    offline: bool = setting(
        False, Switch(), "--offline", "Use only downloaded models, and never the network."
    )
    chat_template: str | None = setting(
        None,
        Text("JINJA"),
        "--chat-template",
        "Use this chat template, or a built-in one such as chatml, in place of the model's own.",
    )
    chat_template_file: Path | None = setting(
        None, ExistingFile(), "--chat-template-file", "Read that chat template from a file."
    )

    def check(self) -> None:
        """The file's text takes its place, so that the rest of the code sees only one setting."""
        file = self.chat_template_file
        if not file:
            return
        if self.chat_template:
            message = "give --chat-template or --chat-template-file, not both"
            raise InputError(message, "chat_template_file")
        text = read_text(file)
        if not _JINJA.search(text):
            message = f"--chat-template-file {file} holds no Jinja template"
            raise InputError(message, "chat_template_file")
        object.__setattr__(self, "chat_template", text)
        object.__setattr__(self, "chat_template_file", None)


@dataclass(frozen=True)
class PictureSettings(Group):
    """The vision tower, and the size of pictures. Both are part of a picture's digest."""

    mmproj: Path | None = setting(
        None,
        ExistingFile(),
        "-mm --mmproj",
        "The projector file with the model's vision tower. By default the model's own is found.",
    )
    mmproj_auto: bool = setting(
        True,
        Switch(),
        "--mmproj-auto/--no-mmproj",
        "With --no-mmproj, no vision tower is used, and the model takes only text.",
    )
    image_min_tokens: int = setting(
        -1,
        Integer(-1, 2**14),
        "--image-min-tokens",
        "Enlarge a picture to at least so many tokens. The default is the model's own.",
    )
    image_max_tokens: int = setting(
        -1,
        Integer(-1, 2**14),
        "--image-max-tokens",
        "Shrink a picture to at most so many tokens. Fewer are quicker, and show less detail.",
    )

    def check(self) -> None:
        if 0 < self.image_max_tokens < self.image_min_tokens:
            message = "--image-min-tokens is more than --image-max-tokens"
            raise InputError(message, "image_min_tokens")


@dataclass(frozen=True)
class SchedulerSettings(Group):
    """The limits of continuous batching."""

    ctx_size: int = setting(
        0,
        Integer(0, MAX_CONTEXT),
        "-c --ctx-size",
        "Context length in tokens. The default is the model's own, as far as memory allows.",
        changes_kv=True,  # It chooses between LongRoPE's two sets of factors.
    )
    batch_size: int = setting(
        2048,
        Integer(1, 2**16),
        "-b --batch-size",
        "Maximum tokens in one step. A step that passes through several devices is cut into "
        "forward passes of --ubatch-size.",
    )
    ubatch_size: int = setting(
        512, Integer(1, 2**16), "-ub --ubatch-size", "Maximum tokens in one forward pass."
    )
    parallel: int = setting(
        8, Integer(1, 256), "-np --parallel", "Maximum requests that are batched together."
    )
    max_queue: int = setting(
        1024, Integer(1), "--max-queue", "Maximum requests that may wait for their turn."
    )
    decode_overlap: bool | None = setting(
        None,  # on, wherever it applies
        Switch(),
        "--decode-overlap/--no-decode-overlap",
        "Queue the next burst of decode steps before reading the last one. It is on by default.",
        needs_gpu=True,
    )

    @property
    def rows_per_step(self) -> int:
        """The most tokens in one forward pass."""
        return min(self.batch_size, self.ubatch_size)


@dataclass(frozen=True)
class PrefixCacheSettings(Group):
    """How much of finished requests' KV cache is kept for later requests, and where."""

    cache_ram: int = setting(
        -1,
        Integer(-1),
        "--cache-ram -cram",
        "MiB to add for the prefix cache; 0 turns it off. By default it uses the part of the KV "
        "cache that no request needs.",
    )
    ctx_checkpoints: int = setting(
        8,
        Integer(0, 1024),
        "--ctx-checkpoints --swa-checkpoints",
        "Checkpoints of sliding windows and recurrent states that the prefix cache keeps.",
    )
    prefix_cache_slots: int = setting(
        -1,
        Integer(-1),
        "--prefix-cache-slots",
        "Maximum finished requests whose prefix is kept. The default is as many as fit.",
    )
    prefill_cache_slots: int = setting(
        4,
        Integer(0, 1024),
        "--prefill-cache-slots",
        "Prompts that are cached up to their last token, and not only to their last full page.",
    )
    kv_cache_dir: str | None = setting(
        None,
        FilePath("DIR"),
        "--kv-cache-dir",
        "Save the prefix cache in this folder, so that it survives a restart.",
    )
    kv_cache_budget: int = setting(
        4096, Integer(0), "--kv-cache-budget", "Maximum MiB of files in --kv-cache-dir."
    )


@dataclass(frozen=True)
class MemorySettings(Group):
    """Which weights are held in memory, and how they are read. None of these changes a logit."""

    fit: str = setting(
        "on",
        Choice("on", "off"),
        "--fit -fit",
        "Choose the sizes that were not given so that the model fits in memory.",
    )
    load_mode: str = setting(
        "auto",
        Choice("auto", "mlock", "dio"),
        "--load-mode -lm",
        "With mlock, weights are never swapped out. With dio, reads bypass the page cache.",
    )
    lazy_mode: str = setting(
        "auto",
        Choice("auto", "on", "off"),
        "--lazy-mode -lzm",
        "Leave embedding tables in the file, and read their rows on demand.",
    )
    ple_prefetch: bool = setting(
        False,
        Switch(),
        "--ple-prefetch",
        "Prefetch all the rows of those tables that a step needs before reading them.",
    )
    moe_expert_cache_size: int = setting(
        0,
        Integer(0),
        "--moe-expert-cache-size",
        "Experts of each layer to hold in memory. The default is all of them, if they fit.",
    )
    moe_expert_cache_mib: int = setting(
        0, Integer(0), "--moe-expert-cache-mib", "The size of that expert cache in MiB instead."
    )
    moe_expert_profile: str | ForeignFile | None = setting(
        None,
        FilePath(),
        "--moe-expert-profile",
        "A profile from `stretto calibrate` that says which experts to hold.",
    )
    moe_profile_adapt: str = setting(
        "off",
        Choice("off", "on", metavar="[on|off]"),
        "--moe-profile-adapt",
        "Let the experts' actual use change the profile's ranking.",
        bare="on",
    )

    def check(self) -> None:
        if self.moe_expert_cache_size and self.moe_expert_cache_mib:
            message = "give --moe-expert-cache-size or --moe-expert-cache-mib, not both"
            raise InputError(message, "moe_expert_cache_mib")


def _value_cache_type(name: str, value: Any) -> str:
    cache_type = Choice(*CACHE_TYPES, aliases=_CACHE_ALIASES).check(name, value)
    if cache_type not in VALUE_CACHE_TYPES:
        raise InputError(f"{cache_type} is for keys only; use tcq3 for --cache-type-v", name)
    return cache_type


def _adaptive_share(name: str, value: Any) -> float | None:
    if isinstance(value, bool):
        return DEFAULT_ADAPTIVE_SHARE if value else None
    return Number(1e-6, 1).check(name, value)


@dataclass(frozen=True)
class LossySettings(Group):
    """Approximations, all off by default. On one CPU target, only these change a logit."""

    cache_type_k: str = setting(
        "f16",
        Choice(*CACHE_TYPES, aliases=_CACHE_ALIASES, metavar="TYPE"),
        "-ctk --cache-type-k",
        f"The format of keys in the KV cache: {', '.join(CACHE_TYPES)}. All but f16 are lossy.",
        changes_kv=True,
    )
    cache_type_v: str = setting(
        "f16",
        Parsed(_value_cache_type, "TYPE"),
        "-ctv --cache-type-v",
        "The format of values in the KV cache: any format of keys except qjl.",
        changes_kv=True,
    )
    fa_window: int = setting(
        0,
        Integer(0, MAX_CONTEXT),
        "--fa-window",
        "Attend only to the last N tokens, the system prompt and the tools. This is lossy.",
        changes_kv=True,
    )
    expert_top_k: int = setting(
        0,
        Integer(0),
        "--expert-top-k",
        "Route each token to N experts, fewer than the model's own number. This is lossy.",
        changes_kv=True,
    )
    adaptive_experts: float | None = setting(
        None,
        Parsed(_adaptive_share, "[X]", "float | bool", float),
        "--adaptive-experts",
        "Route each token only to its top experts, up to this share of the routing weight "
        f"({DEFAULT_ADAPTIVE_SHARE} if X is left out). This is lossy.",
        changes_kv=True,
        bare=DEFAULT_ADAPTIVE_SHARE,
    )


def _spec_type(name: str, value: Any) -> str:
    """The result is auto, none, or a sorted comma list of drafters."""
    known = Choice("auto", "none", *SPEC_TYPES)
    types = {known.check(name, word) for word in _comma_list(value)}
    networks = [each for each in types if each.startswith("draft-")]
    if len(types) != 1 and not (types and types <= set(SPEC_TYPES) and len(networks) <= 1):
        message = f"{name} is auto, none, or any of lookup, ngram and at most one other drafter"
        raise InputError(message, name)
    return ",".join(sorted(types))


@dataclass(frozen=True)
class SpeculationSettings(Group):
    """Speculative decoding: which drafters run, and how large their drafts may be."""

    spec_type: str = setting(
        "auto",
        Parsed(_spec_type, "LIST", "str | Sequence[str]"),
        "--spec-type",
        f"The drafters for speculative decoding: auto, none, or some of {', '.join(SPEC_TYPES)}.",
    )
    model_draft: str | None = setting(
        None,
        FilePath("MODEL"),
        "-md --model-draft --spec-draft-model",
        "The draft model: a small model, an MTP or EAGLE-3 head, or a DFlash drafter.",
    )
    spec_draft_n_max: int = setting(
        -1,
        Integer(-1),
        "--spec-draft-n-max --draft-max",
        "Maximum depth of a draft, in tokens. By default only --ddtree-budget limits it.",
    )
    spec_draft_p_min: float = setting(
        0.0,
        Number(0, 1),
        "--spec-draft-p-min --draft-p-min",
        "The draft model stops when the probability of its next token is below this.",
    )
    spec_lookup_chain: int = setting(
        -1,
        Integer(-1),
        "--spec-lookup-chain",
        "Maximum tokens that prompt lookup adds to a draft model's draft.",
    )
    spec_lookup_chain_min: int = setting(
        1,
        Integer(1, 22),
        "--spec-lookup-chain-min",
        "The shortest match, in tokens, from which prompt lookup drafts.",
    )
    ddtree: bool = setting(
        True,
        Switch(),
        "--ddtree/--no-ddtree",
        "Draft trees of tokens, which is the default, or only chains.",
    )
    ddtree_budget: int = setting(
        22, Integer(1, 127), "--ddtree-budget", "Maximum tokens in one request's draft."
    )
    verify_width: int = setting(
        0,
        Integer(0, 128),
        "--verify-width",
        "Verify up to N tokens in each step, whatever they cost. By default the size of a draft "
        "follows its measured gain.",
    )
    draft_swa: int = setting(
        0,
        Integer(0),
        "--draft-swa",
        "A sliding window, in tokens, for all layers of a DFlash drafter except the last.",
    )

    @property
    def spec_types(self) -> set[str]:
        return set(self.spec_type.split(","))

    def asks_for(self, spec_type: str) -> bool:
        """Whether `--spec-type` names this drafter, or is auto."""
        return bool({"auto", spec_type} & self.spec_types)

    @property
    def draft_nodes(self) -> int:
        """The most tokens in one request's draft. The verified width also counts the root."""
        return self.verify_width - 1 if self.verify_width else self.ddtree_budget


def names_gpu(device: str | None) -> bool:
    """Whether a device's name is a GPU's, in any back end."""
    return (device or "").lower().startswith(("gpu", "cuda"))


def _device(name: str, value: Any) -> str:
    if not (
        isinstance(value, str) and re.fullmatch(r"auto|cpu|(gpu|cuda)(:[0-9]{1,3})?", value.lower())
    ):
        raise wrong_value(name, "auto, cpu, gpu[:N] or cuda[:N]", value)
    return value.lower()


def _devices(name: str, value: Any, most: int = MAX_SHARDS) -> str:
    """The result is a comma list of cpu, gpu:N, cuda:N and ray:N."""
    devices = [f"{word}:0" if word in ("gpu", "cuda") else word for word in _comma_list(value)]
    for device in devices:
        if not re.fullmatch(r"cpu|(gpu|cuda|ray):(0|[1-9][0-9]{0,2})", device):
            raise InputError(f"{name} takes cpu, gpu:N, cuda:N and ray:N, not {device!r:.40}", name)
        if device.startswith("ray") and devices.count(device) > 1:
            raise InputError(f"{name} has {device} twice; give each actor its own number", name)
    if not 0 < len(devices) <= most:
        raise InputError(f"{name} takes from 1 to {most} devices", name)
    return ",".join(devices)


def _one_device(name: str, value: Any) -> str:
    return _devices(name, value, most=1)


def _proportions(name: str, value: Any) -> str:
    words = _comma_list(value)
    for word in words:
        if not (re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,20}", word) and float(word) > 0):
            raise InputError(f"{name} takes positive numbers, not {value!r:.40}", name)
    return ",".join(words)


def _layer_count(name: str, value: Any) -> int | str:
    """The result is a count, "auto" or "all". As in llama.cpp, -1 is auto and below that all."""
    if isinstance(value, str) and value.lower() in ("auto", "all"):
        return value.lower()
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise wrong_value(name, "a whole number, all or auto", value)
    if value == -1:
        return "auto"
    return "all" if value < 0 else int(value)


_LAYER_COUNT = Parsed(_layer_count, "N|all", "int | str")


@dataclass(frozen=True)
class PlacementSettings(Group):
    """The devices that run a model, and what each of them holds."""

    threads: int = setting(
        -1,
        Integer(-1, 1024),
        "-t --threads",
        "CPU threads. The default is one for each physical core.",
    )
    device: str = setting(
        "auto",
        Parsed(_device, "auto|cpu|gpu[:N]|cuda[:N]"),
        "--device -dev",
        "The device that runs the model.",
        changes_kv=True,
    )
    cpu_target: str = setting(
        "native",
        Choice(*CPU_TARGETS, metavar="NAME"),
        "--cpu-target",
        f"The instruction set of the CPU kernels: {', '.join(CPU_TARGETS)}.",
        changes_kv=True,
    )
    n_gpu_layers: int | str = setting(
        "auto",
        _LAYER_COUNT,
        "-ngl --n-gpu-layers --gpu-layers",
        "Offload the last N layers to the GPU.",
        changes_kv=True,
        needs_gpu=True,
    )
    spec_draft_ngl: int | str = setting(
        "auto",
        _LAYER_COUNT,
        "--spec-draft-ngl -ngld --n-gpu-layers-draft --gpu-layers-draft",
        "Offload the last N layers of the draft model to the GPU.",
        needs_gpu=True,
    )
    n_cpu_moe: int = setting(
        0,
        Integer(0),
        "-ncmoe --n-cpu-moe",
        "Keep as many experts off the GPU as N layers have.",
        needs_gpu=True,
    )
    gpu_memory: int = setting(
        0,
        Integer(0),
        "--gpu-memory",
        "MiB of GPU memory to plan for. The default is what the GPU has free.",
        needs_gpu=True,
    )
    moe_gpu_miss_fraction: float = setting(
        0.17,
        Number(0, 1),
        "--moe-gpu-miss-fraction",
        "The share of expert cache misses to upload to the GPU. The CPU computes the rest.",
        needs_gpu=True,
    )
    target_devices: str | None = setting(
        None,
        Parsed(_devices, "LIST", "str | Sequence[str]"),
        "--target-devices",
        "Split the model over these devices, each of which is cpu, gpu:N, cuda:N or ray:N.",
        changes_kv=True,
    )
    target_layer_split: str | None = setting(
        None,
        Parsed(_proportions, "LIST", "str | Sequence[float]"),
        "--target-layer-split",
        "The proportions of that split, as in 3,1. By default they follow the free memory.",
        changes_kv=True,
    )
    target_split_mode: str = setting(
        "layer",
        Choice("layer", "tensor"),
        "--target-split-mode",
        "Split by layers (pipeline parallel) or within each layer (tensor parallel).",
        changes_kv=True,
    )
    draft_device: str | None = setting(
        None,
        Parsed(_one_device, "DEVICE"),
        "--draft-device",
        "The device that runs the draft model.",
    )
    ray_address: str | None = setting(
        None,
        Text("HOST:PORT"),
        "--ray-address",
        "The address of a running Ray cluster. By default, one starts on this machine.",
    )

    def check(self) -> None:
        if self.target_layer_split is not None:
            count = len(self.target_layer_split.split(","))
            if count != len(self.shards):
                raise InputError(
                    f"target_layer_split has {count} weights for {len(self.shards)} "
                    "--target-devices",
                    "target_layer_split",
                )
        if self.shards and (self.device != "auto" or isinstance(self.n_gpu_layers, int)):
            message = "--target-devices places the layers itself; drop --device and -ngl N"
            raise InputError(message, "target_devices")
        if names_gpu(self.device) and self.n_gpu_layers == 0:
            message = f"--device {self.device} contradicts -ngl 0; drop one of them"
            raise InputError(message, "n_gpu_layers")

    @property
    def shards(self) -> list[str]:
        """The names of the devices that the model is split over. It is empty without a split."""
        return self.target_devices.split(",") if self.target_devices else []

    @property
    def divides_tensors(self) -> bool:
        """Whether the shards run tensor parallel."""
        return self.target_split_mode == "tensor" and len(self.shards) > 1

    @property
    def workers(self) -> int:
        """The number of CPU threads, with the default resolved for this machine."""
        if self.threads > 0:
            return self.threads
        tuning = stored_tuning(self.cpu_target) or Tuning()
        return tuning.threads or machine.default_threads()

    def workers_among(self, sharers: int, cores: int) -> int:
        """The number of threads for each of `sharers` shards or actors that share `cores`."""
        if self.threads > 0:
            return self.threads
        return max(cores // max(sharers, 1), 1)


@dataclass(frozen=True)
class GpuSettings(Group):
    """How work is submitted to a GPU. A switch that is None is on wherever it applies."""

    backend_sampling: bool | None = setting(
        None,
        Switch(),
        "-bs --backend-sampling/--no-backend-sampling",
        "Sample tokens on the GPU. It is on by default.",
        needs_gpu=True,
    )
    command_batching: bool | None = setting(
        None,
        Switch(),
        "--command-batching/--no-command-batching",
        "Submit all of a step's commands at once. It is on by default.",
        needs_gpu=True,
    )
    decode_burst: int = setting(
        4,
        Integer(1, 32),
        "--decode-burst",
        "Maximum decode steps in a burst, which is one submission with one read-back.",
        needs_gpu=True,
    )
    decode_boundary_overlap: bool | None = setting(
        None,
        Switch(),
        "--decode-boundary-overlap/--no-decode-boundary-overlap",
        "Record the next step's commands while the GPU works. It is on by default.",
        needs_gpu=True,
    )
    phase_aware_workspace: bool = setting(
        False,
        Switch(),
        "--phase-aware-workspace",
        "Free the scratch memory of prefill during decode.",
        needs_gpu=True,
    )
    rules: str | ForeignFile | None = setting(
        None,
        FilePath(),
        "--rules",
        "A JSON file of execution rules, each of which replaces the built-in rule of its name.",
        needs_gpu=True,
    )


@dataclass(frozen=True, init=False)
class Settings:
    """All groups of settings. The code that assembles an engine hands each part its own group.

    It is made from the settings' names, as in `Settings(ctx_size=4096, threads=8)`.
    """

    source: SourceSettings
    pictures: PictureSettings
    adapters: AdapterSettings
    scheduler: SchedulerSettings
    prefix_cache: PrefixCacheSettings
    memory: MemorySettings
    lossy: LossySettings
    speculation: SpeculationSettings
    placement: PlacementSettings
    gpu: GpuSettings

    def __init__(self, **values: Any) -> None:
        refuse_unknown(values, SETTINGS)
        for attribute, group in _GROUPS.items():
            own = {name: values[name] for name in group.names() if name in values}
            object.__setattr__(self, attribute, group(**own))

    def by_name(self) -> dict[str, Any]:
        """The value of every setting."""
        return {
            name: getattr(getattr(self, attribute), name)
            for attribute, group in _GROUPS.items()
            for name in group.names()
        }

    def non_default(self) -> dict[str, Any]:
        """The value of each setting that differs from its default."""
        values = self.by_name()
        return {name: value for name, value in values.items() if value != SETTINGS[name].default}

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """Return a copy with these changes. A value of None leaves its setting as it is."""
        refuse_unknown(changes, SETTINGS)
        given = {name: value for name, value in changes.items() if value is not None}
        return Settings(**self.by_name() | given)

    def with_defaults(self, *names: str) -> "Settings":
        """Return a copy in which these settings have their defaults again."""
        return Settings(**self.by_name() | {name: SETTINGS[name].default for name in names})


_GROUPS = {each.name: cast(type[Group], each.type) for each in fields(Settings)}

SETTINGS: Mapping[str, Setting] = {
    name: declared for group in _GROUPS.values() for name, declared in group.declarations().items()
}
FOR_GPU = tuple(name for name, declared in SETTINGS.items() if declared.needs_gpu)
