"""An embedding of the last few tokens together, found by hashing them."""

from dataclasses import dataclass

from stretto.graph.ops import Embed
from stretto.graph.step import LOOK_BACK, Span, Step


@dataclass(frozen=True, eq=False, repr=False)
class NgramEmbed(Embed):
    """The embeddings of the n-grams that end at each row, with equally many heads for each n >= 2.

    Each head hashes its n-gram into a range of the table's rows that it has to itself.
    """

    multipliers: tuple[int, ...]  # for the hash: of the row's token, the one before it, and so on
    head_rows: tuple[range, ...]  # each head's rows of the table
    boundary: int  # N-grams do not cross this token. It stands in for all that lie beyond it.

    @property
    def heads(self) -> int:
        return len(self.head_rows)

    @property
    def vocabulary(self) -> int:
        """Any token id is safe, since it is hashed."""
        return 2**31

    def is_well_formed(self) -> bool:
        return (
            0 < len(self.multipliers) - 1 <= LOOK_BACK
            and self.heads % (len(self.multipliers) - 1) == 0
            and all(0 <= each.start < each.stop <= self.table.rows for each in self.head_rows)
        )

    def ids(self, step: Step) -> list[int]:
        heads_per_length = self.heads // (len(self.multipliers) - 1)
        ngrams = [ngram for span in step for ngram in self._ngrams(span)]
        ids: list[int] = []
        for newest, *earlier in ngrams:
            hashed = newest * self.multipliers[0]
            for distance, token in enumerate(earlier):
                hashed ^= token * self.multipliers[distance + 1]
                first = distance * heads_per_length
                heads = self.head_rows[first : first + heads_per_length]
                ids += (rows[hashed % len(rows)] for rows in heads)
        return ids

    def _ngrams(self, span: Span) -> list[list[int]]:
        """The longest n-gram of each row, with its newest token first."""
        if len(span.before) != min(span.start, LOOK_BACK):
            raise ValueError("a span lacks the tokens before it")
        blank = [self.boundary] * len(self.multipliers)

        def extended(ngram: list[int], token: int) -> list[int]:
            earlier = blank if ngram[0] == self.boundary else ngram
            return [token, *earlier[:-1]]

        before_span = blank
        for token in span.before:
            before_span = extended(before_span, token)
        ngrams: list[list[int]] = []
        for row, token in enumerate(span.tokens):
            parent = span.parents[row] if span.parents else row - 1
            ngrams.append(extended(before_span if parent < 0 else ngrams[parent], token))
        return ngrams
