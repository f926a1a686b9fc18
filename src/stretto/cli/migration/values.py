"""Values that other servers write differently."""

import re
from pathlib import PurePath

from stretto.cli.migration.rows import Meaning

ALL_LAYERS = "999"

_EXPERTS = [
    f"blk.{n}.ffn_{part}_exps.weight" for n in range(128) for part in ("gate", "up", "down")
]
_OTHERS = ["output.weight", "blk.0.attn_q.weight", "blk.0.ffn_up.weight"]


def draft(value: str) -> Meaning:
    if value.isdecimal():
        return {"--spec-draft-n-max": value}
    path = PurePath(value)
    return {"--model-draft": str(path.parent) if path.suffix == ".safetensors" else value}


def spec_type(value: str) -> Meaning:
    return {"--spec-type": re.sub(r"(?i)ngram-(simple|map-k4v|map-k|mod|cache)", "lookup", value)}


def parallel(value: str) -> Meaning:
    return {} if value == "-1" else {"--parallel": value}


def predict(value: str) -> Meaning:
    return {"--n-predict": "-1" if value == "-2" else value}


def fit(value: str) -> Meaning:
    return {"--fit": value or "on"}


def reasoning_budget(value: str) -> Meaning:
    if int(value) < 0:
        return {}
    return {"--think-max-tokens": value} | ({} if int(value) else {"--reasoning": "off"})


def cpu_share(value: str) -> Meaning:
    if not 0 <= float(value) <= 1:
        raise ValueError("give a share from 0 to 1")
    return {"--moe-gpu-miss-fraction": f"{1 - float(value):g}"}


def cpu_mask(value: str) -> Meaning:
    if not re.fullmatch(r"(0[xX])?0*[1-9a-fA-F][0-9a-fA-F]*", value):
        raise ValueError("give a hexadecimal mask of at least one CPU")
    mask = int(value, 16)
    return {"--cpu-range": ",".join(str(n) for n in range(mask.bit_length()) if mask >> n & 1)}


def cors_origins(value: str) -> Meaning:
    return {} if value == "localhost" else {"--cors-origin": value}


def override_tensor(value: str) -> Meaning:
    pattern, _, place = value.rpartition("=")
    try:
        moved = [name for name in (*_EXPERTS, *_OTHERS) if re.search(pattern, name)]
    except (re.error, OverflowError, RecursionError):
        moved = []
    if moved != _EXPERTS or place.upper() != "CPU":
        raise ValueError("only all experts can be moved, to CPU; use --n-cpu-moe or -ngl")
    return {"--n-cpu-moe": ALL_LAYERS}


def is_negative(value: str) -> bool:
    try:
        return float(value) < 0
    except ValueError:
        return False
