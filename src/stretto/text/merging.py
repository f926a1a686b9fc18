"""Byte-pair encoding of one word. SentencePiece is the same, with pairs ranked by token scores."""

import heapq
from collections.abc import Callable, Iterable

from gguf import TokenType

from stretto.text.vocabulary import Vocabulary

Rank = Callable[[str, str], float | None]  # lower merges sooner; None never


def ranking(vocabulary: Vocabulary) -> Rank:
    merges = vocabulary.meta.items("merges", str, [])
    if merges or vocabulary.is_byte_level:
        ranks = dict(zip(merges, range(len(merges)), strict=True))
        return lambda left, right: ranks.get(f"{left} {right}")
    ids, kinds = vocabulary.ids, vocabulary.kinds
    scores = vocabulary.meta.items("scores", float, [0.0] * len(kinds))
    if len(scores) != len(kinds):
        raise vocabulary.meta.error("scores", f"does not cover the {len(kinds)} tokens")
    has_scores = min(scores) < max(scores)  # Some converters write one score for all.

    def by_score(left: str, right: str) -> float | None:
        token = ids.get(left + right)
        if token is None or kinds[token] != TokenType.NORMAL:
            return None
        return -scores[token] if has_scores else token

    return by_score


def merge(symbols: Iterable[str], rank: Rank) -> list[str]:
    """Join the best-ranked pair of neighbours, the leftmost among equals, until none is left."""
    parts = ["", *symbols, ""]  # A part that has joined its left neighbour becomes empty too.
    before, after = list(range(-1, len(parts) - 1)), list(range(1, len(parts) + 1))
    pairs: list[tuple[float, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        a, b = parts[left], parts[right]
        if a and b and (order := rank(a, b)) is not None:
            heapq.heappush(pairs, (order, left, right, len(a) + len(b)))

    for left in range(1, len(parts) - 2):
        offer(left, left + 1)
    while pairs:
        _, left, right, length = heapq.heappop(pairs)
        if parts[left] and after[left] == right and len(parts[left]) + len(parts[right]) == length:
            parts[left], parts[right] = parts[left] + parts[right], ""
            after[left], before[after[right]] = after[right], left
            offer(before[left], left)
            offer(left, after[left])
    return [part for part in parts if part]
