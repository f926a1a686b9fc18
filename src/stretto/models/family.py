"""A family of models as one record, and the registry of the records in `families/`."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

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
    longest_answer: int = DEFAULT_LONGEST_ANSWER  # in tokens with reasoning, as its makers advise


@cache
def families() -> Mapping[str, Family]:
    """Every `Family` that a module in `families/` defines, by architecture."""
    found = {}
    for entry in pkgutil.iter_modules(family_modules.__path__):
        module = importlib.import_module(f"{family_modules.__name__}.{entry.name}")
        for value in vars(module).values():
            if isinstance(value, Family):
                found[value.architecture] = value
    return dict(sorted(found.items()))
