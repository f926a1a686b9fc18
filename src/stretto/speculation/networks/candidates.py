"""From a draft network's output for one position to nodes of a draft tree.

The network samples with the very noise that the target will use at that position. Where their
distributions are alike, they then pick the same token, even at a high temperature.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stretto.graph.ops import Rows
from stretto.graph.sampling import SamplingParams, Slot, gumbel_noise
from stretto.speculation.tree import AcceptanceRate, AcceptanceRates, Node

TOP_LOGPROBS = 10  # asked of the network for each position, before the noise reorders them
_MAX_CANDIDATES = 4  # the most children that one position gives a node
_MIN_CONFIDENCE_PER_RANK = 0.01  # Each later candidate needs this much more confidence.

# Against the evidence of cheaper drafters, a network weighs as much as a copy that is 83% sure.
_NETWORK_WEIGHT = 4.0

# This prior is optimistic, so that a network is tried. Its rate drifts back there while it idles.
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
    return _ranked(scores, sampled, covered_mass)


def candidates_from_logits(
    logits: Rows, tokens: NDArray[np.int32], params: SamplingParams
) -> list[Candidate]:
    """The same for a network that does not sample. `tokens` has the token of each logit."""
    if params.allowed is not None:
        mask = np.frombuffer(params.allowed, np.uint8)
        bits = np.unpackbits(mask, count=int(tokens.max()) + 1, bitorder="little")
        logits = np.where(bits[tokens], logits, -np.inf)
    top = logits.max()
    if not np.isfinite(top):
        return []
    best = np.argpartition(logits, -min(TOP_LOGPROBS, len(logits)))[-TOP_LOGPROBS:]
    logprobs = logits[best] - top - np.log(np.exp(logits - top).sum())
    scores = {}
    for token, logprob in zip(tokens[best].tolist(), logprobs.tolist(), strict=True):
        _, shift = params.adjustments.get(token, (1, 0))
        if logprob + shift > -math.inf:
            scores[token] = logprob + shift
    if not scores:
        return []
    if not params.is_greedy:
        scores = _with_noise(scores, max(scores, key=scores.__getitem__), params)
    return _ranked(scores, max(scores, key=scores.__getitem__), float(np.exp(logprobs).sum()))


def _ranked(scores: dict[int, float], sampled: int, covered_mass: float) -> list[Candidate]:
    """Share the probability that the scored tokens have together among them, by their scores."""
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
        earlier = node.evidence()
        estimates = {token: child.estimate for token, child in node.children.items()}
        total = _NETWORK_WEIGHT + sum(earlier.values())
        children = []
        for rank, (token, confidence) in enumerate(found):
            if confidence < max(self._min_confidence, _MIN_CONFIDENCE_PER_RANK * rank):
                break
            # Where a cheaper drafter agrees, the token is wrong only if both are.
            either = 1 - (1 - confidence) * (1 - estimates.get(token, 0))
            pooled = (either * _NETWORK_WEIGHT + earlier.pop(token, 0)) / total
            children.append(node.propose(token, self._rates.near(pooled, rank > 0), replaces=True))
        for token, weight in earlier.items():
            node.propose(token, self._rates.near(weight / total, "earlier"), replaces=True)
        if not children:
            return None
        children[0].rates.append(self._first_choice)
        return children[0]

    @property
    def first_choice_rate(self) -> float:
        return self._first_choice.value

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
