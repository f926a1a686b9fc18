"""The settings that name LoRA adapters, and the names that those adapters get."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stretto.base.declarations import Group, Number, Parsed, Switch, setting, wrong_value
from stretto.base.errors import InputError

MAX_ADAPTERS = 256
SCALE = Number(-1000, 1000)

_SCALED = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.DOTALL)
_PATH = "str | os.PathLike[str]"


class AdapterChoice(NamedTuple):
    """An adapter that a user has named, with its scale."""

    path: str
    scale: float = 1.0


def _choice(name: str, given: Any, *, needs_scale: bool) -> AdapterChoice:
    path, scale = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise wrong_value(name, "an adapter's path, or a list of them", given)
    path = os.fsdecode(path)
    scaled = _SCALED.fullmatch(path)
    if scale is None and scaled and not os.path.exists(path):  # noqa: PTH110 (It never raises.)
        path, scale = scaled[1], float(scaled[2])
    if scale is None and needs_scale:
        raise wrong_value(name, "PATH:SCALE, as in adapter.gguf:0.5", given)
    scale = 1.0 if scale is None else SCALE.check(name, scale)
    return AdapterChoice(os.path.expanduser(path), scale)  # noqa: PTH111 (It never raises.)


def _choices(name: str, given: Any) -> tuple[AdapterChoice, ...]:
    if isinstance(given, Mapping):
        given = list(given.items())
    listed = given if isinstance(given, list | tuple) else [given]
    return tuple(_choice(name, each, needs_scale=name == "lora_scaled") for each in listed)


def split_commas(values: Sequence[str]) -> list[str]:
    """As in llama.cpp, one flag may list several adapters. A path that exists is left whole."""
    paths = []
    for value in values:
        is_whole = "," not in value or os.path.exists(value)  # noqa: PTH110 (It never raises.)
        paths += [value] if is_whole else next(csv.reader([value.replace("\n", " ")]))
    return paths


@dataclass(frozen=True)
class AdapterSettings(Group):
    """The model's LoRA adapters. Their digests and scales are part of the keys of KV pages."""

    lora: tuple[AdapterChoice, ...] = setting(
        (),
        Parsed(_choices, "PATH", f"{_PATH} | Sequence[{_PATH}]", from_flags=split_commas),
        "--lora",
        "Apply this LoRA adapter: a PEFT folder or a GGUF file. The flag may be repeated.",
    )
    lora_scaled: tuple[AdapterChoice, ...] = setting(
        (),
        Parsed(
            _choices,
            "PATH:SCALE",
            "str | Sequence[str] | Mapping[Any, float]",
            from_flags=split_commas,
        ),
        "--lora-scaled",
        "Apply this adapter, with its change to the weights multiplied by SCALE.",
    )
    lora_init_without_apply: bool = setting(
        False,
        Switch(),
        "--lora-init-without-apply",
        "Load the adapters, but apply one only when a request asks for it.",
    )

    def check(self) -> None:
        if len(self.choices) > MAX_ADAPTERS:
            raise InputError(f"a model takes at most {MAX_ADAPTERS} adapters", "lora")

    @property
    def choices(self) -> tuple[AdapterChoice, ...]:
        """All adapters, in the order of their ids."""
        return self.lora + self.lora_scaled

    @property
    def adapter_names(self) -> list[str]:
        """What requests call each adapter: its folder's name, or its file's without ".gguf"."""
        names: list[str] = []
        for number, choice in enumerate(self.choices):
            path = Path(os.path.normpath(Path(choice.path).absolute()))
            is_in_peft_folder = path.name in ("adapter_config.json", "adapter_model.safetensors")
            name = path.parent.name if is_in_peft_folder else path.name.removesuffix(".gguf")
            while name.lower() in map(str.lower, names):
                name = f"{name}-{number}"
            names.append(name)
        return names
