"""Expert profiles of llama.cpp's expert-cache fork. They name no model, so they match by shape."""

import math
import struct
from itertools import pairwise
from pathlib import Path

from stretto.formats.header import read_header
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.experts import Experts
from stretto.graph.program import Graph

_RANKED_HEADER = struct.Struct("<4s5I")  # magic, version, layers, experts, slots, pairs
_PAIR = struct.Struct("<2H")  # layer, expert
_OTHER_MODEL = "was made for a model with other layers or experts"


def read_ranked(data: bytes, graph: Graph) -> list[list[float]]:
    """Pairs of a layer and an expert, best first. A fault is a ValueError."""
    if len(data) < _RANKED_HEADER.size:
        raise ValueError("is truncated")
    _, version, layers, experts, _, count = _RANKED_HEADER.unpack_from(data)
    if version != 1:
        raise ValueError(f"is a ranked list of the unknown version {version}")
    pairs = data[_RANKED_HEADER.size :][: count * _PAIR.size]
    if len(pairs) < count * _PAIR.size:
        raise ValueError("is truncated")
    scores = {_layer(op): [0.0] * op.route.routing.experts for op in graph.mixtures}
    if experts != max(map(len, scores.values())) or layers <= max(scores):
        raise ValueError(_OTHER_MODEL)
    placed = dict.fromkeys(scores, 0)
    for layer, expert in _PAIR.iter_unpack(pairs):
        if expert >= len(scores.get(layer, ())):
            raise ValueError(_OTHER_MODEL)
        if scores[layer][expert]:
            raise ValueError("ranks an expert twice")
        placed[layer] += 1
        scores[layer][expert] = placed[layer] ** -0.5  # A rank has no rate; this one is plausible.
    return [_uses(op, scores[_layer(op)]) for op in graph.mixtures]


def read_statistics(path: Path, file: ModelFile, graph: Graph) -> list[list[float]]:
    """A GGUF file with a run of counts, and from version 2 of scores, for each expert tensor."""
    keys = Metadata(path.name, read_header(path).values).under("moe.profile")
    if "version" not in keys:
        raise ValueError("is not one of Stretto's or the fork's")
    if (version := keys.integer("version")) > 3:
        raise ValueError(f"has statistics of the unknown version {version}")
    letters = bytes(n & 255 for n in keys.items("source_name_bytes", int))
    numbers = keys.numbers("ranking_scores" if version > 1 else "expert_counts")
    names, runs = (keys.items(f"{key}_offsets", int) for key in ("source_name", "expert"))
    if len(names) != len(runs) or not all(0 <= n < 1e30 for n in numbers):
        raise ValueError("is damaged")
    scores = {
        letters[slice(*name)].decode(errors="replace"): numbers[slice(*run)]
        for name, run in zip(pairwise(names), pairwise(runs), strict=True)
    }
    found = [(op, scores.get(op.down.weights.tensor.name, [])) for op in graph.mixtures]
    is_foreign = any(name not in file.tensors for name in scores if "_down_" in name)
    if is_foreign or any(len(own) != op.route.routing.experts for op, own in found):
        raise ValueError(_OTHER_MODEL)
    return [_uses(op, own) for op, own in found]


def _layer(op: Experts) -> int:
    return int(op.down.weights.tensor.name.split(".")[1])


def _uses(op: Experts, scores: list[float]) -> list[float]:
    """Scaled to the experts that one row uses."""
    total = math.fsum(scores) or 1
    return [score / total * op.route.routing.ranks for score in scores]
