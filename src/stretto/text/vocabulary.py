"""A GGUF file's vocabulary: its tokens, their kinds, and the bytes that each stands for."""

import re
from functools import cached_property

from stretto.formats.constants import TokenType
from stretto.formats.metadata import Metadata

SPACE = "\u2581"  # how SentencePiece writes a space

_ENDS_OF_TURN = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|return|>", "<|call|>"),
    *("<|end|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|EOT|>", "<EOT>"),
    *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<file_sep>", "<repo_name>"),
    *("<fim-pad>", "<reponame>", f"{SPACE}<EOT>", "<end_of_utterance>", "<|ifm|im_end|>"),
    *("<|END_OF_TURN_TOKEN|>", "[e~[", "<|flush|>", "<|calls|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# In GLM, the model ends its turn by opening the next one.
_GLM_ENDS = ("<|user|>", "<|observation|>")
# Tokens that end a turn in one family and mean something else in others. The key is a token by
# which the family's vocabulary is known.
_ENDS_BY_FAMILY = {
    "[gMASK]": _GLM_ENDS,
    "<|im_middle|>": ("[EOS]", "[EOT]"),  # Kimi
    "<|header_start|>": ("<|eom|>",),  # Llama 4
    "<|START_OF_TURN_TOKEN|>": ("<EOS_TOKEN>",),  # Command-R
}
_TURN_MARKER = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>|<start_of_turn>|\[/?(INST|SYSTEM_PROMPT)\]")
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies write each unprintable byte as a letter from U+0100 on.
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}


class Vocabulary:
    """The tokens of a model, as its metadata lists them."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.meta = metadata.under("tokenizer.ggml")
        self.extra = metadata.under("stretto.tokenizer")  # what GGUF's own keys cannot say
        self.model = self.meta.text("model")
        if self.model not in ("gpt2", "llama", "gemma4"):
            raise self.meta.error("model", f"is {self.model[:40]!r}, an unknown kind of tokenizer")
        self.tokens = self.meta.items("tokens", str)
        self.kinds = list(self.meta.items("token_type", int, [1] * len(self.tokens)))
        if not self.tokens or len(self.kinds) != len(self.tokens):
            raise self.meta.error("token_type", f"does not cover the {len(self.tokens)} tokens")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        unwanted = self.meta.items("suppress_tokens", int, [])
        self.suppressed = [token for token in unwanted if 0 <= token < len(self.tokens)]
        has_usual_ids = self.model == "llama" and len(self.tokens) > 2  # SentencePiece's
        self.unknown = self.special_id("unknown", 0 if has_usual_ids else None)
        self.bos = self.special_id("bos", 1 if has_usual_ids else None)
        self.eos = self.special_id("eos", 2 if has_usual_ids else None)
        # What follows a BOS that the tokenizer adds, as GLM's <sop> does.
        self.after_bos = self.extra.items("after_bos_token_ids", int, [])
        if not all(0 <= token < len(self.tokens) for token in self.after_bos):
            raise self.extra.error("after_bos_token_ids", "has an id that is no token's")
        self.stops = self._stops()

    def special_id(self, name: str, default: int | None = None) -> int | None:
        """The id that the file gives for a role such as "bos" or "fim_pre"."""
        key = f"{name}_token_id"
        if self.meta.get(key) in (None, -1, 2**32 - 1):
            return default
        return self.meta.integer(key, least=0, most=len(self.tokens) - 1)

    def _stops(self) -> frozenset[int]:
        """Every token that ends a turn. A file often names only one of them."""
        names = list(_ENDS_OF_TURN)
        for mark, ends in _ENDS_BY_FAMILY.items():
            if mark in self.ids:
                names += ends
        if self.meta.get("pre") == "flint":
            names += _GLM_ENDS
        named = [self.ids[name] for name in names if name in self.ids]
        for token in named:
            self.kinds[token] = TokenType.CONTROL
        if "</s>" in self.ids and self.kinds[self.ids["</s>"]] == TokenType.CONTROL:
            named.append(self.ids["</s>"])
        listed = self.extra.items("stop_token_ids", int, [])
        found = [self.eos, self.special_id("eot"), self.special_id("eom"), *named, *listed]
        stops = {token for token in found if token is not None and 0 <= token < len(self.tokens)}
        # In gpt-oss and Solar Open, <|end|> ends a message but not the turn.
        if "<|return|>" in self.ids or "<|flush|>" in self.ids:
            stops.discard(self.ids.get("<|end|>", -1))
        return frozenset(stops)

    @property
    def is_byte_level(self) -> bool:
        return self.model == "gpt2"

    @cached_property
    def adds_space(self) -> bool:
        return self.model == "llama" and self.meta.flag("add_space_prefix", True)

    @cached_property
    def literal_tokens(self) -> list[int]:
        """The tokens that are recognised in text as they are spelled, before any splitting."""
        literal = {int(TokenType.CONTROL), int(TokenType.USER_DEFINED), int(TokenType.UNKNOWN)}
        found = (n for n, kind in enumerate(self.kinds) if kind in literal)
        return [n for n in found if self.tokens[n] and self.ids[self.tokens[n]] == n]

    @cached_property
    def reserved(self) -> frozenset[int]:
        """The tokens that only a chat template may write, and never a message's text.

        Other literal tokens, such as Gemma's runs of spaces and Qwen's <think>, are words like any
        other. Some files give turn markers their kind, so the spelling counts too.
        """
        return frozenset(
            token
            for token in self.literal_tokens
            if self.kinds[token] != TokenType.USER_DEFINED
            or token in self.stops
            or token == self.bos
            or _TURN_MARKER.fullmatch(self.tokens[token])
        )

    def is_control(self, token: int) -> bool:
        return token < len(self.kinds) and self.kinds[token] == TokenType.CONTROL

    def bytes_of(self, token: int) -> bytes:
        """What the token adds to a text."""
        if token >= len(self.tokens) or self.kinds[token] == TokenType.UNUSED:
            return b""  # An embedding table may have more rows than there are tokens.
        text, kind = self.tokens[token], self.kinds[token]
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN):
            return text.encode()
        if self.is_byte_level:
            return b"".join(
                bytes([_BYTE_OF_LETTER[c]]) if c in _BYTE_OF_LETTER else c.encode() for c in text
            )
        byte = BYTE_TOKEN.fullmatch(text)
        return bytes.fromhex(byte[1]) if byte else text.replace(SPACE, " ").encode()
