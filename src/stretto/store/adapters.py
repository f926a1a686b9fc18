"""Opening LoRA adapters for a model: GGUF files in llama.cpp's form, and PEFT's folders."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from stretto.base.errors import ModelError
from stretto.base.lora import AdapterChoice
from stretto.formats.adapters import Adapter, StackedIn, Update
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import INDICES, ModelFile, Tensor, open_model
from stretto.models.conversion.recipe import Values
from stretto.models.family import find_family

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]  # of a model's tensors, by their GGUF names

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
# Matrices that some converters write in place of two others.
_STACKS = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
_MAX_RANK = 4096
_ROWS_AT_A_TIME = 1024
# A row of the LM head that is further than this share of its length from an adapter's copy has been
# changed. Quantisation moves it less.
_MAX_HEAD_ERROR = 0.5


@dataclass(frozen=True)
class Base:
    """The model that an adapter is opened for, in GGUF's terms."""

    keys: Metadata
    shapes: Shapes
    rows_of: Callable[[str], Iterable[Values]]  # reads a matrix, some rows at a time

    @staticmethod
    def of(file: ModelFile) -> "Base":
        def rows_of(name: str) -> Iterator[Values]:
            tensor = file.tensors[name]
            for first in range(0, tensor.rows, _ROWS_AT_A_TIME):
                yield tensor.slice(first, min(_ROWS_AT_A_TIME, tensor.rows - first)).values()

        shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
        return Base(file.metadata, shapes, rows_of)

    @property
    def head(self) -> str:
        """The name of the LM head's matrix."""
        return "output.weight" if "output.weight" in self.shapes else "token_embd.weight"


def with_adapters(file: ModelFile, choices: Sequence[AdapterChoice]) -> ModelFile:
    """The model with these adapters opened for it. One that has its adapters keeps them."""
    if file.adapters or not choices:
        return file
    adapters = (open_adapter(Path(each.path), Base.of(file)) for each in choices)
    return replace(file, adapters=tuple(adapters))


def peft_folder(path: Path) -> Path | None:
    """The PEFT folder that the path names, itself or by one of its two files."""
    folder = path.parent if path.name in (PEFT_CONFIG, PEFT_WEIGHTS) else path
    return folder if (folder / PEFT_CONFIG).is_file() else None


def open_adapter(path: Path, base: Base) -> Adapter:
    """Open an adapter that can be applied whole to this model, or say why it cannot."""
    architecture = base.keys.text("general.architecture")
    if folder := peft_folder(path):
        from stretto.store.peft import read_peft, recipes_for_file

        adapter = read_peft(folder, architecture, recipes_for_file(base.keys), base.shapes)
    elif path.is_file() and path.suffix != ".safetensors":
        adapter = _read_gguf(path)
    else:
        problem = "is no adapter" if path.exists() else "does not exist"
        raise ModelError(f"{path} {problem}; name a GGUF adapter, or a folder with {PEFT_CONFIG}")
    if adapter.architecture != architecture:
        cause = f"its architecture is {adapter.architecture[:40]!r}, not {architecture!r}"
        raise for_another_model(path, cause)
    fitted = _fitted(adapter, base)
    _check_head_order(fitted, base.keys)
    if adapter.head and not _is_head_of(base, adapter.head):
        raise unsupported(path, "changes the LM head or the vocabulary")
    return fitted


