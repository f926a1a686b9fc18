"""The modules of a sentence-transformers checkpoint: its pooling and its dense layers."""

import json

from stretto.base.errors import ModelError
from stretto.formats.constants import PoolingType
from stretto.formats.metadata import Metadata
from stretto.models.conversion.recipe import Recipe
from stretto.models.encoders import ENCODERS
from stretto.store.checkpoint import Checkpoint
from stretto.store.stored_forms import FLOATS

# Newer versions of sentence-transformers name the mode, and older ones have a flag for each.
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG_PREFIX = "pooling_mode_"
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}
_DENSE_NAMES = ("dense_2", "dense_3")  # as llama.cpp names the tensors of up to two layers


def add_modules(checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Add what follows the transformer to the recipe, or refuse a module that would be lost."""
    if recipe.architecture == "qwen3" and _is_qwen3_reranker(checkpoint):
        recipe.metadata["pooling_type"] = PoolingType.RANK.value
        return
    free_names = list(_DENSE_NAMES) if recipe.architecture in ENCODERS else []
    for module in _modules(checkpoint):
        kind = module.text("type").rpartition(".")[2]
        if kind == "Pooling":
            config = checkpoint.subfolder(module.text("path")).json("config.json", required=True)
            recipe.metadata["pooling_type"] = _read_mode(config).value
            if not config.flag("include_prompt", True) and recipe.architecture in ENCODERS:
                raise config.error("include_prompt", "is false, but Stretto pools every token")
        elif kind == "Dense" and free_names:
            _add_dense(checkpoint.subfolder(module.text("path")), free_names.pop(0), recipe)
        elif kind == "Normalize":
            free_names = []  # Embeddings are normalised only at the very end.
        elif kind != "Transformer":
            problem = f"is {kind[:40]!r}; Stretto's embeddings would leave that step out"
            raise module.error("type", problem)


def _is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Its config is that of a chat model, so only its name tells, as it does for llama.cpp."""
    return "qwen3-reranker" in checkpoint.name.lower()


def _add_dense(module: Checkpoint, name: str, recipe: Recipe) -> None:
    config = module.json("config.json", required=True)
    function = config.text("activation_function", "Tanh").rpartition(".")[2]
    if function not in ("Identity", "Tanh"):
        raise config.error("activation_function", f"is {function[:40]!r}, not Identity or Tanh")
    if config.get("use_residual"):
        raise config.error("use_residual", "is true, which Stretto's dense layers lack")
    if function == "Tanh":
        recipe.metadata[f"{name}_activation"] = "tanh"
    recipe.metadata[f"{name}_feat_in"] = config.integer("in_features")
    recipe.metadata[f"{name}_feat_out"] = config.integer("out_features")
    tensors = module.tensors()
    if "linear.weight" not in tensors:
        raise ModelError(f"{module.name} lacks the tensor linear.weight")
    for stored_name, tensor in tensors.items():
        if tensor.format.name not in FLOATS:
            raise ModelError(f"{module.name}: {stored_name:.80} does not hold floats")
        values = tensor.values().reshape(tensor.shape)
        recipe.extra_tensors[stored_name.replace("linear", name)] = values


def _modules(checkpoint: Checkpoint) -> list[Metadata]:
    source = f"{checkpoint.name}/modules.json"
    try:
        listed = json.loads(checkpoint.text("modules.json") or "[]")
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON: {error}") from error
    return Metadata(source, {"modules": listed}).mappings("modules")


def _read_mode(config: Metadata) -> PoolingType:
    flags = [
        key.removeprefix(_FLAG_PREFIX)
        for key, value in config.values.items()
        if key.startswith(_FLAG_PREFIX) and value
    ]
    named = config.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        problem = f"is {modes!r:.60}; GGUF has one of {', '.join(_MODES)}"
        raise config.error("pooling_mode", problem)
    return _MODES[modes[0]]
