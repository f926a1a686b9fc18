"""Merging LoRA adapters into a model that is being converted, and writing an adapter as GGUF."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import gguf
import numpy as np

from stretto.base.errors import InputError, ModelError
from stretto.base.files import atomic_path
from stretto.base.lora import AdapterChoice
from stretto.formats.adapters import Adapter, Update
from stretto.models.conversion.recipe import Values
from stretto.store.adapters import Base, open_adapter
from stretto.store.checkpoint import Checkpoint
from stretto.store.conversion import Conversion
from stretto.store.convert import inspect_checkpoint
from stretto.store.opening import open_text_model
from stretto.store.peft import read_config, read_peft
from stretto.store.resolve import resolve, small_files

ADAPTER_TYPES = {"F16": np.float16, "F32": np.float32}

_UPDATES_IN_WORK = 8  # whose factors stay in memory while threads merge pieces of their matrices


def merged(conversion: Conversion, choices: Sequence[AdapterChoice]) -> Conversion:
    """The conversion with each adapter added to the weights, before those are rounded."""
    factors = lru_cache(_UPDATES_IN_WORK)(lambda update: (update.up(), update.down()))

    def add(update: Update, scale: float, first_row: int, rows: Values) -> Values:
        up, down = factors(update)
        return np.asarray(rows + scale * up[first_row : first_row + len(rows)] @ down)

    if not choices:
        return conversion
    base = _as_base(conversion)
    for choice in choices:
        adapter = open_adapter(Path(choice.path), base)
        _ = adapter.digest  # A damaged adapter is refused before the long work.
        for name, update in adapter.by_matrix():
            conversion = _with_tensor(conversion, name)
            conversion = conversion.edited(name, partial(add, update, choice.scale))
    return conversion


def _as_base(conversion: Conversion) -> Base:
    """An adapter has the usual names and order of rows, which some of Ollama's files lack."""
    if conversion.source:
        usual = open_text_model(conversion.source.path).tensors
        stored = conversion.source.tensors
        if any(stored.get(name) != tensor for name, tensor in usual.items()):
            message = f"{conversion.name} has Ollama's own layout; merge into another copy of it"
            raise InputError(message, "lora")

    def rows_of(name: str) -> Iterator[Values]:
        output = conversion.outputs[name]
        return (output.read(rows.start, piece) for rows, piece in output.placed_pieces())

    return Base(conversion.keys, conversion.shapes, rows_of)


def _with_tensor(conversion: Conversion, name: str) -> Conversion:
    """A tied LM head gets a matrix of its own, since the embeddings must stay as they are."""
    if name in conversion.outputs:
        return conversion
    outputs = {**conversion.outputs, name: conversion.outputs["token_embd.weight"]}
    return replace(conversion, outputs=outputs)


def stated_base(folder: Path) -> str:
    """The model that a PEFT adapter's config names. It is empty if the config names none."""
    return read_config(folder).text("base_model_name_or_path", "")


def open_for_base(folder: Path, base: str | None, *, offline: bool) -> Adapter:
    """A PEFT adapter, for the model `base` or else for the one that its config names."""
    stated = stated_base(folder)
    if not (base or stated):
        raise InputError(f"{folder} does not say which model it is for; name that with --base")
    try:
        checkpoint: Checkpoint | None = small_files(base or stated, offline=offline)
        if checkpoint:
            recipe = inspect_checkpoint(checkpoint)
        else:
            file = open_text_model(resolve(base or stated, offline=offline))
    except ModelError as error:
        if base:
            raise
        raise ModelError(f"{error}; name the adapter's model with --base") from None
    if not checkpoint:
        return open_adapter(folder, Base.of(file))
    adapter = read_peft(folder, recipe.architecture, [recipe], {})
    if adapter.head:
        message = f"{folder} has a copy of the LM head, to be checked; give --base as a GGUF file"
        raise InputError(message, "base")
    return adapter


def write_adapter(adapter: Adapter, path: Path, type: str) -> None:
    """Write the adapter in llama.cpp's form, whole or not at all.

    That form has one alpha for all ranks and no rsLoRA. So each B is multiplied by its own factor,
    and the alpha is 0, which stands for a factor of 1.
    """
    with atomic_path(path) as temporary:
        writer = gguf.GGUFWriter(temporary, adapter.architecture)
        try:
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
            for name, update in adapter.updates.items():
                up = replace(update, stack=None).up()
                for ending, values in (("lora_a", update.down()), ("lora_b", up)):
                    stored = np.ascontiguousarray(values, ADAPTER_TYPES[type])
                    writer.add_tensor(f"{name}.{ending}", stored)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
