"""An embedding of the last few tokens together, found by hashing them."""

from dataclasses import dataclass

from stretto.graph.ops import Embed
from stretto.graph.step import LOOK_BACK, Span, Step


@dataclass(frozen=True, eq=False, repr=False)
class NgramEmbed(Embed):
    """Equally many heads for each length from 2 on. Each has a stretch of the table to itself."""

    multipliers: tuple[int, ...]  # of the row's token, of the one before it, and so on
    stretches: tuple[range, ...]
    boundary: int  # a token that also stands in for all before it, and for those before the start

    @property
    def heads(self) -> int:
        return len(self.stretches)

    @property
    def vocabulary(self) -> int:
        return 2**31

    def is_well_formed(self) -> bool:
        return (
            0 < len(self.multipliers) - 1 <= LOOK_BACK
            and self.heads % (len(self.multipliers) - 1) == 0
            and all(0 <= each.start < each.stop <= self.table.rows for each in self.stretches)
        )

    def ids(self, step: Step) -> list[int]:
        share, ids = self.heads // (len(self.multipliers) - 1), list[int]()
        for newest, *earlier in (ngram for span in step for ngram in self._ngrams(span)):
            mixed = newest * self.multipliers[0]
            for n, token in enumerate(earlier):
                mixed ^= token * self.multipliers[n + 1]
                ids += (each[mixed % len(each)] for each in self.stretches[n * share :][:share])
        return ids

    def _ngrams(self, span: Span) -> list[list[int]]:
        """For each row, newest token first."""
        if len(span.before) != min(span.start, LOOK_BACK):
            raise ValueError("a span lacks the tokens before it")
        blank = [self.boundary] * len(self.multipliers)

        def after(ngram: list[int], token: int) -> list[int]:
            return [token, *(blank if ngram[0] == self.boundary else ngram)[:-1]]

        ngrams = {-1: blank}
        for token in span.before:
            ngrams[-1] = after(ngrams[-1], token)
        for row, token in enumerate(span.tokens):
            ngrams[row] = after(ngrams[span.parents[row] if span.parents else row - 1], token)
        return list(ngrams.values())[1:]
