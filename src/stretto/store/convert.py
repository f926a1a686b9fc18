"""Converts a safetensors checkpoint to a GGUF file, a slice of a tensor at a time."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from stretto.base import machine
from stretto.base.errors import InputError, ModelError
from stretto.base.files import atomic_path
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import INDICES, open_model, read_outline
from stretto.formats.weights import FORMATS
from stretto.models import build_graph
from stretto.models.checkpoints import recipe_for, text_config
from stretto.models.conversion.recipe import Recipe
from stretto.models.encoders import ENCODERS
from stretto.models.encoders.graphs import build_encoder, is_encoder
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert_pooling import add_modules
from stretto.store.convert_tensors import Output, constants_of, outputs_of
from stretto.store.convert_tokenizer import framing_keys, tokenizer_metadata
from stretto.store.fp8 import scheme_of
from stretto.store.progress import progress

log = logging.getLogger(__name__)

CONVERSION_VERSION = 1  # of the `stretto.*` keys
DEFAULT_TYPE = "Q8_0"
TYPES = ("Q8_0", "Q4_0", "F16", "BF16", "F32")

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
        raise InputError(f"safetensors convert to {', '.join(TYPES)}, not to {type}", "type")
    return type.upper()


def inspect_checkpoint(checkpoint: Checkpoint) -> Recipe:
    """The checkpoint's recipe. It needs only the small files, so it can precede a download."""
    recipe = recipe_for(checkpoint.json("config.json", required=True), checkpoint.name)
    scheme_of(checkpoint)  # It refuses a quantisation that cannot be read.
    if not recipe.is_drafter and not checkpoint.has_tokenizer:
        raise ModelError(f"{checkpoint.name} has no tokenizer.json, which conversion needs")
    add_modules(checkpoint, recipe)
    return recipe


def convert(checkpoint: Checkpoint, path: Path, type: str) -> None:
    """Write the checkpoint to `path` with weights of this type, whole or not at all."""
    recipe = inspect_checkpoint(checkpoint)
    if recipe.ignored_keys:
        log.warning(
            "%s: config.json has keys that neither Stretto nor transformers uses for this "
            "architecture, so the model converts without them: %.300s",
            checkpoint.name,
            ", ".join(recipe.ignored_keys),
        )
    outputs = outputs_of(checkpoint, recipe, check_type(type))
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
        "general.file_type": gguf.LlamaFileType[
            "ALL_F32" if type == "F32" else f"MOSTLY_{type}"
        ].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **_recommended_sampling(checkpoint.json("generation_config.json")),
        "stretto.conversion.version": CONVERSION_VERSION,
        **{f"{recipe.architecture}.{key}": value for key, value in recipe.metadata.items()},
        **tokenizer,
    }
    with atomic_path(path) as temporary:
        _write_header(temporary, recipe.architecture, metadata, outputs)
        _append_tensors(temporary, outputs, f"converting {checkpoint.name}")
        if not recipe.is_drafter:  # A drafter is checked when it is loaded beside its target.
            _check_runs(temporary, checkpoint.name)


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
        return not _can_store(value)
    if isinstance(value, list):
        is_as_long = isinstance(stored, list) and len(stored) == len(value)
        return is_as_long and all(map(_is_stored_as, value, stored))
    return bool(stored == (float(np.float32(value)) if isinstance(value, float) else value))


def _can_store(value: Any) -> bool:
    """The gguf package cannot write an empty string or list."""
    return value not in ("", [])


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


def _check_runs(path: Path, name: str) -> None:
    try:
        file = open_model(path)
        build = build_encoder if is_encoder(file) else build_graph
        build(file, context=1)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), name)) from error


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


def _stored_bytes(output: Output) -> int:
    format = FORMATS.get(output.type, INDICES)
    return math.prod(output.shape) // format.length * format.size


def _write_header(
    path: Path, architecture: str, metadata: Mapping[str, Any], outputs: Mapping[str, Output]
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    types = gguf.GGUFValueType
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist() or [0], types.ARRAY, types.UINT64)
        elif isinstance(value, bytes):
            writer.add_key_value(key, value, types.ARRAY, types.UINT8)
        elif _can_store(value):
            # llama.cpp reads every integer as unsigned, except the recommended top_k.
            is_unsigned = type(value) is int and not key.endswith("sampling.top_k")
            writer.add_key_value(key, value, types.UINT32 if is_unsigned else types.get_type(value))
    for name, output in outputs.items():
        stored_type = gguf.GGMLQuantizationType[output.type]
        size = _stored_bytes(output)
        writer.add_tensor_info(name, output.shape, np.dtype(np.float32), size, stored_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _append_tensors(path: Path, outputs: Mapping[str, Output], label: str) -> None:
    total = sum(map(_stored_bytes, outputs.values()))
    with path.open("ab") as file, progress(label, total) as show:
        start = file.tell()
        for output in outputs.values():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(_encoded(output))
            show(min(file.tell() - start, total))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _encoded(output: Output) -> Iterator[bytes]:
    """The tensor's pieces in order, encoded on all cores with only a few in memory."""
    threads = machine.default_threads()
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for piece in output.pieces:
            pending.append(executor.submit(output.encode, piece))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
