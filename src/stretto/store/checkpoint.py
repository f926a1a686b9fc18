"""A Hugging Face checkpoint: its JSON files, and safetensors read a few rows at a time."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stretto.base.errors import ModelError
from stretto.formats.blocks import FloatFormat
from stretto.formats.header import damaged
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS

INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja", "chat_template.json", INDEX),
)
# Packed weights and indices, which are never read as floats.
_SIZES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "I32": 4, "I64": 8}
_INTEGERS = {name: FloatFormat(name, "f32", size) for name, size in _SIZES.items()}
_MAX_HEADER = 100 << 20


def weight_files(names: Sequence[str]) -> list[str]:
    """Some repositories hold a second copy of the weights under another name."""
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return sorted([name for name in found if name.startswith("model")] or found)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    files: Mapping[str, Path]

    @staticmethod
    def in_folder(folder: Path) -> "Checkpoint":
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder; name the one that holds config.json")
        return Checkpoint(str(folder), {path.name: path for path in folder.iterdir()})

    def text(self, name: str) -> str | None:
        if name not in self.files:
            return None
        try:
            return self.files[name].read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{self.files[name]} is not UTF-8 text") from error

    def json(self, name: str, *, required: bool = False) -> Metadata:
        text = self.text(name)
        if text is None and required:
            raise ModelError(f"{self.name} has no {name}, which conversion needs")
        source = f"{self.name}/{name}"
        return Metadata(source, _object("{}" if text is None else text, source))

    def tensors(self) -> dict[str, Tensor]:
        listed = self.json(INDEX).mapping("weight_map").values.values()
        names = sorted(set(map(str, listed))) or weight_files(list(self.files))
        if not names:
            raise ModelError(f"{self.name} has no .safetensors file")
        for name in names:
            if name not in self.files:
                raise ModelError(f"the shard {name} is missing from {self.name}")
        return {tensor.name: tensor for name in names for tensor in _read_header(self.files[name])}


def _object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ModelError(f"{source} should hold a JSON object")
    return value


def _read_header(path: Path) -> list[Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(size - 8, _MAX_HEADER):
            raise damaged(path, "it has no safetensors header")
        header = Metadata(str(path), _object(file.read(length), f"the header of {path}"))
    tensors = []
    for name in header.values.keys() - {"__metadata__"}:
        entry = header.mapping(name)
        shape, offsets = tuple(entry.items("shape", int)), entry.items("data_offsets", int)
        format = _INTEGERS.get(entry.text("dtype")) or FORMATS.get(entry.text("dtype"))
        if not isinstance(format, FloatFormat):
            raise ModelError(f"{path}: {name} is {entry.text('dtype')}, not F32, F16 or BF16")
        expected = math.prod(shape) * format.size
        is_sound = len(offsets) == 2 and min(*shape, *offsets) >= 0
        if not (is_sound and offsets[0] + expected == offsets[1] <= size - 8 - length):
            raise damaged(path, f"{name} does not lie within it")
        tensors.append(Tensor(name, shape or (1,), format, path, 8 + length + offsets[0]))
    return sorted(tensors, key=lambda tensor: tensor.offset)
