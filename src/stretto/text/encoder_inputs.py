"""Texts as an encoder takes them: alone or in pairs, between the model's special tokens."""

from dataclasses import dataclass

from stretto.base.errors import ContextError, InputError, ModelError
from stretto.base.pacing import Pause, never_pause
from stretto.formats.metadata import Metadata
from stretto.text.tokenizer import Tokenizer
from stretto.text.wordpieces import PieceTokenizer

# The prompt that Qwen3-Reranker was trained with, as its model card gives it.
_QWEN3_RERANK = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class TooLongError(ContextError):
    """An input of at least `tokens` tokens exceeds the context."""

    def __init__(self, tokens: int, context: int, remedy: str) -> None:
        super().__init__("", tokens, context)
        self.args = (f"it is longer than the model's context of {context} tokens; {remedy}",)
        self.limit = context


@dataclass(frozen=True)
class EncoderInput:
    """The tokens of one text, or of a query and a document."""

    ids: list[int]
    second_text_start: int = 0


class InputMaker:
    """Tokenizes inputs of at most `context` tokens. A longer one is cut only on request."""

    def __init__(
        self, tokenizer: Tokenizer | PieceTokenizer, metadata: Metadata, context: int
    ) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._ending = tokenizer.ending
        framed = tokenizer.encode("", add_special=True)
        self._beginning = framed[: len(framed) - len(self._ending)]
        architecture = metadata.text("general.architecture")
        # RoBERTa has two separators between the texts of a pair, and the others have one.
        is_roberta = architecture == "bert" and metadata.text("tokenizer.ggml.model") != "bert"
        is_doubled = is_roberta and metadata.flag("tokenizer.ggml.add_sep_token", True)
        self._separator = self._ending * 2 if is_doubled else self._ending
        self._prompt = ""
        if architecture == "qwen3":
            self._prompt = metadata.text("tokenizer.chat_template.rerank", _QWEN3_RERANK)
        self._source = metadata.source

    def single(
        self, text: str, *, truncate: bool = False, pause: Pause = never_pause
    ) -> EncoderInput:
        """Truncation keeps the ending, because a last-token embedder pools just that token."""
        ids = self._encode(text, pause)
        if isinstance(self._tokenizer, PieceTokenizer) or ids[:1] != self._beginning[:1]:
            ids = self._beginning + ids
        ids = self._fitted(ids, len(self._ending), truncate) + self._ending
        if not ids or not (
            text or self._ending
        ):  # An ending is what makes an empty text a whole input.
            raise InputError("this model cannot embed an empty text", "input")
        return EncoderInput(ids)

    def pairs(
        self, query: str, *, truncate: bool = False, pause: Pause = never_pause
    ) -> "PairMaker":
        """What makes the inputs of one query, which is tokenized only once where that is exact."""
        return PairMaker(self, query, truncate, pause)

    def _encode(self, text: str, pause: Pause) -> list[int]:
        return self._tokenizer.encode(text, limit=self._context, pause=pause)

    def _fitted(self, ids: list[int], others: int, truncate: bool) -> list[int]:
        """The ids, if they leave room for so many other tokens."""
        room = self._context - others
        if len(ids) <= room:
            return ids
        if not truncate or room < 1:
            remedy = "shorten it" if truncate else "shorten it, or set truncate to true"
            raise TooLongError(len(ids) + others, self._context, remedy)
        return ids[:room]


class PairMaker:
    """Joins a query with each of its documents. Truncation cuts the longer of the two first."""

    def __init__(self, maker: InputMaker, query: str, truncate: bool, pause: Pause) -> None:
        self._maker = maker
        self._query = query
        self._truncate = truncate
        self._pause = pause
        self._query_ids = maker._encode(query, pause)
        maker._fitted(self._query_ids, 0, truncate and not maker._prompt)

    def __call__(self, document: str) -> EncoderInput:
        maker = self._maker
        if maker._prompt:
            return self._prompted(document)
        ids = maker._encode(document, self._pause)
        specials = len(maker._beginning + maker._separator + maker._ending)
        query = self._query_ids
        if self._truncate:
            room = max(maker._context - specials, 0)
            half = room // 2 if len(query) <= len(ids) else room - room // 2
            query = query[: max(half, room - len(ids))]
        ids = maker._fitted(ids, specials + len(query), self._truncate)
        first = maker._beginning + query + maker._separator
        return EncoderInput(first + ids + maker._ending, second_text_start=len(first))

    def _prompted(self, document: str) -> EncoderInput:
        """A decoder's prompt. The query and the document never become control tokens."""
        maker = self._maker
        tokenizer = maker._tokenizer
        before, found_query, rest = maker._prompt.partition("{query}")
        between, found_document, after = rest.partition("{document}")
        if not (found_query and found_document and isinstance(tokenizer, Tokenizer)):
            raise ModelError(f"{maker._source} has a rerank template without its two texts")
        # The template's last line before the query is tokenized with it, since the two may merge.
        opening, newline, line = before.rpartition("\n")
        head = tokenizer.encode(opening + newline)
        tail = tokenizer.encode(after)
        text = line + self._query + between + document
        ids = tokenizer.encode(text, parse_special=False, limit=maker._context, pause=self._pause)
        return EncoderInput(head + maker._fitted(ids, len(head + tail), self._truncate) + tail)
