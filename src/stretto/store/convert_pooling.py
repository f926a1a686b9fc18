"""The pooling of a sentence-transformers checkpoint, as GGUF's `pooling_type`."""

import json

from gguf import PoolingType

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.store.checkpoint import Checkpoint

# Newer versions of sentence-transformers name the mode, and older ones have a flag for each.
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_FLAG_PREFIX = "pooling_mode_"
_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_type(checkpoint: Checkpoint) -> int | None:
    """How the checkpoint pools its tokens into one embedding, or None if it does not say."""
    found = None
    for module in _modules(checkpoint):
        kind = module.text("type").rpartition(".")[2]
        if kind not in _KNOWN_MODULES:
            problem = f"is {kind[:40]!r}; Stretto's embeddings would leave that step out"
            raise module.error("type", problem)
        if kind == "Pooling":
            found = _read_mode(_module_config(checkpoint, module.text("path"))).value
    return found


def _modules(checkpoint: Checkpoint) -> list[Metadata]:
    source = f"{checkpoint.name}/modules.json"
    try:
        listed = json.loads(checkpoint.text("modules.json") or "[]")
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON: {error}") from error
    return Metadata(source, {"modules": listed}).mappings("modules")


def _module_config(checkpoint: Checkpoint, folder: str) -> Metadata:
    """A download lists the file itself, and a local checkpoint lists its folder."""
    name = f"{folder}/config.json"
    if folder in checkpoint.files and (checkpoint.files[folder] / "config.json").is_file():
        checkpoint = Checkpoint(checkpoint.name, {name: checkpoint.files[folder] / "config.json"})
    return checkpoint.json(name, required=True)


def _read_mode(config: Metadata) -> PoolingType:
    flags = [
        key.removeprefix(_FLAG_PREFIX)
        for key, value in config.values.items()
        if key.startswith(_FLAG_PREFIX) and value
    ]
    named = config.get("pooling_mode") or [_FLAGS.get(flag, flag) for flag in flags] or "mean"
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        problem = f"is {modes!r:.60}; GGUF has one of {', '.join(_MODES)}"
        raise config.error("pooling_mode", problem)
    return _MODES[modes[0]]
