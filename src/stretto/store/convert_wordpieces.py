"""A WordPiece or Unigram tokenizer.json as GGUF metadata."""

import base64
import json
from typing import Any

from stretto.base.errors import ModelError
from stretto.formats.constants import TokenType
from stretto.formats.metadata import Metadata
from stretto.text.vocabulary import SPACE
from stretto.text.wordpieces import CONTINUATION, LONGEST_WORD, UNIGRAM, WORDPIECE


def piece_kind(model: Metadata) -> str | None:
    """GGUF's name for a WordPiece or Unigram model. Older files do not state their type."""
    if model.get("type") == "Unigram" or isinstance(model.get("vocab"), list):
        return UNIGRAM
    if model.get("type") == "WordPiece" or "max_input_chars_per_word" in model:
        return WORDPIECE
    return None


def piece_keys(pipeline: Metadata, steps: list[Metadata], rows: int) -> dict[str, Any]:
    """The vocabulary, and the rules of the normaliser's and pre-tokenizer's `steps`."""
    model = pipeline.mapping("model")
    is_wordpiece = piece_kind(model) == WORDPIECE
    if is_wordpiece:
        vocabulary = model.mapping("vocab")
        pieces = {vocabulary.integer(token, least=0): token for token in vocabulary.values}
        unknown = vocabulary.integer(model.text("unk_token"), least=0)
        keys = _wordpiece_rules(model, steps)
    else:
        entries = model.items("vocab", list)
        if not all([*map(type, entry)] in ([str, float], [str, int]) for entry in entries):
            raise model.error("vocab", "should list each token with its score")
        pieces = {number: entry[0] for number, entry in enumerate(entries)}
        unknown = model.integer("unk_id", least=0)
        keys = _unigram_rules(model, steps)
    added = {token.integer("id", least=0): token for token in pipeline.mappings("added_tokens")}
    pieces |= {number: token.text("content") for number, token in added.items()}
    rows = rows or len(pieces)
    if max(pieces, default=rows) >= rows:
        raise model.error("vocab", f"is empty, or has more tokens than the model's {rows} rows")

    tokens = [f"[PAD{number}]" for number in range(rows)]
    kinds = [TokenType.UNUSED] * rows
    for number, piece in pieces.items():
        kinds[number] = TokenType.NORMAL
        if number in added:
            is_special = added[number].get("special")
            kinds[number] = TokenType.CONTROL if is_special else TokenType.USER_DEFINED
        if is_wordpiece and kinds[number] != TokenType.CONTROL:
            continues = piece.startswith(CONTINUATION)
            piece = piece.removeprefix(CONTINUATION) if continues else SPACE + piece
        tokens[number] = piece
    if not is_wordpiece:
        # The rows that pad the table are no tokens. Unigram derives the unknown token's score from
        # the lowest one, so they must not lower that.
        scores = [float(entry[1]) for entry in entries]
        keys["tokenizer.ggml.scores"] = scores + [min(scores)] * (rows - len(scores))
    return keys | {
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.unknown_token_id": unknown,
        "stretto.tokenizer.lstrip_token_ids": [n for n in added if added[n].get("lstrip")],
        "stretto.tokenizer.rstrip_token_ids": [n for n in added if added[n].get("rstrip")],
    }


def _unknown(step: Metadata) -> ModelError:
    described = json.dumps(step.values, ensure_ascii=False)
    return ModelError(f"tokenizer.json has a step that Stretto does not know: {described:.200}")


def _wordpiece_rules(model: Metadata, steps: list[Metadata]) -> dict[str, Any]:
    if model.text("continuing_subword_prefix", CONTINUATION) != CONTINUATION:
        raise model.error("continuing_subword_prefix", f"should be {CONTINUATION}")
    if model.integer("max_input_chars_per_word", LONGEST_WORD) != LONGEST_WORD:
        raise model.error("max_input_chars_per_word", f"should be {LONGEST_WORD}")
    if [step.get("type") for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise model.error("type", "is WordPiece, which needs BERT's normaliser and pre-tokenizer")
    normaliser = steps[0]
    if not normaliser.flag("clean_text", True):
        raise _unknown(normaliser)
    lowercase = normaliser.flag("lowercase", True)
    return {
        "tokenizer.ggml.model": WORDPIECE,
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": normaliser.flag("strip_accents", lowercase),
        "stretto.tokenizer.splits_han": normaliser.flag("handle_chinese_chars", True),
    }


def _unigram_rules(model: Metadata, steps: list[Metadata]) -> dict[str, Any]:
    if model.get("byte_fallback"):
        raise model.error("byte_fallback", "is true, which Stretto's Unigram lacks")
    keys: dict[str, Any] = {"tokenizer.ggml.model": UNIGRAM}
    merges_spaces = False
    drops_last_space = False
    for step in steps:
        match step.values:
            case {"type": "Precompiled", "precompiled_charsmap": str(text)}:
                try:
                    keys["tokenizer.ggml.precompiled_charsmap"] = base64.b64decode(text)
                except ValueError:
                    raise step.error("precompiled_charsmap", "is not Base64") from None
            case {"type": "Lowercase"}:
                keys["tokenizer.ggml.normalizer.lowercase"] = True
            case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "\u2581"}:
                merges_spaces = True
            case {"type": "Strip", "strip_right": True}:
                drops_last_space = True
            case {"type": "WhitespaceSplit"}:
                merges_spaces = drops_last_space = True
            case {"type": "Metaspace", "replacement": "\u2581"} if _marks_every_word(step):
                keys["tokenizer.ggml.add_space_prefix"] = True
            case _:
                raise _unknown(step)
    if "tokenizer.ggml.add_space_prefix" not in keys or (drops_last_space and not merges_spaces):
        raise model.error("type", "is Unigram, with a treatment of spaces that Stretto lacks")
    return keys | {
        "tokenizer.ggml.remove_extra_whitespaces": merges_spaces,
        "stretto.tokenizer.keeps_last_space": merges_spaces and not drops_last_space,
    }


def _marks_every_word(metaspace: Metadata) -> bool:
    is_always = metaspace.text("prepend_scheme", "always") == "always"
    return is_always and metaspace.flag("add_prefix_space", True) and metaspace.flag("split", True)
