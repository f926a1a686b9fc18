"""From text to token ids: literal tokens are cut out, the rest into words, and each is merged."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import regex

from stretto.text.merging import merge, ranking
from stretto.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from stretto.text.vocabulary import LETTER_OF_BYTE, SPACE, Vocabulary

log = logging.getLogger(__name__)

_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 1 << 15, 64


def pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    if not vocabulary.is_byte_level:
        return PreTokenizer((), adds_bos=True)
    name = vocabulary.meta.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise vocabulary.meta.error("pre", f"is {name[:40]!r}, an unknown pre-tokenizer")
    return PRE_TOKENIZERS[name]


class Literals:
    """Finds the tokens that stand in text as they are spelled: leftmost, then longest."""

    def __init__(self, vocabulary: Vocabulary, tokens: list[int]) -> None:
        self._ids = {vocabulary.tokens[token]: token for token in tokens}
        lengths = defaultdict(set)
        for text in self._ids:
            lengths[text[0]].add(len(text))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._starts = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else "(?!)")
        name = vocabulary.metadata.text("general.name", "").lower()
        # Phi-3's markers swallow the white space after them, and only its name says so.
        is_phi3 = vocabulary.model == "llama" and ("phi-3" in name or "phi3" in name)
        plain = ("<unk>", "<s>", "<|endoftext|>")
        swallowing = [token for text, token in self._ids.items() if is_phi3 and text not in plain]
        self._lstrip = set(vocabulary.extra.items("lstrip_token_ids", int, []))
        self._rstrip = set(vocabulary.extra.items("rstrip_token_ids", int, swallowing))

    def split(self, text: str) -> Iterator[str | int]:
        done = at = 0
        while found := self._starts.search(text, at):
            start, at = found.span()
            spellings = (text[start : start + length] for length in self._lengths[found[0]])
            if spelling := next((each for each in spellings if each in self._ids), None):
                token, at = self._ids[spelling], start + len(spelling)
                yield text[done:start].rstrip() if token in self._lstrip else text[done:start]
                yield token
                while token in self._rstrip and text[at : at + 1].isspace():
                    at += 1
                done = at
        yield text[done:]


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        if vocabulary.is_byte_level and "pre" not in vocabulary.meta:
            log.warning(
                "this old file names no pre-tokenizer, so answers may be worse; get a newer one"
            )
        pre, extra = pre_tokenizer(vocabulary), vocabulary.extra
        self._rank, self._whole_words = (
            ranking(vocabulary),
            extra.flag("whole_words", pre.whole_words),
        )
        self._nfc, self._metaspace = extra.flag("nfc", False), extra.text("metaspace", "")
        self._splits = [regex.compile(f"({pattern})") for pattern in pre.splits]
        if not vocabulary.is_byte_level:
            # No merge crosses from a character to a space unless some token holds that pair.
            joined = set(re.findall(f"(?s){SPACE}(?<=(.).)", "\0".join(vocabulary.tokens)))
            self._splits = [regex.compile(f"(?<![{re.escape(''.join(joined))}\0])(?={SPACE})")]
        self._remembered = lru_cache(_REMEMBERED_WORDS)(self._word)

    def encode(self, text: str, literals: Literals, *, continues: bool = False) -> list[int]:
        """If it `continues` other text, it is spelled exactly: nothing is added or normalised."""
        ids: list[int] = []
        for part in literals.split(text):
            if isinstance(part, int):
                ids.append(part)
            elif part:
                words = [
                    self._spaced(part) if continues else self._normalise(part, is_first=not ids)
                ]
                for pattern in self._splits:
                    words = [piece for word in words for piece in pattern.split(word) if piece]
                for word in words:
                    ids += (self._word if len(word) > _LONGEST_REMEMBERED else self._remembered)(
                        word
                    )
        return ids

    def _spaced(self, text: str) -> str:
        return text if self._vocabulary.is_byte_level else text.replace(" ", SPACE)

    def _normalise(self, text: str, *, is_first: bool) -> str:
        text = unicodedata.normalize("NFC", text) if self._nfc else text
        if self._vocabulary.is_byte_level:
            return text
        text = self._spaced(text)
        spared = text.startswith(SPACE) or (self._metaspace == "first" and not is_first)
        return SPACE * (self._vocabulary.adds_space and not (self._metaspace and spared)) + text

    def _word(self, word: str) -> list[int]:
        vocabulary, ids = self._vocabulary, self._vocabulary.ids
        if vocabulary.is_byte_level:
            letters = (LETTER_OF_BYTE[byte] for byte in word.encode())
            word = "".join(letter for letter in letters if letter in ids)
        if self._whole_words and word in ids:
            return [ids[word]]
        tokens: list[int | None] = []
        for part in merge(word, self._rank):
            if part in ids:
                tokens.append(ids[part])
            elif vocabulary.is_byte_level:
                tokens += map(ids.get, part)
            else:
                spelled = [ids.get(f"<0x{byte:02X}>") for byte in part.encode()]
                tokens += [vocabulary.unknown] if None in spelled else spelled
        return [token for token in tokens if token is not None]
