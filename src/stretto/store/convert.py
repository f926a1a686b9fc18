"""Converting a model to a GGUF file of some type, and reading a checkpoint for that."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from stretto.base.errors import InputError, ModelError
from stretto.base.files import atomic_path
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import read_outline
from stretto.models import build_graph
from stretto.models.checkpoints import recipe_for, text_config
from stretto.models.conversion.recipe import Recipe, Values
from stretto.models.encoders import ENCODERS
from stretto.models.encoders.graphs import build_encoder, is_encoder
from stretto.quantisers.mixes import TYPES
from stretto.store.checkpoint import Checkpoint
from stretto.store.conversion import Conversion, Output
from stretto.store.convert_formats import check_weighing_has_effect, warn_of_requantising
from stretto.store.convert_pooling import add_modules
from stretto.store.convert_tensors import constants_of, outputs_of
from stretto.store.convert_tokenizer import framing_keys, tokenizer_metadata
from stretto.store.convert_writer import can_store, writing
from stretto.store.fp8 import scheme_of
from stretto.store.opening import open_text_model

log = logging.getLogger(__name__)

DEFAULT_TYPE = "Q8_0"

_TEMPLATE_KEY = "tokenizer.chat_template"
# The names in generation_config.json, and those under `general.sampling`.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def check_type(type: str) -> str:
    """The name of a weight type that conversion can write, in upper case."""
    if type.upper() not in TYPES:
        raise InputError(f"a model converts to {', '.join(TYPES)}, not to {type}", "type")
    return type.upper()


def inspect_checkpoint(checkpoint: Checkpoint) -> Recipe:
    """The checkpoint's recipe. It needs only the small files, so it can precede a download."""
    if "adapter_config.json" in checkpoint.files and "config.json" not in checkpoint.files:
        raise ModelError(f"{checkpoint.name} is an adapter; name it with --lora, beside its model")
    recipe = recipe_for(checkpoint.json("config.json", required=True), checkpoint.name)
    scheme_of(checkpoint)  # It refuses a quantisation that cannot be read.
    if not recipe.is_drafter and not checkpoint.has_tokenizer:
        raise ModelError(f"{checkpoint.name} has no tokenizer.json, which conversion needs")
    add_modules(checkpoint, recipe)
    return recipe


def convert(checkpoint: Checkpoint, path: Path, type: str) -> None:
    """Write the checkpoint to `path` with weights of this type, whole or not at all."""
    write(from_checkpoint(checkpoint), path, type)


def write(
    conversion: Conversion,
    path: Path,
    type: str,
    *,
    threads: int | None = None,
    importance: Mapping[str, Values] | None = None,
) -> None:
    """Write a file of this type, whole or not at all. `importance` is as in `read_imatrix`."""
    type = check_type(type)
    if importance is not None:
        check_weighing_has_effect(conversion, type)
    with (
        checked_output(conversion, path, type) as temporary,
        writing(conversion, temporary, type, threads=threads, importance=importance),
    ):
        pass


@contextmanager
def checked_output(conversion: Conversion, path: Path, type: str) -> Iterator[Path]:
    """Yield a temporary path. The file there replaces `path` if it is a model that can run."""
    if conversion.source:  # A fault of the source shows before the long work.
        _check_runs(conversion, conversion.source.path)
        warn_of_requantising(conversion, type)
    with atomic_path(path) as temporary:
        yield temporary
        _check_runs(conversion, temporary)