def for_another_model(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is an adapter for another model: {cause}")


def unsupported(path: Path, what: str) -> ModelError:
    return ModelError(
        f"{path} {what}, which Stretto does not apply; merge it with PEFT's merge_and_unload, "
        "and run the result"
    )


def check_factors(path: Path, name: str, update: Update) -> None:
    """Refuse an A and a B that are not matrices of one rank."""
    a, b = update.a, update.b
    if len(a.shape) > 2:
        raise unsupported(path, f"adapts the experts in {name[:80]}")
    is_pair = len(a.shape) == len(b.shape) == 2 and a.rows == b.columns
    if not (is_pair and 0 not in (*a.shape, *b.shape) and INDICES not in (a.format, b.format)):
        raise ModelError(f"{path}: A {a.shape} and B {b.shape} of {name[:80]} do not fit together")
    if update.rank > _MAX_RANK:
        raise ModelError(f"{path}: {name[:80]} has a rank above the limit of {_MAX_RANK}")


def _check_head_order(adapter: Adapter, keys: Metadata) -> None:
    family = find_family(adapter.architecture)
    mark = family and family.head_order_mark
    adapts_heads = any(
        name.endswith((".attn_q.weight", ".attn_k.weight")) for name in adapter.updates
    )
    if mark and adapts_heads and mark not in keys.under(adapter.architecture):
        raise ModelError(
            f"{keys.source} does not show how its queries and keys are ordered, which "
            f"{adapter.path} depends on; convert the model from its checkpoint again"
        )


def _is_head_of(base: Base, copy: Tensor) -> bool:
    if copy.shape != base.shapes[base.head]:
        return False
    first = 0
    for rows in base.rows_of(base.head):
        errors = np.linalg.norm(copy.slice(first, len(rows)).values() - rows, axis=1)
        if not (errors <= _MAX_HEAD_ERROR * np.linalg.norm(rows, axis=1) + 1e-4).all():
            return False
        first += len(rows)
    return True


def _fitted(adapter: Adapter, base: Base) -> Adapter:
    """The adapter, if each of its updates fits a matrix of the model.

    An update of zeros may lack its matrix: training leaves those in modules that it never ran.
    """
    kept = {}
    for name, given in adapter.updates.items():
        update = given if name in base.shapes else _stacked(name, given, base.shapes)
        matrix = update.stack.name if update.stack else name
        shape = base.shapes.get(base.head if name == "output.weight" else matrix)
        if shape is None and not update.up().any():
            continue
        if shape is None:
            raise for_another_model(adapter.path, f"this model has no {name[:80]}")
        if update.shape not in (shape, (1, *shape)):
            cause = f"it has the shape {update.shape} for {name}, and this model has {shape}"
            raise for_another_model(adapter.path, cause)
        kept[name] = update
    if not kept:
        raise for_another_model(adapter.path, "it changes none of this model's matrices")
    return replace(adapter, updates=kept)


def _stacked(name: str, update: Update, shapes: Shapes) -> Update:
    """The update of a matrix that the model may hold above or below another."""
    block, _, own = name.removesuffix(".weight").rpartition(".")
    for stack, parts in _STACKS.items():
        matrix = f"{block}.{stack}.weight"
        if own in parts and matrix in shapes:
            others = max(shapes[matrix][0] - update.shape[0], 0)
            margins = (0, others) if own == parts[0] else (others, 0)
            return replace(update, stack=StackedIn(matrix, *margins))
    return update


def _read_gguf(path: Path) -> Adapter:
    file = open_model(path)
    keys = file.metadata
    if keys.get("general.type") != "adapter":
        raise ModelError(f"{path} is a GGUF file, but no adapter")
    if keys.get("adapter.type") != "lora":
        raise unsupported(path, f"is an adapter of the type {keys.get('adapter.type')!r:.40}")
    if "adapter.alora.invocation_tokens" in keys:
        raise unsupported(path, "is an activated LoRA (aLoRA)")
    alpha = keys.number("adapter.lora.alpha", 0.0, least=0)

    updates = {}
    for stored_name in file.tensors:
        name, _, ending = stored_name.rpartition(".")
        if name == "token_embd.weight":
            raise unsupported(path, "changes the embeddings")
        if ending not in ("lora_a", "lora_b"):
            raise unsupported(path, f"replaces the tensor {stored_name[:80]}")
        a, b = (file.tensors.get(f"{name}.lora_{side}") for side in "ab")
        if not (a and b):
            raise ModelError(f"{path} has only one of lora_a and lora_b for {name[:80]}")
        updates[name] = Update(a, b, alpha / a.rows if alpha else 1.0)  # as in llama.cpp
        check_factors(path, name, updates[name])
    return Adapter(path, keys.text("general.architecture"), updates)
