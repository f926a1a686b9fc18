"""Safetensors to GGUF, a slice of a tensor at a time."""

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
from stretto.formats.model_file import INDICES, open_model
from stretto.formats.weights import FORMATS
from stretto.models import build_graph
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert_tensors import Output, constants_of, outputs_of
from stretto.store.convert_tokenizer import tokenizer_metadata
from stretto.store.progress import progress
from stretto.store.recipes import RECIPES
from stretto.store.recipes.recipe import Recipe

CONVERSION_VERSION = 1  # of the `stretto.*` keys
DEFAULT_TYPE = "Q8_0"
TYPES = ("Q8_0", "Q4_0", "F16", "BF16", "F32")

_TEMPLATE = "tokenizer.chat_template"
_PUBLISHED_QUANTISED = (("gpt_oss", "mxfp4"), ("deepseek_v4", "fp8"))
_BY_LAYER = (
    *("feed_forward_length", "attention.head_count_kv"),
    *("attention.recurrent_layers", "attention.compress_ratios"),
)
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def check_type(type: str) -> str:
    if type.upper() not in TYPES:
        raise InputError(f"safetensors convert to {', '.join(TYPES)}, not to {type}", "type")
    return type.upper()


def inspect_checkpoint(checkpoint: Checkpoint) -> tuple[Metadata, Recipe]:
    """The config of the text model, and its recipe."""
    whole = checkpoint.json("config.json", required=True)
    config, kind = whole, whole.text("model_type", "")
    if "text_config" in whole:
        inherited = {
            key: whole.get(key) for key in ("bos_token_id", "eos_token_id", "backbone_hidden_size")
        }
        config = Metadata(whole.source, {**inherited, **whole.mapping("text_config").values})
        kind = kind if kind.endswith("assistant") else config.text("model_type", f"{kind}_text")
    if "dflash_config" in whole:
        kind = "dflash"
    if kind not in RECIPES:
        known = ", ".join(sorted(RECIPES))
        raise ModelError(
            f"{checkpoint.name} has the unknown architecture {kind!r:.40}; Stretto converts {known}"
        )
    method = whole.mapping("quantization_config").get("quant_method")
    if "quantization_config" in whole and (kind, method) not in _PUBLISHED_QUANTISED:
        raise whole.error("quantization_config", "is set: convert the unquantised checkpoint")
    recipe = RECIPES[kind](config)
    checkpoint.json("tokenizer.json", required=not recipe.drafts_like)
    return config, recipe


def convert(checkpoint: Checkpoint, path: Path, type: str) -> None:
    config, recipe = inspect_checkpoint(checkpoint)
    outputs = outputs_of(checkpoint, recipe, check_type(type))
    _count_drafter(recipe, outputs)
    recipe.metadata |= constants_of(checkpoint, recipe)
    tokenizer = {}
    if "token_embd.weight" in outputs:
        recipe.metadata["vocab_size"] = rows = outputs["token_embd.weight"].shape[0]
        if "tokenizer.json" in checkpoint.files:
            tokenizer = tokenizer_metadata(checkpoint, config, rows)
            tokenizer[_TEMPLATE] = tokenizer[_TEMPLATE] or recipe.template
    elif not recipe.drafts_like:
        raise ModelError(f"{checkpoint.name} has no embedding table")
    metadata = {
        "general.name": Path(checkpoint.name).name,
        "general.file_type": int(
            gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
        ),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **_recommended_sampling(checkpoint.json("generation_config.json")),
        "stretto.conversion.version": CONVERSION_VERSION,
        **{f"{recipe.architecture}.{key}": value for key, value in recipe.metadata.items()},
        **tokenizer,
    }
    with atomic_path(path) as temporary:
        _write(temporary, recipe.architecture, metadata, outputs, f"converting {checkpoint.name}")
        if not recipe.drafts_like:  # which is checked beside its target
            _check_runs(temporary, checkpoint.name)


def _check_runs(path: Path, name: str) -> None:
    try:
        build_graph(open_model(path), context=1)
    except ModelError as error:
        raise ModelError(str(error).replace(str(path), name)) from error


def _recommended_sampling(generation: Metadata) -> dict[str, Any]:
    found = {key: generation.get(name) for name, key in _SAMPLING.items()}
    return {
        f"general.sampling.{key}": int(value) if key == "top_k" else float(value)
        for key, value in found.items()
        if type(value) in (int, float) and 0 <= value < 2**31
    }


def _count_drafter(recipe: Recipe, outputs: Mapping[str, Output]) -> None:
    """A drafter that the checkpoint carries is one more block, with attention."""
    meta = recipe.metadata
    if f"blk.{meta['block_count']}.nextn.eh_proj.weight" in outputs:
        meta |= {"block_count": meta["block_count"] + 1, "nextn_predict_layers": 1}
        for key in _BY_LAYER:
            if isinstance(listed := meta.get(key), list) and listed:
                listed.append(False if "recurrent" in key else max(listed))


def _write(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    outputs: Mapping[str, Output],
    label: str,
) -> None:
    writer, sizes = gguf.GGUFWriter(path, architecture), []
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(key, value.tolist() or [0], *kinds)
        elif value not in ("", []):
            is_count = type(value) is int and not key.endswith("sampling.top_k")
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, output in outputs.items():
        format, shape = FORMATS.get(output.type, INDICES), output.shape
        sizes.append(int(np.prod(shape)) // format.length * format.size)
        stored = gguf.GGMLQuantizationType[output.type]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[-1], stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file, progress(label, sum(sizes)) as show:
        start = file.tell()
        for output in outputs.values():
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.writelines(_encoded(output))
            show(min(file.tell() - start, sum(sizes)))
        file.write(bytes(-file.tell() % writer.data_alignment))


def _encoded(output: Output) -> Iterator[bytes]:
    """Its pieces in order, encoded on all cores with only a few in memory."""
    threads = machine.default_threads()
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for piece in output.pieces:
            pending.append(executor.submit(output.encode, piece))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
