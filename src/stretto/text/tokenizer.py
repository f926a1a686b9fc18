"""Between text and token ids."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from numbers import Integral
from typing import Any

from stretto.base.errors import InputError
from stretto.base.pacing import Pause, never_pause
from stretto.formats.metadata import Metadata
from stretto.text.encoder import Encoder, pre_tokenizer
from stretto.text.escaping import is_escaped, unescape
from stretto.text.literals import Literals
from stretto.text.unicode import well_formed
from stretto.text.vocabulary import Vocabulary

NO_LIMIT = sys.maxsize
_IDS_BETWEEN_PAUSES = 4096


def checked_ids(tokens: Iterable[Any], size: int, field: str) -> list[int]:
    """The tokens as a list of ints, if each is an id below `size`."""
    ids = list(tokens)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < size:
        return ids
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= token < size:  # type: ignore[operator]
            message = f"{field}: {token!r:.40} is not a token id from 0 to {size - 1}"
            raise InputError(message, field)
    return [int(token) for token in ids]


class Tokenizer:
    """A model's tokenizer. Encoding takes linear time, and memory for the text and its ids.

    A method that takes a `limit` stops as soon as it has more ids than that, so a longer result
    is only the start of the text's ids.
    """

    def __init__(self, metadata: Metadata, size: int = 0) -> None:
        """`size` is the model's count of logits, where that exceeds the vocabulary's."""
        vocabulary = Vocabulary(metadata)
        self.vocabulary = vocabulary
        self.size = max(size, len(vocabulary.tokens))
        self.bytes_of = cache(vocabulary.bytes_of)
        adds_bos = vocabulary.meta.flag("add_bos_token", pre_tokenizer(vocabulary).adds_bos)
        # Gemma 4 needs a BOS, though its files may deny that.
        self._bos = vocabulary.bos if adds_bos or vocabulary.model == "gemma4" else None
        adds_eos = vocabulary.meta.flag("add_eos_token", False)
        # What follows a text that is complete, such as one to embed.
        self.ending = [vocabulary.eos] if adds_eos and vocabulary.eos is not None else []
        self._encoder = Encoder(vocabulary)
        literal = vocabulary.literal_tokens
        self._literals = Literals(vocabulary, literal)
        self._controls = Literals(vocabulary, filter(vocabulary.is_control, literal))
        self._visible = Literals(vocabulary, [t for t in literal if not vocabulary.is_control(t)])
        self._ordinary = Literals(vocabulary, [t for t in literal if t not in vocabulary.reserved])

    def encode(
        self,
        text: str,
        add_special: bool = False,
        *,
        parse_special: bool = True,
        limit: int = NO_LIMIT,
        pause: Pause = never_pause,
    ) -> list[int]:
        """Special tokens in `text` are recognised. `add_special` adds what the model expects."""
        literals = self._literals if parse_special else self._visible
        ids = self._encode(text, literals, limit, pause)
        return self._with_bos(ids) + self.ending if add_special else ids

    def encode_prompt(
        self, text: str, *, limit: int = NO_LIMIT, pause: Pause = never_pause
    ) -> list[int]:
        """Ids to be continued: with exactly one BOS if the model wants it, and no EOS."""
        return self._with_bos(self._encode(text, self._literals, limit, pause))

    def encode_continuation(
        self,
        text: str,
        *,
        controls: bool = True,
        limit: int = NO_LIMIT,
        pause: Pause = never_pause,
    ) -> list[int]:
        """Ids that spell exactly `text` in the middle of an answer, with no space added."""
        literals = self._literals if controls else self._visible
        return self._encode(text, literals, limit, pause, is_exact=True)

    def controls_in(self, texts: Iterable[str]) -> frozenset[int]:
        """The control tokens that these texts spell."""
        parts = (part for text in texts for part in self.split_at_controls(text))
        return frozenset(part for part in parts if isinstance(part, int))

    def split_at_controls(self, text: str) -> list[str | int]:
        """The ids of the control tokens in `text`, and the text around them."""
        return list(self._controls.split(text))

    def decode(self, ids: Iterable[int], *, pause: Pause = never_pause) -> str:
        """The text of `ids`, special tokens included."""
        data = bytearray()
        starts_text = True  # where encoding adds a space
        for number, token in enumerate(checked_ids(ids, self.size, "tokens")):
            piece = self.bytes_of(token)
            if starts_text and self.vocabulary.adds_space:
                piece = piece.removeprefix(b" ")
            data += piece
            starts_text = self.vocabulary.is_control(token)
            if number % _IDS_BETWEEN_PAUSES == 0:
                pause()
        return data.decode(errors="replace")

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self._bos is None or ids[:1] == [self._bos]:
            return ids
        return [self._bos, *self.vocabulary.after_bos, *ids]

    def _encode(
        self, text: str, literals: Literals, limit: int, pause: Pause, *, is_exact: bool = False
    ) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"text must be a string, not {type(text).__name__}", "prompt")
        ids: list[int] = []
        for part in self._split(well_formed(text), literals, pause):
            if isinstance(part, int):
                ids.append(part)
            elif part and is_exact:
                self._encoder.extend(ids, self._encoder.spaced(part), limit, pause)
            elif part:
                normalised = self._encoder.normalised(part, pause, is_first=not ids)
                self._encoder.extend(ids, normalised, limit, pause)
            if len(ids) > limit:
                break
        return ids

    def _split(self, text: str, literals: Literals, pause: Pause) -> Iterator[str | int]:
        """Cut the text at literal tokens. What was escaped in a chat stays text."""
        for part in literals.split(text, pause):
            if isinstance(part, str) and is_escaped(part):
                yield from self._ordinary.split(unescape(part), pause)
            else:
                yield part
