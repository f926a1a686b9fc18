"""Reading a LoRA adapter as PEFT saves it, under the names and in the order of a GGUF file."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from stretto.base.errors import ModelError
from stretto.formats.adapters import Adapter, Update
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.models.adapter_recipes import recipes_of
from stretto.models.conversion.recipe import Recipe, Transform
from stretto.models.family import find_family
from stretto.models.known_keys import GGUF_KEYS, KnownKeys
from stretto.store.adapters import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    Shapes,
    check_factors,
    for_another_model,
    unsupported,
)
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert_tensors import gguf_namer, transforms_of
from stretto.store.stored_forms import FLOATS

_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_WRAPPER = "base_model.model."  # what PEFT puts before the model's own names
_FROZEN_HEAD = "lm_head.base_layer.weight"  # PEFT saves it if the LM head is adapted.
_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")

# Features that Stretto lacks, by the key that switches each on.
_FEATURES = {
    "use_dora": "uses DoRA",
    "lora_bias": "has trained biases",
    "modules_to_save": "replaces whole modules, such as the embeddings",
    "trainable_token_indices": "changes the embeddings",
    "target_parameters": "adapts experts or other bare parameters",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "is an activated LoRA (aLoRA)",
    "use_qalora": "uses QA-LoRA",
}
# The other methods, such as PiSSA, OLoRA and LoftQ, also change the model's own weights.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
# These describe the training, or what the tensors' names and shapes show too.
_CONFIG_KEYS = KnownKeys(
    harmless=(
        *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
        *(
            "task_type",
            "target_modules",
            "exclude_modules",
            "layers_to_transform",
            "layers_pattern",
        ),
        *("lora_dropout", "fan_in_fan_out", "merge_weights", "ensure_weight_tying", "megatron_*"),
        *("qalora_group_size", "runtime_config", "eva_config", "corda_config", "loftq_config"),
        "velora_config",
    )
)


def read_config(folder: Path) -> Metadata:
    return Checkpoint.in_folder(folder).json(PEFT_CONFIG, required=True)


def recipes_for_file(model: Metadata) -> Iterator[Recipe]:
    """The recipes that may have made a GGUF file with these keys."""
    architecture = model.text("general.architecture")
    family = find_family(architecture)
    if family is None:
        raise ModelError(f"adapters apply to models that generate text, and not to {architecture}")
    return recipes_of(family, (GGUF_KEYS | family.keys).respelled(model.under(architecture)))


def read_peft(
    folder: Path, architecture: str, recipes: Iterable[Recipe], shapes: Shapes
) -> Adapter:
    """The adapter under the first of the recipes that knows all of its names.

    `shapes` are the model's, or empty if only its config is at hand.
    """
    config = read_config(folder)
    _check_config(folder, config)
    tensors = _tensors(folder)
    head = tensors.pop(_FROZEN_HEAD, None)
    by_module = _updates_by_module(folder, config, tensors)
    _check_keys(folder, config)
    errors = []
    for recipe in recipes:
        try:
            updates = dict(_converted(folder, by_module, recipe))
        except ModelError as error:
            errors.append(error)
        else:
            _check_depth(folder, config, updates, shapes, recipe.metadata["block_count"])
            return Adapter(folder, architecture, updates, head)
    raise errors[0]


def _check_config(folder: Path, config: Metadata) -> None:
    kind = config.text("peft_type", "LORA")
    if kind != "LORA":
        raise unsupported(folder, f"is an adapter of the type {kind[:40]}")
    for key, feature in _FEATURES.items():
        if config.get(key):
            raise unsupported(folder, f"{feature} ({key})")
    if config.text("bias", "none") != "none":
        raise unsupported(folder, "has trained biases (bias)")
    method = config.get("init_lora_weights")
    if method not in _PLAIN_INITIALISATIONS:
        what = f"needs base weights that its init_lora_weights {method!r:.40} has changed"
        raise unsupported(folder, what)


def _check_keys(folder: Path, config: Metadata) -> None:
    """Refuse a key that nothing has read, unless it is harmless or switched off."""
    for key, value in _CONFIG_KEYS.unexplained(config).items():
        if value:
            raise unsupported(folder, f"sets {key[:80]} in {PEFT_CONFIG}")


def _tensors(folder: Path) -> dict[str, Tensor]:
    if not (folder / PEFT_WEIGHTS).is_file():
        raise ModelError(f"{folder} has no {PEFT_WEIGHTS}; save it with safe_serialization=True")
    tensors = Checkpoint(str(folder), {PEFT_WEIGHTS: folder / PEFT_WEIGHTS}).tensors()
    return {name.removeprefix(_WRAPPER): tensor for name, tensor in tensors.items()}


def _updates_by_module(
    folder: Path, config: Metadata, tensors: Mapping[str, Tensor]
) -> dict[str, Update]:
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        match = _FACTOR.fullmatch(name)
        if not match:
            raise unsupported(folder, _described(name))
        if tensor.format.name not in FLOATS:
            raise ModelError(f"{folder}: {name[:120]} is {tensor.format.name}, and not a float")
        factors[match[1]][match[2]] = tensor

    updates = {}
    for module, pair in factors.items():
        if len(pair) != 2:
            raise ModelError(f"{folder} has only one of lora_A and lora_B for {module[:120]}")
        update = Update(pair["A"], pair["B"])
        check_factors(folder, module, update)
        updates[module] = replace(update, gain=_gain(config, module, update.rank))
    if not updates:
        raise ModelError(f"{folder}/{PEFT_WEIGHTS} has no tensors")
    return updates


def _described(name: str) -> str:
    """What a tensor that is neither a lora_A nor a lora_B does."""
    if "lora_magnitude_vector" in name:
        return "uses DoRA"
    if re.search(r"embed|lm_head|wte", name):
        return f"changes the embeddings or the LM head ({name[:120]})"
    return f"replaces the tensor {name[:120]}"


def _gain(config: Metadata, module: str, rank: int) -> float:
    """alpha / rank, or alpha / sqrt(rank) under rsLoRA."""
    stated_rank = _for_module(config, "rank_pattern", module, config.integer("r", 8))
    if stated_rank != rank:
        raise config.error("r", f"is {stated_rank:g} for {module[:120]}, whose rank is {rank}")
    alpha = _for_module(config, "alpha_pattern", module, config.number("lora_alpha", 8, least=0))
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _for_module(config: Metadata, key: str, module: str, default: float) -> float:
    """The number under the first of a key's patterns that matches the end of the module's name."""
    patterns = config.mapping(key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern, least=0)
        except re.error:
            raise config.error(key, f"has {pattern[:80]!r}, no regular expression") from None
    return default


def _converted(
    folder: Path, by_module: Mapping[str, Update], recipe: Recipe
) -> Iterator[tuple[str, Update]]:
    """Each update as the recipe would have converted its matrix."""
    gguf_name = gguf_namer(recipe)
    for module, update in by_module.items():
        name = gguf_name(f"{module}.weight")
        if name is None and update.up().any():
            raise unsupported(folder, f"adapts the unknown or non-text module {module[:120]}")
        if not name:
            continue
        if "#" in name or "_exps." in name:
            raise unsupported(folder, f"adapts an expert or a part of a matrix ({module[:120]})")
        if name.endswith("attn_kv_b.weight"):
            raise unsupported(folder, f"adapts {module[:120]}, a matrix that is stored by head")
        for part, transform in transforms_of(recipe, name).items():
            yield part, _transformed(folder, module, update, transform)


def _transformed(folder: Path, module: str, update: Update, transform: Transform | None) -> Update:
    """Follow a transform that picks and scales the matrix's rows, or else its columns.

    The transform is tried on a probe that holds each row's number beside a 1.
    """
    if transform in (None, np.transpose):  # PEFT has the same A and B for a transposed matrix.
        return update
    assert transform is not None
    for is_by_rows, size in ((True, update.b.rows), (False, update.a.columns)):
        probe = np.stack([np.arange(size), np.ones(size)], axis=1)
        try:
            result = transform(probe) if is_by_rows else transform(probe.T).T
        except (ValueError, IndexError):
            continue
        if result.shape[1:] == (2,) and len(result):
            gain = float(result[0, 1])
            order = np.rint(result[:, 0] / gain).astype(np.intp)
            scaled = replace(update, gain=update.gain * gain)
            return replace(scaled, outputs=order) if is_by_rows else replace(scaled, inputs=order)
    raise for_another_model(folder, f"{module[:120]} has another shape in this model")


def _check_depth(
    folder: Path, config: Metadata, updates: Iterable[str], shapes: Shapes, layers: int
) -> None:
    """Refuse an adapter that was made for every layer of a model with fewer of them."""
    targets = config.get("target_modules")
    names_layers = not isinstance(targets, list) or any(map(str.isdigit, str(targets)))
    if (
        names_layers
        or config.get("layers_to_transform") is not None
        or config.get("exclude_modules")
    ):
        return
    blocks = [match for name in updates if (match := _BLOCK.fullmatch(name))]
    depth = 1 + max((int(match[1]) for match in blocks), default=layers)
    endings = {match[2] for match in blocks}
    if any(f"blk.{n}.{ending}" in shapes for n in range(depth, layers) for ending in endings):
        raise for_another_model(folder, f"it has {depth} layers, and this model has {layers}")
