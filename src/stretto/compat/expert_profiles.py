"""Expert profiles of llama.cpp's expert-cache fork: ranked lists and GGUF statistics.

These files do not name their model, so they are matched by its layers and expert counts.
"""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from stretto.formats.header import read_header
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.experts import Experts
from stretto.graph.program import Graph
from stretto.planning.expert_profile import MAX_BYTES, ForeignProfile

_RANKED_HEADER = struct.Struct("<4s5I")  # magic, version, layers, experts, slots, pairs
_RANKED_PAIR = struct.Struct("<2H")  # layer, expert
_NEWEST_STATISTICS = 3
_MAX_SCORE = 1e30  # so that a sum of scores stays finite
_OTHER_MODEL = "was made for a model with other layers or experts"


def fork_profile(path: str) -> ForeignProfile | None:
    """Return a reader for the file if it starts like one of the fork's two formats."""
    file = Path(path).expanduser()
    try:
        if not file.is_file():  # A look at a pipe would consume it.
            return None
        with file.open("rb") as stored:
            magic = stored.read(4)
    except OSError:
        return None  # The planner reports it, if the model has experts at all.
    if magic == b"STRP":
        return RankedList(str(file))
    return Statistics(str(file)) if magic == b"GGUF" else None


@dataclass(frozen=True)
class RankedList(ForeignProfile):
    """A binary list of (layer, expert) pairs, the most used first."""

    def expert_use(self, file: ModelFile, graph: Graph) -> list[list[float]]:
        with Path(self.path).open("rb") as stored:
            data = stored.read(MAX_BYTES)
        if len(data) < _RANKED_HEADER.size:
            raise ValueError("is truncated")
        _, version, layers, experts, _, count = _RANKED_HEADER.unpack_from(data)
        if version != 1:
            raise ValueError(f"is a ranked list of the unknown version {version}")
        pairs = data[_RANKED_HEADER.size :][: count * _RANKED_PAIR.size]
        if len(pairs) < count * _RANKED_PAIR.size:
            raise ValueError("is truncated")

        scores = {_layer_of(op): [0.0] * op.route.routing.experts for op in graph.mixtures}
        if experts != max(map(len, scores.values())) or layers <= max(scores):
            raise ValueError(_OTHER_MODEL)
        last_rank = dict.fromkeys(scores, 0)
        for layer, expert in _RANKED_PAIR.iter_unpack(pairs):
            if expert >= len(scores.get(layer, ())):
                raise ValueError(_OTHER_MODEL)
            if scores[layer][expert]:
                raise ValueError("ranks an expert twice")
            last_rank[layer] += 1
            # The list gives no frequencies, so a plausible one is made up from the rank.
            scores[layer][expert] = last_rank[layer] ** -0.5
        return [_use_per_token(op, scores[_layer_of(op)]) for op in graph.mixtures]


@dataclass(frozen=True)
class Statistics(ForeignProfile):
    """A GGUF file with a count (from version 2, a score) for each expert of each expert tensor."""

    def expert_use(self, file: ModelFile, graph: Graph) -> list[list[float]]:
        scores = self._scores_by_tensor()
        if any("_down_" in name and name not in file.tensors for name in scores):
            raise ValueError(_OTHER_MODEL)
        use = []
        for op in graph.mixtures:
            layer_scores = scores.get(op.down.weights.tensor.name, [])
            if len(layer_scores) != op.route.routing.experts:
                raise ValueError(_OTHER_MODEL)
            use.append(_use_per_token(op, layer_scores))
        return use

    def _scores_by_tensor(self) -> dict[str, list[float]]:
        path = Path(self.path)
        keys = Metadata(path.name, read_header(path).values).under("moe.profile")
        if "version" not in keys:
            raise ValueError("is not one of Stretto's or the fork's")
        version = keys.integer("version")
        if version > _NEWEST_STATISTICS:
            raise ValueError(f"has statistics of the unknown version {version}")

        # All names are in one array and all scores in another, each cut up by a list of offsets.
        names = bytes(code & 255 for code in keys.items("source_name_bytes", int))
        scores = keys.numbers("ranking_scores" if version > 1 else "expert_counts")
        name_offsets = keys.items("source_name_offsets", int)
        score_offsets = keys.items("expert_offsets", int)
        if len(name_offsets) != len(score_offsets) or not all(0 <= n < _MAX_SCORE for n in scores):
            raise ValueError("is damaged")
        spans = zip(pairwise(name_offsets), pairwise(score_offsets), strict=True)
        return {
            names[slice(*name_span)].decode(errors="replace"): scores[slice(*score_span)]
            for name_span, score_span in spans
        }


def _layer_of(op: Experts) -> int:
    """The N of the tensor name blk.N.ffn_down_exps.weight."""
    return int(op.down.weights.tensor.name.split(".")[1])


def _use_per_token(op: Experts, scores: list[float]) -> list[float]:
    """Scale a layer's scores so that they sum to the number of experts that one token uses."""
    total = math.fsum(scores) or 1
    return [score / total * op.route.routing.ranks for score in scores]
