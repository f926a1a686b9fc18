"""From a draft network's output for one position to nodes of a draft tree.

The network samples with the very noise that the target will use at that position. Where their
distributions are alike, they then pick the same token, even at a high temperature.
"""

import math
from typing import NamedTuple

import numpy as np

from stretto.graph.sampling import SamplingParams, Slot, gumbel_noise
from stretto.speculation.tree import AcceptanceRate, AcceptanceRates, Node

TOP_LOGPROBS = 10  # asked of the network for each position, before the noise reorders them
_MAX_CANDIDATES = 4  # the most children that one position gives a node
_MIN_CONFIDENCE_PER_RANK = 0.01  # Each later candidate needs this much more confidence.

# A network's confidence is not its acceptance rate, so each bin of confidence learns its own rate.
_BIN_WIDTH = 2 / 3  # in log-odds
_MIN_TAIL = 0.01  # Confidences nearer than this to 0 or 1 share the outermost bins.
_MAX_PRIOR = 0.95

_FIRST_CHOICE_PRIOR = 0.8
_DRIFT_WEIGHT = 0.5  # of a step without a draft, relative to a real observation


class Candidate(NamedTuple):
    """A token that a draft network proposes for one position."""

    token: int
    confidence: float  # the network's own probability that the target samples this token


def candidates(sample: list[float], params: SamplingParams) -> list[Candidate]:
    """Return the token that the network sampled, and then its closest rivals."""
    sampled = int(sample[Slot.TOKEN])
    if sampled < 0:
        return []
    scores = {sampled: sample[Slot.LOGPROB]}
    for rank in range(params.alternatives or 0):
        token = int(sample[Slot.BEST_TOKENS + rank])
        if params.allows(token):
            scores[token] = sample[Slot.BEST_LOGPROBS + rank]
    # Under a mask, the probability of the forbidden tokens passes to the allowed ones.
    covered_mass = 1.0 if params.allowed else sum(map(math.exp, scores.values()))
    if not params.is_greedy:
        scores = _with_noise(scores, sampled, params)

    top = max(scores.values())
    weights = {token: math.exp(score - top) for token, score in scores.items()}
    rivals = sorted(weights.keys() - {sampled}, key=lambda token: -weights[token])
    scale = covered_mass / sum(weights.values())
    # The scores know nothing of penalties, so the sampled token gets the highest confidence.
    confidences = sorted((weight * scale for weight in weights.values()), reverse=True)
    return list(map(Candidate, [sampled, *rivals][:_MAX_CANDIDATES], confidences))


def _with_noise(scores: dict[int, float], sampled: int, params: SamplingParams) -> dict[int, float]:
    """Return the scores that pass min_p, each with the sampler's noise added."""
    floor = min(max(scores.values()) + params.log_min_p, scores[sampled])
    noises = gumbel_noise(np.array(list(scores), np.uint32), params.key).tolist()
    return {
        token: score + params.temperature * noise
        for (token, score), noise in zip(scores.items(), noises, strict=True)
        if score >= floor
    }


class Calibration:
    """What has been learned of how often one network's candidates are accepted."""

    def __init__(self, min_confidence: float) -> None:
        self._min_confidence = min_confidence
        self._rates = AcceptanceRates()
        self._first_choice = AcceptanceRate(_FIRST_CHOICE_PRIOR)  # whatever its confidence

    def add_children(self, node: Node, found: list[Candidate]) -> Node | None:
        """Propose candidates below a node. Return the first, unless the network is too unsure."""
        children = []
        for rank, (token, confidence) in enumerate(found):
            if confidence < max(self._min_confidence, _MIN_CONFIDENCE_PER_RANK * rank):
                break
            children.append(node.propose(token, self._rate(confidence, is_rival=rank > 0)))
        if not children:
            return None
        children[0].rates.append(self._first_choice)
        return children[0]

    def _rate(self, confidence: float, *, is_rival: bool) -> AcceptanceRate:
        """Return the rate of a confidence's bin. Its prior is the bin's middle confidence."""
        odds = max(confidence, _MIN_TAIL) / max(1 - confidence, _MIN_TAIL)
        number = round(math.log(odds) / _BIN_WIDTH)
        middle = 1 / (1 + math.exp(-number * _BIN_WIDTH))
        return self._rates.of((is_rival, number), min(middle, _MAX_PRIOR))

    def expected_chain(self, node: Node, length: int) -> list[float]:
        """Forecast the cumulative probabilities that a chain of first choices below a node adds.

        The chain adds nothing if the node's best child so far, from lookup, is right.
        """
        best_child = max(map(node.conditional_probability, node.children.values()), default=0)
        start = node.cumulative_probability * (1 - best_child)
        return [start * self._first_choice.value**depth for depth in range(1, length + 1)]

    def drift_to_prior(self) -> None:
        """Raise a low rate a little in a step without a draft, so the network gets another try."""
        rate = self._first_choice
        rate.observe(max(_FIRST_CHOICE_PRIOR, rate.value), weight=_DRIFT_WEIGHT)
