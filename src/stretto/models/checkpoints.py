"""Finds the recipe for a Hugging Face config.json, among the families and the drafters."""

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.models import ASSISTANT, EAGLE3
from stretto.models.conversion.recipe import CheckpointType, Recipe
from stretto.models.drafters import assistant, dflash, eagle3
from stretto.models.encoders import ENCODERS, embedding_gemma
from stretto.models.family import families

# The text model may leave these keys to the multimodal or drafter config around it.
_INHERITED_KEYS = ("bos_token_id", "eos_token_id", "backbone_hidden_size")
# Without a `model_type` of its own, a text model has that of its parent with "_text", or this.
_TEXT_TYPES = {"mistral3": "mistral"}


def checkpoint_types() -> dict[str, tuple[str, CheckpointType]]:
    """By `model_type`, the GGUF architecture that it converts to, and how."""
    found = {
        model_type: (architecture, checkpoint)
        for architecture, family in families().items()
        for model_type, checkpoint in family.checkpoints.items()
    }
    found |= {name: (ASSISTANT, checkpoint) for name, checkpoint in assistant.CHECKPOINTS.items()}
    found["dflash"] = (dflash.ARCHITECTURE, dflash.CHECKPOINT)
    found[EAGLE3] = (EAGLE3, eagle3.CHECKPOINT)
    return found


def text_config(whole: Metadata) -> Metadata:
    """The config of the language model, which a multimodal checkpoint nests."""
    if eagle3.is_config(whole):
        return eagle3.flat_config(whole)
    if "text_config" not in whole:
        return whole
    inherited = {key: whole.get(key) for key in _INHERITED_KEYS if key in whole}
    return Metadata(whole.source, {**inherited, **whole.mapping("text_config").values})


def _model_type(whole: Metadata) -> str:
    outer = whole.text("model_type", "")
    if "dflash_config" in whole:  # Its `model_type` is that of the layers that it borrows.
        return "dflash"
    if eagle3.is_config(whole):
        return EAGLE3
    if "text_config" not in whole or outer in assistant.CHECKPOINTS:
        return outer
    return text_config(whole).text("model_type", _TEXT_TYPES.get(outer, f"{outer}_text"))


def is_family_checkpoint(whole: Metadata) -> bool:
    """Whether a config is that of a family's model, and not of a drafter or of an unknown type."""
    model_type = _model_type(whole)
    return any(model_type in family.checkpoints for family in families().values())


def recipe_for(whole: Metadata, name: str) -> Recipe:
    """The recipe for a checkpoint's config.json. `name` stands for the checkpoint in messages."""
    model_type = _model_type(whole)
    encoders = {
        encoder_type: (architecture, checkpoint)
        for architecture, family in ENCODERS.items()
        for encoder_type, checkpoint in family.checkpoints.items()
    }
    is_bidirectional = text_config(whole).get(embedding_gemma.CONFIG_KEY) is True
    known = checkpoint_types() | encoders if is_bidirectional else encoders | checkpoint_types()
    if model_type not in known:
        raise ModelError(
            f"{name} has the unknown architecture {model_type!r:.40}; "
            f"Stretto converts {', '.join(sorted(known))}"
        )
    architecture, checkpoint = known[model_type]
    return checkpoint.recipe_for(architecture, text_config(whole))
