"""Converters for the values that other servers write differently. See `Alias.convert`."""

import re
from pathlib import PurePath

from stretto.base.lora import AdapterSettings, split_commas
from stretto.compat.flags.rows import OwnFlags

ALL_LAYERS = "999"  # more than any model has

# An --override-tensor pattern is tried on these names. It must match all of the first list and
# none of the second.
_EXPERT_TENSORS = [
    f"blk.{layer}.ffn_{part}_exps.weight" for layer in range(128) for part in ("gate", "up", "down")
]
_OTHER_TENSORS = ["output.weight", "blk.0.attn_q.weight", "blk.0.ffn_up.weight"]


def draft(value: str) -> OwnFlags:
    """--draft is a draft's length in llama-server, and the draft model in dflash_server."""
    if value.isdecimal():
        return {"--spec-draft-n-max": value}
    path = PurePath(value)
    return {"--model-draft": str(path.parent) if path.suffix == ".safetensors" else value}


def spec_type(value: str) -> OwnFlags:
    """Two of llama-server's n-gram drafters also learn from other requests."""
    value = re.sub(r"(?i)ngram-(simple|map-k4v|map-k)", "lookup", value)
    return {"--spec-type": re.sub(r"(?i)ngram-(mod|cache)", "lookup,ngram", value)}


def scaled_adapters(value: str) -> OwnFlags:
    """`--lora` takes a scale too. With both in one list, ids follow the order of the flags."""
    AdapterSettings().changed({"lora_scaled": split_commas([value])})
    return {"--lora": value}


def parallel(value: str) -> OwnFlags:
    return {} if value == "-1" else {"--parallel": value}


def predict(value: str) -> OwnFlags:
    return {"--n-predict": "-1" if value == "-2" else value}


def fit(value: str) -> OwnFlags:
    return {"--fit": value or "on"}


def reasoning_budget(value: str) -> OwnFlags:
    budget = int(value)
    if budget < 0:
        return {}
    if budget == 0:
        return {"--think-max-tokens": value, "--reasoning": "off"}
    return {"--think-max-tokens": value}


def cpu_share(value: str) -> OwnFlags:
    share = float(value)
    if not 0 <= share <= 1:
        raise ValueError("give a share from 0 to 1")
    return {"--moe-gpu-miss-fraction": f"{1 - share:g}"}


def cpu_mask(value: str) -> OwnFlags:
    if not re.fullmatch(r"(0[xX])?0*[1-9a-fA-F][0-9a-fA-F]*", value):
        raise ValueError("give a hexadecimal mask of at least one CPU")
    mask = int(value, 16)
    cpus = [cpu for cpu in range(mask.bit_length()) if mask & (1 << cpu)]
    return {"--cpu-range": ",".join(map(str, cpus))}


def cors_origins(value: str) -> OwnFlags:
    return {} if value == "localhost" else {"--cors-origin": value}


def override_tensor(value: str) -> OwnFlags:
    """Accept the one common use of --override-tensor, which keeps all experts on the CPU."""
    pattern, _, device = value.rpartition("=")
    try:
        moved = [name for name in _EXPERT_TENSORS + _OTHER_TENSORS if re.search(pattern, name)]
    except (re.error, OverflowError, RecursionError):
        moved = []
    if moved != _EXPERT_TENSORS or device.upper() != "CPU":
        raise ValueError("it can only move all experts to the CPU; use --n-cpu-moe or -ngl")
    return {"--n-cpu-moe": ALL_LAYERS}


def is_negative(number: float) -> bool:
    return number < 0
