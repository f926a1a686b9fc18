"""Finding a model's projector (mmproj) file, which holds its vision tower, by the files' names."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from stretto.store.gguf_names import are_one_model, is_weight_type, model_name

CONVERTED = "mmproj-model.gguf"  # the name of one that is made for a model in the cache

# The first is preferred. A projector is small, so the types that lose nothing come first.
_TYPES = ("F16", "BF16", "F32", "Q8_0")


def is_projector(file: str) -> bool:
    name = PurePosixPath(file).name.upper()
    return "MMPROJ" in name and name.endswith(".GGUF") and not name.startswith(".")


def projectors_for(model: str, files: Sequence[str]) -> list[str]:
    """The projectors among a folder's or a repository's files that may be the model's, best first.

    Where all other files are that model, any projector may be. Among several models it must bear
    the model's name, since a projector of the right shape may still have been trained for another.
    """
    projectors = sorted(filter(is_projector, files), key=_type_rank)
    if not projectors:
        return []
    own = model_name(model)
    named = [
        each for each in projectors if _served_name(each) and own.startswith(_served_name(each))
    ]
    named.sort(key=lambda each: -len(_served_name(each)))
    return list(dict.fromkeys(named + projectors)) if are_one_model(files) else named


def projectors_beside(model: Path) -> list[Path]:
    """The projectors that may be a file's own. Those of `Q4_K_M/model.gguf` may lie a level up."""
    folders = [model.parent]
    if is_weight_type(model.parent.name.upper()):
        folders.append(model.absolute().parent.parent)
    found: list[Path] = []
    for folder in folders:
        try:
            names = sorted({model.name, *(path.name for path in folder.iterdir())})
        except OSError:
            continue
        found += (folder / name for name in projectors_for(model.name, names))
    return found


def _served_name(projector: str) -> str:
    """The name of the model that a projector's name gives. It is empty for `mmproj-F16.gguf`."""
    name = PurePosixPath(projector).name
    without_word = re.sub(r"(?i)[-_.]?mmproj([-_.]model)?", "", name)
    return model_name(without_word)


def _type_rank(projector: str) -> int:
    words = re.split(r"[-.]", projector.upper().replace("FP16", "F16"))
    return next((rank for rank, type in enumerate(_TYPES) if type in words), len(_TYPES))
