"""WordPiece and Unigram, which encoders use. The `tokenizers` library does the work."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tokenizers

from stretto.base.errors import InputError, ModelError
from stretto.base.pacing import Pause, never_pause
from stretto.formats.constants import TokenType
from stretto.formats.metadata import Metadata
from stretto.text.tokenizer import NO_LIMIT, Tokenizer, checked_ids
from stretto.text.unicode import well_formed
from stretto.text.vocabulary import SPACE

WORDPIECE = "bert"  # GGUF's names of the two kinds
UNIGRAM = "t5"
CONTINUATION = "##"
LONGEST_WORD = 100  # WordPiece's usual limit, beyond which a word is unknown
_LITERAL_KINDS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# The library holds the GIL, so it gets a long text in windows of about this many characters.
_WINDOW = 4096
# A window ends before a space, where no token can continue. A longer run without one is cut.
_LONGEST_WINDOW = 1 << 16


def open_tokenizer(metadata: Metadata) -> "Tokenizer | PieceTokenizer":
    """The tokenizer of any model, of the kind that its metadata names."""
    if metadata.text("tokenizer.ggml.model") in (WORDPIECE, UNIGRAM):
        return PieceTokenizer(metadata)
    return Tokenizer(metadata)


class PieceTokenizer:
    """A WordPiece or Unigram tokenizer, with the `encode` and `decode` of `Tokenizer`."""

    def __init__(self, metadata: Metadata) -> None:
        self._source = metadata.source
        self._keys = metadata.under("tokenizer.ggml")
        self._extra = metadata.under("stretto.tokenizer")
        tokens = self._keys.items("tokens", str)
        kinds = self._keys.items("token_type", int, [1] * len(tokens))
        if not tokens or len(kinds) != len(tokens):
            raise self._keys.error("token_type", f"does not cover the {len(tokens)} tokens")
        self.size = len(tokens)
        if self._keys.text("model") == WORDPIECE:
            tokens = list(map(_wordpiece_spelling, tokens, kinds))
            pipeline = self._wordpiece(tokens)
            self.beginning = [self._id("cls", "bos")]
            self.ending = [self._id("seperator", "eos")]  # GGUF spells it so.
        else:
            pipeline = self._unigram(tokens)
            self.beginning = [self._id("bos")]
            self.ending = [self._id("eos")]
        self._tokens = tokens
        pipeline |= {"version": "1.0", "added_tokens": self._literal_tokens(tokens, kinds)}
        # The library's versions agree on tokenizer.json, though not on their classes.
        with self._library_errors():
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
            self._library = loaded.compile() if hasattr(loaded, "compile") else loaded

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        """The library may also panic, which raises what is only a BaseException."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise ModelError(f"{self._source} has a damaged tokenizer: {error}") from error

    def _id(self, *roles: str) -> int:
        """The id of the first of these special tokens that the file names."""
        keys = [f"{role}_token_id" for role in roles]
        key = next((key for key in keys if key in self._keys), keys[0])
        return self._keys.integer(key, least=0, most=self.size - 1)

    def _wordpiece(self, tokens: list[str]) -> dict[str, Any]:
        lowercase = self._keys.flag("normalizer.lowercase", True)
        return {
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": self._extra.flag("splits_han", True),
                "strip_accents": self._keys.flag("normalizer.strip_accents", lowercase),
                "lowercase": lowercase,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece",
                "vocab": dict(zip(tokens, range(self.size), strict=True)),
                "unk_token": tokens[self._id("unknown")],
                "continuing_subword_prefix": CONTINUATION,
                "max_input_chars_per_word": LONGEST_WORD,
            },
            "decoder": {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True},
        }

    def _unigram(self, tokens: list[str]) -> dict[str, Any]:
        keys = self._keys
        scores = keys.numbers("scores")
        if len(scores) != self.size:
            raise keys.error("scores", f"does not cover the {self.size} tokens")
        if not keys.flag("add_space_prefix", True):
            raise keys.error("add_space_prefix", "is false; Stretto's Unigram always adds one")
        steps: list[dict[str, Any]] = []
        if charsmap := keys.items("precompiled_charsmap", int, []):
            encoded = base64.b64encode(bytes(byte % 256 for byte in charsmap)).decode()
            steps.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        if keys.flag("normalizer.lowercase", False):
            steps.append({"type": "Lowercase"})
        marks: dict[str, Any] = {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": "always",
        }
        splits: dict[str, Any] = marks | {"split": True}
        if self._extra.flag("keeps_last_space", False):
            steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        elif keys.flag("remove_extra_whitespaces", False):
            splits = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, splits]}
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": splits,
            "model": {
                "type": "Unigram",
                "vocab": list(zip(tokens, map(float, scores), strict=True)),
                "unk_id": self._id("unknown"),
                "byte_fallback": False,
            },
            "decoder": marks | {"split": True},
        }

    def _literal_tokens(self, tokens: list[str], kinds: list[int]) -> list[dict[str, Any]]:
        lstrip = set(self._extra.items("lstrip_token_ids", int, []))
        rstrip = set(self._extra.items("rstrip_token_ids", int, []))
        return [
            {
                "id": number,
                "content": token,
                "single_word": False,
                "lstrip": number in lstrip,
                "rstrip": number in rstrip,
                "normalized": kind == TokenType.USER_DEFINED,
                "special": kind != TokenType.USER_DEFINED,
            }
            for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
            if kind in _LITERAL_KINDS and token
        ]

    def encode(
        self,
        text: str,
        add_special: bool = False,
        *,
        parse_special: bool = True,
        limit: int = NO_LIMIT,
        pause: Pause = never_pause,
    ) -> list[int]:
        """Special tokens in `text` are recognised. It stops once it has more ids than `limit`."""
        if not isinstance(text, str):
            raise InputError(f"text must be a string, not {type(text).__name__}", "prompt")
        if not parse_special:
            raise InputError("this tokenizer always recognises its special tokens", "parse_special")
        pause()
        ids: list[int] = []
        start = 0
        while start < len(text) and len(ids) <= limit:
            end = _window_end(text, start)
            with self._library_errors():
                ids += self._library.encode(well_formed(text[start:end])).ids
            start = end
            pause()
        return self.beginning + ids + self.ending if add_special else ids

    def bytes_of(self, token: int) -> bytes:
        """The token as its vocabulary spells it, with any mark of a word's start or middle."""
        return self._tokens[token].encode(errors="replace")

    def decode(self, ids: Iterable[int], *, pause: Pause = never_pause) -> str:
        """The normalised text of `ids`, special tokens included."""
        checked = checked_ids(ids, self.size, "tokens")
        return str(self._library.decode(checked, skip_special_tokens=False))


def _window_end(text: str, start: int) -> int:
    """A window ends before a run of white space, so that the run stays in one piece."""
    furthest = start + _LONGEST_WINDOW
    space = text.find(" ", start + _WINDOW, furthest)
    if space < 0:
        return furthest
    return start + (len(text[start:space].rstrip()) or space - start)


def _wordpiece_spelling(token: str, kind: int) -> str:
    """GGUF marks the start of a word as SentencePiece does, and WordPiece marks all the rest."""
    if token.startswith(SPACE):
        return token[1:]
    is_bracketed = token.startswith("[") and token.endswith("]")  # as older files leave [UNK]
    return token if kind in _LITERAL_KINDS or is_bracketed else CONTINUATION + token
