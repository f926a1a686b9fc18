"""Safetensors to GGUF, a slice of a tensor at a time."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from stretto.base import machine
from stretto.base.errors import InputError, ModelError
from stretto.base.files import atomic_path
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor, open_model
from stretto.formats.weights import FORMATS
from stretto.models import build_graph
from stretto.store.checkpoint import Checkpoint
from stretto.store.convert_families import RECIPES, Change, Recipe
from stretto.store.convert_tokenizer import tokenizer_metadata
from stretto.store.progress import progress

CONVERSION_VERSION = 1  # of the `stretto.*` keys
DEFAULT_TYPE = "Q8_0"
TYPES = ("Q8_0", "Q4_0", "F16", "BF16", "F32")

_VALUES_AT_A_TIME = 1 << 18
_NOT_TEXT = re.compile(r"(model\.)?(vision_|visual|audio_|multi_modal_projector|embed_vision)")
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
        inherited = {key: whole.get(key) for key in ("bos_token_id", "eos_token_id")}
        config = Metadata(whole.source, {**inherited, **whole.mapping("text_config").values})
        kind = config.text("model_type", f"{kind}_text")
    if kind not in RECIPES:
        known = ", ".join(sorted(RECIPES))
        raise ModelError(
            f"{checkpoint.name} has the unknown architecture {kind!r:.40}; Stretto converts {known}"
        )
    if "quantization_config" in whole:
        raise whole.error("quantization_config", "is set: convert the unquantised checkpoint")
    checkpoint.json("tokenizer.json", required=True)
    return config, RECIPES[kind](config)


@dataclass(frozen=True)
class _Output:
    source: Tensor | NDArray[Any]
    type: str
    change: Change | None = None

    def slices(self) -> list["_Output"]:
        """A change needs the whole tensor; any other is read in pieces that fit a core's cache."""
        if not isinstance(self.source, Tensor) or self.change:
            return [self]
        rows, total = max(1, _VALUES_AT_A_TIME // self.source.columns), self.source.rows
        pieces = (self.source.slice(at, min(rows, total - at)) for at in range(0, total, rows))
        return [_Output(piece, self.type) for piece in pieces]

    def encode(self) -> bytes:
        values = self.source.values() if isinstance(self.source, Tensor) else self.source
        values = self.change(values) if self.change else values
        with np.errstate(all="ignore"):
            return gguf.quantize(
                values.astype(np.float32), gguf.GGMLQuantizationType[self.type]
            ).tobytes()


def convert(checkpoint: Checkpoint, path: Path, type: str) -> None:
    config, recipe = inspect_checkpoint(checkpoint)
    outputs = _outputs(checkpoint, recipe, check_type(type))
    if "token_embd.weight" not in outputs:
        raise ModelError(f"{checkpoint.name} has no embedding table")
    rows = outputs["token_embd.weight"].source.shape[0]
    metadata = {
        "general.name": Path(checkpoint.name).name,
        "general.file_type": int(
            gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]
        ),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **_recommended_sampling(checkpoint.json("generation_config.json")),
        "stretto.conversion.version": CONVERSION_VERSION,
        **{f"{recipe.architecture}.{key}": value for key, value in recipe.metadata.items()},
        f"{recipe.architecture}.vocab_size": rows,
        **tokenizer_metadata(checkpoint, config, rows),
    }
    with atomic_path(path) as temporary:
        _write(temporary, recipe.architecture, metadata, outputs, f"converting {checkpoint.name}")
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


def _outputs(checkpoint: Checkpoint, recipe: Recipe, type: str) -> dict[str, _Output]:
    architecture = next(
        a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == recipe.architecture
    )
    names = gguf.get_tensor_name_map(architecture, recipe.metadata["block_count"])
    outputs = {name: _Output(values, "F32") for name, values in recipe.extra.items()}
    for stored, tensor in checkpoint.tensors().items():
        if _NOT_TEXT.match(stored) or stored.endswith("rotary_emb.inv_freq"):
            continue
        name = names.get_name(stored.replace("language_model.", ""), (".weight", ".bias"))
        if name is None or not tensor.size:
            raise ModelError(
                f"{checkpoint.name} has the tensor {stored!r:.80}, which its family lacks"
            )
        change = next((c for ending, c in recipe.changes.items() if name.endswith(ending)), None)
        outputs[name] = _Output(tensor, _stored_type(name, tensor, type), change)
    return outputs


def _stored_type(name: str, tensor: Tensor, type: str) -> str:
    if len(tensor.shape) == 1:
        return "F32"
    if tensor.columns % FORMATS[type].length:
        return "F16"
    # Four bits cost the output layer far more accuracy than they cost any other.
    return "Q8_0" if type == "Q4_0" and name in ("token_embd.weight", "output.weight") else type


def _write(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    outputs: Mapping[str, _Output],
    label: str,
) -> None:
    writer, sizes = gguf.GGUFWriter(path, architecture), []
    for key, value in metadata.items():
        if value not in ("", []):
            is_count = type(value) is int and not key.endswith("sampling.top_k")
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, output in outputs.items():
        format, shape = FORMATS[output.type], output.source.shape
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


def _encoded(output: _Output) -> Iterator[bytes]:
    """Its slices in order, encoded on all cores with only a few in memory."""
    threads = machine.default_threads()
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as executor:
        for piece in output.slices():
            pending.append(executor.submit(piece.encode))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
