"""A recipe says how one checkpoint becomes a GGUF file, with the names that llama.cpp uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from stretto.formats.metadata import Metadata
from stretto.models.conversion.config_keys import CONFIG_KEYS, check_config_keys
from stretto.models.known_keys import KnownKeys

Values = NDArray[Any]
Transform = Callable[[Values], Values]


@dataclass
class Recipe:
    """The GGUF keys of one checkpoint, and what happens to its tensors.

    `transforms`, `splits`, `joins` and `constants` find a tensor by the end of its name.
    """

    architecture: str
    metadata: dict[str, Any]  # the keys under the architecture's name
    # Patterns in the checkpoint's names and their replacements, applied in this order. A name that
    # then starts with "blk." or follows "=" is the GGUF name, and an empty one is left out. The
    # gguf package translates any other. "#" and a number mark one part of a tensor.
    renames: dict[str, str] = field(default_factory=dict)
    named_like: str = ""  # the architecture whose names the gguf package should use, if another
    transforms: dict[str, Transform] = field(default_factory=dict)
    splits: dict[str, dict[str, Transform]] = field(default_factory=dict)  # into several endings
    joins: dict[str, int] = field(default_factory=dict)  # the axis along which the parts meet
    constants: dict[str, str] = field(default_factory=dict)  # integer tensors that become keys
    extra_tensors: dict[str, Values] = field(default_factory=dict)  # computed from the config
    # Embedding tables that may lack the last tokens. Those get copies of the first row.
    short_tables: tuple[str, ...] = ()
    is_drafter: bool = False  # A drafter may borrow its tokenizer and embeddings.
    template: str = ""  # the chat template, where the checkpoint has none
    ignored_keys: list[str] = field(default_factory=list)  # of the config, with unknown meaning


@dataclass(frozen=True)
class CheckpointType:
    """How the checkpoints of one `model_type` convert."""

    recipe: Callable[[str, Metadata], Recipe]  # from the GGUF architecture and the config
    # What transformers assumes for an absent key, where that differs from `base_recipe`.
    defaults: Mapping[str, Any]
    keys: KnownKeys = field(default_factory=KnownKeys)  # in addition to those of all configs

    def recipe_for(self, architecture: str, given: Metadata) -> Recipe:
        """The recipe for a config.json, all of whose keys are accounted for."""
        known = CONFIG_KEYS | self.keys
        values = dict(known.respelled(given).values)
        # Null often differs from absent, as in `sliding_window`, but never for these two.
        for key in ("rope_parameters", "rope_theta"):
            if values.get(key) is None:
                values.pop(key, None)
        config = Metadata(given.source, {**self.defaults, **values})
        config.read_keys.update(self.defaults.keys() - values.keys())
        recipe = self.recipe(architecture, config)
        recipe.ignored_keys += check_config_keys(config, known)
        return recipe


def default_sizes(
    *, layers: int, hidden: int, intermediate: int | None, heads: int, context: int
) -> dict[str, Any]:
    """The defaults that every type of checkpoint has, under their names in config.json."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }
