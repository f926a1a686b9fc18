"""A family of models as one record, and the registry of the records in `families/`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models import families as family_modules
from stretto.models.conversion.recipe import CheckpointType
from stretto.models.known_keys import KnownKeys
from stretto.models.module import Layer, Model

DEFAULT_LONGEST_ANSWER = 16_000


@dataclass(frozen=True)
class MtpBlock:
    """A family's block for multi-token prediction, which a file may carry after its last layer."""

    # From the block, the model that it serves, the next token's embedding and the model's
    # features, it returns the features of the next position and the input of the output layer.
    forward: Callable[[Layer, Model, Op, Op], tuple[Op, Op]]
    reads_normed_features: bool = True  # whether the features are taken after the final norm


@dataclass(frozen=True)
class Family:
    """Everything that Stretto knows of one GGUF architecture."""

    architecture: str  # the value of `general.architecture`
    forward: Callable[[Model], Op]  # runs once, at load, and returns the op of the logits
    checkpoints: Mapping[str, CheckpointType]  # those that convert to it, by `model_type`
    keys: KnownKeys = field(default_factory=KnownKeys)  # in addition to those of all families
    mtp: MtpBlock | None = None
    tensor_parallel: bool = False  # whether its dense models can be sharded among devices
    unquantised: tuple[str, ...] = ()  # patterns of the matrices that are F16 in place of blocks
    longest_answer: int = DEFAULT_LONGEST_ANSWER  # in tokens with reasoning, as its makers advise
    # For adapters (`adapter_recipes.py`): other families' types of checkpoint that may become this
    # architecture, and from a file's keys, those of config.json that only this family needs.
    also_converted_from: tuple[str, ...] = ()
    checkpoint_keys: Callable[[Metadata], Mapping[str, Any]] = lambda keys: {}
    # A key without which a file's queries and keys may have another order than an adapter's.
    head_order_mark: str | None = None


@cache
def families() -> Mapping[str, Family]:
    """Every `Family` that a module in `families/` defines, by architecture."""
    found: dict[str, Family] = {}
    for module in _module_names():
        found |= _defined_in(module)
    return dict(sorted(found.items()))


def find_family(architecture: str) -> Family | None:
    """The family of an architecture. Modules with a related name are tried before all others."""
    related = [module for module in _module_names() if module[:4] == architecture[:4]]
    related.sort(key=lambda module: module != architecture.replace("-", "_"))
    for module in related:
        if family := _defined_in(module).get(architecture):
            return family
    return families().get(architecture)


@cache
def _module_names() -> list[str]:
    return [entry.name for entry in pkgutil.iter_modules(family_modules.__path__)]


def _defined_in(module_name: str) -> dict[str, Family]:
    module = importlib.import_module(f"{family_modules.__name__}.{module_name}")
    return {each.architecture: each for each in vars(module).values() if isinstance(each, Family)}
