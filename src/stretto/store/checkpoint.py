"""A Hugging Face checkpoint: its JSON files, and the tensors of its safetensors files."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from stretto.base.errors import ModelError
from stretto.formats.blocks import FloatFormat
from stretto.formats.header import damaged
from stretto.formats.held_file import HeldFile
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS

INDEX = "model.safetensors.index.json"
TIKTOKEN = "tiktoken.model"
TOKENIZER_FILES = ("tokenizer.json", TIKTOKEN)  # Either holds the vocabulary.
MODELOPT_CONFIG = "hf_quant_config.json"
# What conversion reads besides the weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "1_Pooling/config.json",
    *(f"{n}_Dense/{name}" for n in (2, 3) for name in ("config.json", "model.safetensors")),
    INDEX,
    MODELOPT_CONFIG,
)
# The types of packed weights and indices. Only their sizes count: they are never read as floats.
_RAW_TYPE_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "I32": 4, "I64": 8}
_RAW_TYPE_BYTES["BOOL"] = 1
_RAW_TYPES = {name: FloatFormat(name, "f32", size) for name, size in _RAW_TYPE_BYTES.items()}
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_MAX_HEADER_BYTES = 100 << 20


def weight_files(names: Sequence[str]) -> list[str]:
    """Pick a checkpoint's safetensors files from a list of file names.

    Some repositories hold a second copy of the weights under another name, so files named
    `model*` win where there are any.
    """
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return sorted([name for name in found if name.startswith("model")] or found)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's name for messages, and the local path of each of its files."""

    name: str
    files: Mapping[str, Path]
    # A checkpoint may have hundreds of shards, so each is open only once at a time.
    _held: WeakValueDictionary[str, HeldFile] = field(
        default_factory=WeakValueDictionary, init=False, repr=False, compare=False
    )

    @staticmethod
    def in_folder(folder: Path) -> "Checkpoint":
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder; name the one that holds config.json")
        return Checkpoint(str(folder), {path.name: path for path in folder.iterdir()})

    @property
    def has_tokenizer(self) -> bool:
        return any(name in self.files for name in TOKENIZER_FILES)

    def subfolder(self, folder: str) -> "Checkpoint":
        """A download lists a subfolder's files, and a local checkpoint lists the subfolder."""
        name = f"{self.name}/{folder}"
        if folder in self.files and self.files[folder].is_dir():
            return Checkpoint(name, Checkpoint.in_folder(self.files[folder]).files)
        inside = {file: path for file, path in self.files.items() if file.startswith(f"{folder}/")}
        return Checkpoint(name, {file[len(folder) + 1 :]: path for file, path in inside.items()})

    def text(self, name: str) -> str | None:
        """Read a text file, or return None if the checkpoint lacks it."""
        if name not in self.files:
            return None
        try:
            return self.files[name].read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{self.files[name]} is not UTF-8 text") from error

    def json(self, name: str, *, required: bool = False) -> Metadata:
        """Read a JSON file. One that is absent and not required counts as an empty object."""
        text = self.text(name)
        if text is None and required:
            raise ModelError(f"{self.name} has no {name}, which conversion needs")
        source = f"{self.name}/{name}"
        return Metadata(source, {} if text is None else _json_object(text, source))

    def tensors(self) -> dict[str, Tensor]:
        """List the tensors of all shards by name. No weights are read."""
        indexed = self.json(INDEX).mapping("weight_map").values.values()
        shards = sorted(set(map(str, indexed))) or weight_files(list(self.files))
        if not shards:
            raise ModelError(f"{self.name} has no .safetensors file")
        tensors: dict[str, Tensor] = {}
        for shard in shards:
            if shard not in self.files:
                raise ModelError(f"the shard {shard} is missing from {self.name}")
            file = self._held.get(shard) or HeldFile(self.files[shard])
            self._held[shard] = file
            tensors |= {tensor.name: tensor for tensor in _safetensors(file)}
        return tensors


def _json_object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{source} should hold a JSON object")
    return value


def _safetensors(file: HeldFile) -> list[Tensor]:
    """List the tensors of one safetensors file in their stored order, with checked bounds."""
    path = file.path
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + length
    if not 0 < length <= _MAX_HEADER_BYTES or data_start > file.size:
        raise damaged(path, "it has no safetensors header")
    values = _json_object(file.read(_LENGTH_BYTES, length), f"the header of {path}")
    header = Metadata(str(path), values)
    tensors = []
    for name in values.keys() - {"__metadata__"}:
        entry = header.mapping(name)
        shape = tuple(entry.items("shape", int))
        offsets = entry.items("data_offsets", int)
        dtype = entry.text("dtype")
        format = _RAW_TYPES.get(dtype) or FORMATS.get(dtype)
        if not isinstance(format, FloatFormat):
            raise ModelError(f"{path}: {name} is {dtype}, not F32, F16, BF16, F8_E4M3 or F8_E5M2")
        size = math.prod(shape) * format.size
        is_well_formed = len(offsets) == 2 and min(*shape, *offsets) >= 0
        if not (is_well_formed and offsets[0] + size == offsets[1] <= file.size - data_start):
            raise damaged(path, f"{name} does not lie within it")
        tensors.append(Tensor(name, shape or (1,), format, file, data_start + offsets[0]))
    return sorted(tensors, key=lambda tensor: tensor.offset)
