"""A model file's keys and tensors while they are being translated."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile

_ARCHITECTURE = "general.architecture"


class Edits:
    """Changes to a copy of a file's header. A key's name follows that of the architecture."""

    def __init__(self, file: ModelFile, *, is_ollamas: bool) -> None:
        self.file = file
        self.is_ollamas = is_ollamas  # whether the file shows that Ollama wrote it
        self.values = dict(file.metadata.values)
        self.tensors = dict(file.tensors)
        self.other_tensors = dict(file.other_tensors)

    @property
    def architecture(self) -> str:
        return str(self.values[_ARCHITECTURE])

    @property
    def metadata(self) -> Metadata:
        """All keys as they are at this point, under their whole names."""
        return Metadata(self.file.metadata.source, self.values)

    @property
    def keys(self) -> Metadata:
        """The keys under the architecture's name."""
        return self.metadata.under(self.architecture)

    def set(self, key: str, value: Any) -> None:
        self.values[f"{self.architecture}.{key}"] = value

    def set_default(self, key: str, value: Any) -> None:
        self.values.setdefault(f"{self.architecture}.{key}", value)

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.values.pop(f"{self.architecture}.{key}", None)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        """Give keys their usual names. A file in which the two spellings disagree is refused."""
        for old, new in names.items():
            value = self.keys.get(old)
            if value is None:
                continue
            if self.keys.get(new) not in (None, value):
                problem = f"is {value!r:.40}, which contradicts {self.architecture}.{new}"
                raise self.keys.error(old, problem)
            self.drop(old)
            self.set(new, value)

    def rename_architecture(self, name: str) -> None:
        old_prefix = f"{self.architecture}."
        for key in [key for key in self.values if key.startswith(old_prefix)]:
            value = self.values.pop(key)
            self.values[f"{name}.{key.removeprefix(old_prefix)}"] = value
        self.values[_ARCHITECTURE] = name

    def rename_tensor(self, old: str, new: str) -> None:
        """If the new name is taken, both tensors stay, and the one that is not used is refused."""
        if old in self.tensors and new not in self.tensors:
            self.tensors[new] = replace(self.tensors.pop(old), name=new)

    def rename_in_layers(self, names: Mapping[str, str]) -> None:
        """Rename tensors by what follows "blk.N.". A name covers its `.weight` and its `.bias`."""
        for name in [name for name in self.tensors if name.startswith("blk.")]:
            number, _, part = name.removeprefix("blk.").partition(".")
            stem, _, suffix = part.rpartition(".")
            if part in names:
                self.rename_tensor(name, f"blk.{number}.{names[part]}")
            elif stem in names and "." not in names[stem] and suffix in ("weight", "bias"):
                self.rename_tensor(name, f"blk.{number}.{names[stem]}.{suffix}")

    def hide(self, *prefixes: str) -> None:
        for name in [name for name in self.tensors if name.startswith(prefixes)]:
            del self.tensors[name]

    def set_aside(self, *prefixes: str) -> None:
        for name in [name for name in self.tensors if name.startswith(prefixes)]:
            self.other_tensors[name] = self.tensors.pop(name)

    def result(self) -> ModelFile:
        return replace(
            self.file,
            metadata=self.metadata,
            tensors=self.tensors,
            other_tensors=self.other_tensors,
        )
