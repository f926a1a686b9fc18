"""Choosing a model's GGUF file among those of a repository or folder, by their names."""

import logging
import re
from collections.abc import Collection, Sequence
from enum import IntEnum
from pathlib import Path, PurePosixPath

from stretto.base.errors import ModelError
from stretto.formats.model_file import SHARD, shard_paths

log = logging.getLogger(__name__)

DEFAULT_QUANT = "Q4_K_M"

# Nearest to the default first: the other 4-bit types, then outwards by size, a larger type before
# a smaller one that is as far. Types that are missing here rank with their bit width's last.
_BY_NEARNESS = (
    *("Q4_K_M", "Q4_K", "Q4_K_L", "Q4_K_XL", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q4_1", "Q4_0"),
    *("MXFP4_MOE", "MXFP4", "NVFP4"),
    *("Q5_K_S", "Q5_K_M", "Q5_K", "Q5_K_L", "Q5_K_XL", "Q5_0", "Q5_1"),
    *("Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q3_K", "Q6_K", "Q6_K_L", "Q6_K_XL", "IQ3_M", "IQ3_S"),
    *("Q3_K_S", "IQ3_XS", "IQ3_XXS", "Q8_0", "Q8_K_XL", "Q2_K_XL", "Q2_K_L", "Q2_K", "Q2_K_S"),
    *("IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "F16", "BF16", "F32", "IQ1_M", "IQ1_S"),
    *("TQ2_0", "TQ1_0"),
)
_QUANT = re.compile(r"(?<![A-Z0-9])((UD-)?[IT]?Q\d(_[A-Z0-9]+)*|B?F16|F32|NVFP4|MXFP4(_MOE)?)$")
_RUNNABLE_HEADS = ("MTP", "NEXTN", "EAGLE3", "DFLASH", "ASSISTANT")
_DRAFTER_WORD = re.compile(r"MTP|NEXTN|DFLASH\d?|DSPARK|EAGLE\d?|DRAFT(ER)?|ASSISTANT")


class _DrafterSign(IntEnum):
    """How strongly a file's name says that it holds a drafter."""

    NONE = 0
    INSIDE = 1  # `Model-MTP-Q8_0.gguf` may be a whole model that carries an MTP head.
    OUTSIDE = 2  # `mtp-Model.gguf`, `Model-Q8_0-MTP.gguf` and `MTP/Model.gguf`


def gguf_files(files: Sequence[str]) -> dict[str, str]:
    """Map each QUANT to its file, or to its first shard. Of two such files the shorter name wins.

    A drafter that accompanies a model gets a QUANT of its own, such as MTP-Q8_0, so that it is
    never taken for the model. In a drafter's own repository, the QUANTs are the plain ones.
    """
    models, drafters = _split_off_drafters(files)
    return drafters | models


def accompanying_head(files: Sequence[str]) -> str | None:
    """The QUANT of a head that lies beside a repository's models, if Stretto runs its kind."""
    _, drafters = _split_off_drafters(files)
    heads = (label for label in drafters if label.partition("-")[0] in _RUNNABLE_HEADS)
    return min(heads, key=lambda label: (not label.endswith("Q8_0"), label), default=None)


def model_files(files: Sequence[str]) -> list[str]:
    """Every model's file or first shard, also where several have one QUANT, but no drafter's."""
    sign_of_models = _sign_of_models(files)
    models = (file for file in filter(quant_of, files) if _drafter_sign(file)[0] <= sign_of_models)
    return list(dict.fromkeys(shard_paths(Path(file))[0].as_posix() for file in models))


def are_one_model(files: Sequence[str]) -> bool:
    """Whether the names of these GGUF files differ only in their quantisation."""
    return len(set(map(model_name, model_files(files)))) == 1


def model_name(file: str) -> str:
    """The letters and digits of a GGUF file's name, without its quantisation."""
    stem = _stem(file.upper().replace("FP16", "F16"))
    without_type = re.sub(r"\b(UD|I1|IMATRIX)\b", "", _QUANT.sub("", stem))
    return re.sub(r"[\W_]", "", without_type)


def is_weight_type(quant: str) -> bool:
    """Whether a QUANT names a type of weights, such as Q8_0, and not just a file."""
    return bool(_QUANT.fullmatch(quant))


def quant_of(file: str) -> str | None:
    """Return the QUANT that picks a file of this name, or None if it is no model in GGUF."""
    name = PurePosixPath(file).name.upper().replace("FP16", "F16")
    if not name.endswith(".GGUF") or "MMPROJ" in name:
        return None
    stem = _stem(name)
    without_suffix = re.sub(r"[-._][A-Z]+\d?$", "", stem)  # as in Model-Q4_K_M-imatrix.gguf
    match = _QUANT.search(stem) or _QUANT.search(without_suffix)
    # `Model-imatrix-Q4_K_M.gguf` is a model that was quantised with an importance matrix.
    if "IMATRIX" in stem and (not match or "F" in match[1].replace("MXFP", "")):
        return None
    if match:
        return match[1]
    return re.sub(r"^\W+|[^\w.-]", "_", stem) or "GGUF"


def default_quant(files: Sequence[str]) -> str | None:
    """Return Q4_K_M or the nearest QUANT on offer, or None if the names give no way to choose."""
    models, _ = _split_off_drafters(files)
    if len(models) == 1:
        return next(iter(models))
    return min(filter(_QUANT.fullmatch, models), key=_distance_from_default, default=None)


def choose_gguf(source: str, files: Sequence[str], quant: str | None) -> tuple[str, str]:
    """Return the QUANT and the file that a user means. `source` names the place in messages."""
    choices = gguf_files(files)
    if not choices:
        raise ModelError(f"{source} holds neither a model in GGUF nor safetensors")
    quant = quant or default_quant(files) or DEFAULT_QUANT
    label = matching_quant(quant, choices)
    if label is None:
        raise ModelError(
            f"{source} has no {quant} file; add :QUANT, one of {', '.join(sorted(choices))}"
        )
    return label, choices[label]


def announce_choice(source: str, quant: str) -> None:
    """Tell a user who gave no QUANT which one stands in for the default, if one does."""
    if quant != DEFAULT_QUANT and _QUANT.fullmatch(quant):
        log.warning(
            "%s has no %s file, so the nearest is used: %s. Add :QUANT to choose another",
            source,
            DEFAULT_QUANT,
            quant,
        )


def matching_quant(quant: str, choices: Collection[str]) -> str | None:
    """Find `quant` among `choices`. Unsloth's prefix UD- may be left out."""
    return next((label for label in (quant, f"UD-{quant}") if label in choices), None)


def _split_off_drafters(files: Sequence[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the models and the drafters that accompany them, each as a map from QUANT to file."""
    quants = {file: quant for file in files if (quant := quant_of(file))}
    sign_of_models = _sign_of_models(files)
    models: dict[str, str] = {}
    drafters: dict[str, str] = {}
    for file in sorted(quants, key=lambda file: (len(file), file)):
        first_shard = shard_paths(Path(file))[0].as_posix()
        sign, word = _drafter_sign(file)
        if sign <= sign_of_models:
            models.setdefault(quants[file], first_shard)
        else:
            label = f"{word}-{quants[file]}" if _QUANT.fullmatch(quants[file]) else word
            drafters.setdefault(label, first_shard)
    return models, drafters


def _sign_of_models(files: Sequence[str]) -> _DrafterSign:
    """The strongest sign of a drafter that one of these files may have and still be a model."""
    signs = (_drafter_sign(file)[0] for file in filter(quant_of, files))
    weakest = min(signs, default=_DrafterSign.NONE)
    if any(file.endswith(".safetensors") for file in files):  # Then those are the model.
        return min(weakest, _DrafterSign.INSIDE)
    return weakest


def _drafter_sign(file: str) -> tuple[_DrafterSign, str]:
    """Return the sign that a file's name gives of a drafter, and the word that gives it."""
    *folders, name = file.upper().split("/")
    words = re.split(r"[-_. ]", _stem(name))
    for sign, candidates in (
        (_DrafterSign.OUTSIDE, [words[0], words[-1], *folders]),
        (_DrafterSign.INSIDE, words),
    ):
        for word in candidates:
            if _DRAFTER_WORD.fullmatch(word):
                return sign, word
    return _DrafterSign.NONE, ""


def _stem(upper_name: str) -> str:
    shard = SHARD.fullmatch(upper_name)
    return shard[1] if shard else upper_name.removesuffix(".GGUF")


def _distance_from_default(label: str) -> tuple[float, str]:
    quant = label.removeprefix("UD-")
    if quant in _BY_NEARNESS:
        return _BY_NEARNESS.index(quant), label
    width = quant.partition("_")[0]
    alike = [rank for rank, known in enumerate(_BY_NEARNESS) if known.startswith(f"{width}_")]
    return max(alike, default=len(_BY_NEARNESS)) + 0.5, label