def from_checkpoint(checkpoint: Checkpoint) -> Conversion:
    recipe = inspect_checkpoint(checkpoint)
    if recipe.ignored_keys:
        log.warning(
            "%s: config.json has keys that neither Stretto nor transformers uses for this "
            "architecture, so the model converts without them: %.300s",
            checkpoint.name,
            ", ".join(recipe.ignored_keys),
        )
    outputs = outputs_of(checkpoint, recipe)
    if not recipe.is_drafter:
        _check_embeddings(checkpoint, recipe, outputs)
    if f"blk.{recipe.metadata['block_count']}.nextn.eh_proj.weight" in outputs:
        _count_mtp_block(recipe)
    recipe.metadata |= constants_of(checkpoint, recipe)
    tokenizer = {}
    if "token_embd.weight" in outputs:
        vocabulary = outputs["token_embd.weight"].shape[0]
        recipe.metadata["vocab_size"] = vocabulary
        if checkpoint.has_tokenizer:
            config = text_config(checkpoint.json("config.json"))
            tokenizer = tokenizer_metadata(checkpoint, config, vocabulary)
            tokenizer[_TEMPLATE_KEY] = tokenizer[_TEMPLATE_KEY] or recipe.template
            if recipe.architecture in ENCODERS:
                tokenizer |= framing_keys(checkpoint)
                types = outputs.get("token_types.weight")
                tokenizer["tokenizer.ggml.token_type_count"] = types.shape[0] if types else 1
    metadata = {
        "general.name": Path(checkpoint.name).name,
        **_recommended_sampling(checkpoint.json("generation_config.json")),
        **{f"{recipe.architecture}.{key}": value for key, value in recipe.metadata.items()},
        **tokenizer,
    }
    return Conversion(checkpoint.name, recipe.architecture, metadata, outputs, recipe.is_drafter)


def is_up_to_date(checkpoint: Checkpoint, path: Path) -> bool:
    """Whether the file that was converted from the checkpoint has the keys that its recipe gives.

    It has not if an earlier version of the recipe read the config differently.
    """
    recipe = inspect_checkpoint(checkpoint)
    stored = read_outline(path).metadata.under(recipe.architecture)
    if "nextn_predict_layers" in stored and not recipe.is_drafter:
        _count_mtp_block(recipe)
    return all(_is_stored_as(value, stored.get(key)) for key, value in recipe.metadata.items())


def _is_stored_as(value: Any, stored: Any) -> bool:
    if stored is None:
        return not can_store(value)
    if isinstance(value, list):
        is_as_long = isinstance(stored, list) and len(stored) == len(value)
        return is_as_long and all(map(_is_stored_as, value, stored))
    return bool(stored == (float(np.float32(value)) if isinstance(value, float) else value))


def _check_embeddings(
    checkpoint: Checkpoint, recipe: Recipe, outputs: Mapping[str, Output]
) -> None:
    """Without an LM head, the embedding table serves as one. The config must not deny that."""
    if "token_embd.weight" not in outputs:
        raise ModelError(f"{checkpoint.name} has no embedding table")
    config = checkpoint.json("config.json")
    classes = config.items("architectures", str, [])
    generates = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
    needs_head = generates and "pooling_type" not in recipe.metadata
    if needs_head and config.get("tie_word_embeddings") is False and "output.weight" not in outputs:
        raise config.error("tie_word_embeddings", "is false, but the checkpoint has no lm_head")


def _check_runs(conversion: Conversion, path: Path) -> None:
    if conversion.is_drafter:  # A drafter is checked when it is loaded beside its target.
        return
    try:
        # Windows neither renames nor deletes a file that is open.
        with closing(open_text_model(path)) as file:
            build = build_encoder if is_encoder(file) else build_graph
            build(file, context=1)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), conversion.name)) from error


def _recommended_sampling(generation_config: Metadata) -> dict[str, Any]:
    found = {}
    for name, key in _SAMPLING_KEYS.items():
        value = generation_config.get(name)
        if type(value) in (int, float) and 0 <= value < 2**31:
            found[f"general.sampling.{key}"] = int(value) if key == "top_k" else float(value)
    return found


def _count_mtp_block(recipe: Recipe) -> None:
    """An MTP block counts as one more layer, with attention, in the keys that list layers."""
    metadata = recipe.metadata
    metadata["block_count"] += 1
    metadata["nextn_predict_layers"] = 1
    for key in ("feed_forward_length", "attention.head_count_kv", "attention.compress_ratios"):
        if isinstance(metadata.get(key), list):
            metadata[key].append(max(metadata[key]))
    if "attention.recurrent_layers" in metadata:
        metadata["attention.recurrent_layers"].append(False)
