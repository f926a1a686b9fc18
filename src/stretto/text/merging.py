"""Byte-pair encoding of one word. SentencePiece is the same, with pairs ranked by token scores."""

import heapq
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from stretto.formats.constants import TokenType
from stretto.text.vocabulary import Vocabulary

# The rank of a pair of neighbours. A lower rank merges sooner, and None never merges.
Rank = Callable[[str, str], float | None]

# A longer word is merged in windows of this many symbols, which bounds memory and pauses.
WINDOW = 2048
# A window's last parts may change with the symbols that follow, so so many are merged again.
_OVERLAP = 8


def ranking(vocabulary: Vocabulary) -> Rank:
    """Ranks pairs by the vocabulary's list of merges, or else by its tokens' scores."""
    merges = vocabulary.meta.items("merges", str, [])
    if merges or vocabulary.is_byte_level:
        ranks = dict(zip(merges, range(len(merges)), strict=True))
        return lambda left, right: ranks.get(f"{left} {right}")
    ids = vocabulary.ids
    kinds = vocabulary.kinds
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


def merge(symbols: str, rank: Rank) -> list[str]:
    """Join the best-ranked pair of neighbours, the leftmost among equals, until none is left."""
    # A doubly linked list between two empty ends. A part that has joined its left neighbour
    # becomes empty too.
    parts = ["", *symbols, ""]
    before = list(range(-1, len(parts) - 1))
    after = list(range(1, len(parts) + 1))
    pairs: list[tuple[float, int, int, int]] = []  # a heap of (rank, left, right, joined length)

    def offer(left: int, right: int) -> None:
        if parts[left] and parts[right]:
            order = rank(parts[left], parts[right])
            if order is not None:
                heapq.heappush(pairs, (order, left, right, len(parts[left]) + len(parts[right])))

    for left in range(1, len(parts) - 2):
        offer(left, left + 1)
    while pairs:
        _, left, right, length = heapq.heappop(pairs)
        are_neighbours = parts[left] and after[left] == right
        if are_neighbours and len(parts[left]) + len(parts[right]) == length:
            parts[left] += parts[right]
            parts[right] = ""
            after[left] = after[right]
            before[after[right]] = left
            offer(before[left], left)
            offer(left, after[left])
    return [part for part in parts if part]


def merge_in_windows(symbols: str, rank: Rank) -> Iterator[tuple[int, list[str]]]:
    """`merge` for a word of any length, in linear time and little memory.

    Each item says how many of the parts so far are taken back, and which parts follow then.

    A list of parts is the word's encoding if, and only if, each pair of neighbours is the encoding
    of its own symbols. Pairs within a window are, so only the pair at each seam is checked. If
    that check fails, the window starts again further back.
    """
    merged = lru_cache(maxsize=16)(partial(merge, rank=rank))  # A run of one letter repeats.
    lengths: list[int] = []  # of the parts so far
    end = 0
    while end < len(symbols):
        stop = end + WINDOW
        taken_back = _OVERLAP
        while True:
            kept = max(len(lengths) - taken_back, 0)
            start = end - sum(lengths[kept:])
            parts = merged(symbols[start:stop])
            if not kept:
                break
            last = symbols[start - lengths[kept - 1] : start]
            if merged(last + parts[0]) == [last, parts[0]]:
                break
            taken_back *= 2
        yield len(lengths) - kept, parts
        lengths[kept:] = map(len, parts)
        end = stop
