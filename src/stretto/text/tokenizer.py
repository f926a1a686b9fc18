"""Between text and token ids."""

from collections.abc import Iterable
from functools import cache
from numbers import Integral
from typing import Any

from stretto.base.errors import InputError
from stretto.formats.metadata import Metadata
from stretto.text.encoder import Encoder, Literals, pre_tokenizer
from stretto.text.vocabulary import Vocabulary


def checked_ids(tokens: Iterable[Any], size: int, field: str) -> list[int]:
    ids = list(tokens)
    for token in ids:
        is_id = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not (is_id and 0 <= token < size):
            raise InputError(
                f"{field}: {token!r:.40} is not a token id from 0 to {size - 1}", field
            )
    return [int(token) for token in ids]


class Tokenizer:
    def __init__(self, metadata: Metadata, size: int = 0) -> None:
        """`size` is the model's count of logits, where that exceeds the vocabulary's."""
        self.vocabulary = vocabulary = Vocabulary(metadata)
        self.size = max(size, len(vocabulary.tokens))
        self.bytes_of = cache(vocabulary.bytes_of)
        adds_bos = vocabulary.meta.flag("add_bos_token", pre_tokenizer(vocabulary).adds_bos)
        # Gemma 4 needs one, though its files may deny that.
        self._bos = vocabulary.bos if adds_bos or vocabulary.model == "gemma4" else None
        adds_eos = vocabulary.meta.flag("add_eos_token", False)
        self.ending = [vocabulary.eos] if adds_eos and vocabulary.eos is not None else []
        self._encoder, literal = Encoder(vocabulary), vocabulary.literal_tokens
        self._literals = Literals(vocabulary, literal)
        self._controls = Literals(vocabulary, [t for t in literal if vocabulary.is_control(t)])
        self._visible = Literals(vocabulary, [t for t in literal if not vocabulary.is_control(t)])

    def encode(
        self, text: str, add_special: bool = False, *, parse_special: bool = True
    ) -> list[int]:
        """Special tokens in `text` are recognised. `add_special` adds what the model expects."""
        ids = self._encode(text, self._literals if parse_special else self._visible)
        return [*self._with_bos(ids), *self.ending] if add_special else ids

    def encode_prompt(self, text: str) -> list[int]:
        """Ids to be continued: with exactly one BOS if the model wants it, and no EOS."""
        return self._with_bos(self._encode(text, self._literals))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def encode_continuation(self, text: str, *, controls: bool = True) -> list[int]:
        """Ids that spell exactly `text` in the middle of an answer."""
        return self._encoder.encode(
            text, self._literals if controls else self._visible, continues=True
        )

    def controls_in(self, texts: Iterable[str]) -> frozenset[int]:
        parts = (part for text in texts for part in self.split_at_controls(text))
        return frozenset(part for part in parts if isinstance(part, int))

    def split_at_controls(self, text: str) -> list[str | int]:
        return list(self._controls.split(text))

    def _encode(self, text: str, literals: Literals) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"text must be a string, not {type(text).__name__}", "prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at {error.start}", "prompt") from None
        return self._encoder.encode(text, literals)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included."""
        pieces, starts_text = [], True
        for token in checked_ids(ids, self.size, "tokens"):
            piece = self.bytes_of(token)
            added_space = starts_text and self.vocabulary.adds_space
            pieces.append(piece.removeprefix(b" ") if added_space else piece)
            starts_text = self.vocabulary.is_control(token)
        return b"".join(pieces).decode(errors="replace")
