"""From text to token ids: the text is cut into words, and the symbols of each word are merged."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

import regex

from stretto.base.pacing import Pause
from stretto.text.merging import WINDOW, merge, merge_in_windows, ranking
from stretto.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from stretto.text.unicode import nfc
from stretto.text.vocabulary import LETTER_OF_BYTE, SPACE, Vocabulary

log = logging.getLogger(__name__)

# The ids of short words are cached. Longer words seldom come twice.
_CACHED_WORDS = 1 << 15
_LONGEST_CACHED = 64
_WORDS_BETWEEN_PAUSES = 128
_compiled = lru_cache(regex.compile)


def pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    """The rules by which this vocabulary cuts text into words."""
    if not vocabulary.is_byte_level:
        return PreTokenizer((), adds_bos=True)
    name = vocabulary.meta.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.meta.error("pre", f"is {name[:40]!r}, an unknown pre-tokenizer")
    return PRE_TOKENIZERS[name]


def _cut(pattern: regex.Pattern[str], pieces: Iterable[str]) -> Iterator[str]:
    """Each match of the pattern and each gap between matches, lazily and without empty ones."""
    for piece in pieces:
        done = 0
        for found in pattern.finditer(piece):
            start, end = found.span()
            if start > done:
                yield piece[done:start]
            if end > start:
                yield found[0]
            done = end
        if done < len(piece):
            yield piece[done:]


def split_words(splits: Iterable[str], text: str) -> Iterator[str]:
    """The words of a text, lazily. Each pattern cuts the pieces that the one before it left."""
    words = iter([text])
    for pattern in splits:
        words = _cut(_compiled(pattern), words)
    return words


class Encoder:
    """Encodes plain text. It never yields a control token, whatever the text spells."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.is_byte_level and "pre" not in vocabulary.meta:
            log.warning(
                "this old file names no pre-tokenizer, so answers may be worse; get a newer one"
            )
        rules = pre_tokenizer(vocabulary)
        self._vocabulary = vocabulary
        self._rank = ranking(vocabulary)
        self._whole_words = vocabulary.extra.flag("whole_words", rules.whole_words)
        self._nfc = vocabulary.extra.flag("nfc", vocabulary.meta.flag("normalizer.nfc", False))
        self._removes = rules.removes
        self._metaspace = vocabulary.extra.text("metaspace", "")
        self._splits = rules.splits
        if not vocabulary.is_byte_level:
            # No merge crosses from a character to a space unless some token holds that pair.
            joined = set(re.findall(f"(?s){SPACE}(?<=(.).)", "\0".join(vocabulary.tokens)))
            self._splits = (f"(?<![{re.escape(''.join(joined))}\0])(?={SPACE})",)
        # The symbol of each byte; a byte that the vocabulary lacks is dropped.
        self._letters = {
            byte: letter if letter in vocabulary.ids else None
            for byte, letter in LETTER_OF_BYTE.items()
        }
        self._cached_word = lru_cache(_CACHED_WORDS)(self._encode_word)

    def spaced(self, text: str) -> str:
        """The text with its spaces as the vocabulary writes them, and nothing else changed."""
        return text if self._vocabulary.is_byte_level else text.replace(" ", SPACE)

    def normalised(self, text: str, pause: Pause, *, is_first: bool) -> str:
        """The text as the model's tokenizer prepares it. `is_first` says that no token precedes."""
        if self._nfc:
            text = nfc(text, pause)
        if self._removes:
            text = regex.sub(self._removes, "", text)
        text = self.spaced(text)
        is_exempt = text.startswith(SPACE) or (self._metaspace == "first" and not is_first)
        if self._vocabulary.adds_space and not (self._metaspace and is_exempt):
            return SPACE + text
        return text

    def extend(self, ids: list[int], text: str, limit: int, pause: Pause) -> None:
        """Append the ids of a spaced or normalised text, and stop once there are over `limit`."""
        for number, word in enumerate(split_words(self._splits, text)):
            if len(word) <= _LONGEST_CACHED:
                ids += self._cached_word(word)
                if number % _WORDS_BETWEEN_PAUSES == 0:
                    pause()
            elif len(word) <= WINDOW:
                ids += self._encode_word(word)
                pause()
            else:
                self._extend_by_long_word(ids, word, limit, pause)
            if len(ids) > limit:
                return

    def _symbols(self, word: str) -> str:
        if self._vocabulary.is_byte_level:
            return word.encode().decode("latin-1").translate(self._letters)
        return word

    def _encode_word(self, word: str) -> list[int]:
        symbols = self._symbols(word)
        if self._whole_words and symbols in self._vocabulary.ids:
            return self._encode_part(symbols)
        return list(chain.from_iterable(map(self._encode_part, merge(symbols, self._rank))))

    def _extend_by_long_word(self, ids: list[int], word: str, limit: int, pause: Pause) -> None:
        pieces = []
        for start in range(0, len(word), WINDOW):
            pieces.append(self._symbols(word[start : start + WINDOW]))
            pause()
        counts: list[int] = []  # of the ids of each part so far
        for taken_back, parts in merge_in_windows("".join(pieces), self._rank):
            for _ in range(taken_back):
                del ids[len(ids) - counts.pop() :]
            for part in parts:
                tokens = self._encode_part(part)
                ids += tokens
                counts.append(len(tokens))
            if len(ids) > limit + WINDOW:  # Ids within a window of the end may yet be taken back.
                return
            pause()

    def _encode_part(self, part: str) -> list[int]:
        """A merged part's token, or else the tokens of its bytes."""
        vocabulary = self._vocabulary
        token = vocabulary.ids.get(part)
        if token is not None and token not in vocabulary.reserved:
            return [token]
        if vocabulary.is_byte_level:
            return [vocabulary.ids[letter] for letter in part]
        names = [f"<0x{byte:02X}>" for byte in part.encode()]
        if all(name in vocabulary.ids for name in names):
            return [vocabulary.ids[name] for name in names]
        return [] if vocabulary.unknown is None else [vocabulary.unknown]
