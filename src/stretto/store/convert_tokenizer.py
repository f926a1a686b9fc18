"""A checkpoint's own tokenizer.json as GGUF metadata."""

import json
from itertools import takewhile
from typing import Any

from stretto.base.errors import ModelError
from stretto.formats.constants import TokenType
from stretto.formats.metadata import Metadata
from stretto.store.checkpoint import TIKTOKEN, Checkpoint
from stretto.store.convert_tiktoken import tiktoken_pipeline
from stretto.store.convert_wordpieces import piece_keys, piece_kind
from stretto.text import pretokenizers
from stretto.text.pretokenizers import DIGIT, DIGITS, GPT2, LINES, PRE_TOKENIZERS
from stretto.text.vocabulary import BYTE_TOKEN, SPACE

_AFFIX_KEYS = ("continuing_subword_prefix", "end_of_word_suffix")
_SEQUENCE_KEYS = ("normalizers", "pretokenizers", "processors")
# The special tokens as Hugging Face names them, and as GGUF does.
_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_CASED_LETTERS_PREFIX = "\\s?[A-Za-z\u00b5\u00c0-"  # how DeepSeek's long class of letters begins
# Parts of published patterns, each with the equivalent that `PRE_TOKENIZERS` uses in its place.
_RESPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "'(?i:[sdmt]|ll|ve|re)": pretokenizers.CONTRACTION,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": pretokenizers.CONTRACTION,
    r"]?+\p{L}+|": r"]?\p{L}+|",
    r"]++[\r\n]*|": r"]+[\r\n]*|",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    r"\p{N}{1}|": r"\p{N}|",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]": pretokenizers.UPPER_NOT_HAN,
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]": pretokenizers.LOWER_NOT_HAN,
    r"\d{1,3}(?=(?:\d{3})*\b)": pretokenizers.THOUSANDS_BEFORE_BOUNDARY,
}


def tokenizer_metadata(checkpoint: Checkpoint, config: Metadata, rows: int = 0) -> dict[str, Any]:
    """The GGUF keys of the checkpoint's tokenizer and chat template.

    `rows` is the height of the embedding table, to which the vocabulary is padded or cut.
    """
    if TIKTOKEN in checkpoint.files and "tokenizer.json" not in checkpoint.files:
        pipeline = tiktoken_pipeline(checkpoint)
    else:
        pipeline = checkpoint.json("tokenizer.json", required=True)
    model = pipeline.mapping("model")
    if piece_kind(model):
        steps = _steps(pipeline, "normalizer") + _steps(pipeline, "pre_tokenizer")
        keys = piece_keys(pipeline, steps, rows) | framing_keys(checkpoint)
        return keys | {"tokenizer.chat_template": ""}
    if model.text("type", "BPE") != "BPE" or any(map(model.get, _AFFIX_KEYS)):
        raise model.error(
            "type", f"is {model.get('type')}; Stretto converts plain BPE, WordPiece and Unigram"
        )
    added = pipeline.mappings("added_tokens")
    ids, rows = _token_ids(model, added, rows)
    added = [token for token in added if token.integer("id", least=0) < rows]

    steps = _steps(pipeline, "normalizer") + _steps(pipeline, "pre_tokenizer")
    has_nfc = any(step.get("type") == "NFC" for step in steps)
    steps = [step for step in steps if step.get("type") != "NFC"]
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    tokens = [f"[PAD{token_id}]" for token_id in range(rows)]
    for token, token_id in ids.items():
        tokens[token_id] = token

    listed: list[Any] = model.get("merges") or []
    merges = [" ".join(map(str, pair)) if isinstance(pair, list) else str(pair) for pair in listed]
    whole_words = model.flag("ignore_merges", False)
    if is_byte_level:
        algorithm = _byte_level_keys(steps, whole_words)
    else:
        algorithm = _sentencepiece_keys(steps, tokens, merges)
    lstrip_ids = [token.get("id") for token in added if token.get("lstrip")]
    rstrip_ids = [token.get("id") for token in added if token.get("rstrip")]
    return {
        **algorithm,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": _token_types(ids, added, rows, is_byte_level),
        "tokenizer.ggml.merges": merges,
        "stretto.tokenizer.nfc": has_nfc,
        "stretto.tokenizer.whole_words": whole_words,
        "stretto.tokenizer.lstrip_token_ids": lstrip_ids,
        # An empty list cannot be stored, and without this key the model's name would decide.
        "stretto.tokenizer.rstrip_token_ids": rstrip_ids or [-1],
        **_special_token_keys(checkpoint, config, pipeline, ids),
        "tokenizer.chat_template": _chat_template(checkpoint, "default"),
        **_tool_template_keys(checkpoint),
    }


def _token_ids(model: Metadata, added: list[Metadata], rows: int) -> tuple[dict[str, int], int]:
    """Each token's id, and the size of the vocabulary. Added tokens beyond `rows` are dropped."""
    vocabulary = model.mapping("vocab")
    ids = {token: vocabulary.integer(token, least=0) for token in vocabulary.values}
    ids |= {token.text("content"): token.integer("id", least=0) for token in added}
    # The bound keeps one huge id from making a huge vocabulary.
    rows = rows or min(max(ids.values(), default=0) + 1, 2 * len(ids))
    ids = {token: row for token, row in ids.items() if row < rows or token in vocabulary.values}
    if max(ids.values(), default=rows) >= rows:
        raise model.error("vocab", f"is empty, or has more tokens than the model's {rows} rows")
    return ids, rows


def _token_types(
    ids: dict[str, int], added: list[Metadata], rows: int, is_byte_level: bool
) -> list[int]:
    types = [TokenType.UNUSED] * rows
    for token, token_id in ids.items():
        is_byte = not is_byte_level and BYTE_TOKEN.fullmatch(token)
        types[token_id] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for entry in added:
        if entry.get("special"):
            kind = TokenType.CONTROL
        elif not is_byte_level and not entry.text("content").strip(SPACE):
            # Gemma's runs of spaces would never match in raw text, so they arise by merging.
            kind = TokenType.NORMAL
        else:
            kind = TokenType.USER_DEFINED
        types[entry.get("id")] = kind
    return [int(kind) for kind in types]


def _steps(pipeline: Metadata, stage: str) -> list[Metadata]:
    """The steps of one stage of the tokenizer, with nested sequences flattened."""

    def flatten(step: Metadata) -> list[Metadata]:
        if step.get("type") != "Sequence":
            return [step] if step.values else []
        children = [child for key in _SEQUENCE_KEYS for child in step.mappings(key)]
        return [leaf for child in children for leaf in flatten(child)]

    return flatten(pipeline.mapping(stage))


def _unknown(steps: list[Metadata]) -> ModelError:
    described = json.dumps([step.values for step in steps], ensure_ascii=False)
    return ModelError(f"tokenizer.json has an unknown pre-tokenizer: {described:.400}")


def _keeps_matches_apart(split: Metadata) -> bool:
    """Whether a Split step makes each match of its pattern a piece."""
    behaviour = "Removed" if split.get("invert") else "Isolated"
    return bool(split.get("behavior") == behaviour)


def _respelled(pattern: str) -> str:
    """A published pattern as `PRE_TOKENIZERS` writes it."""
    if pattern.startswith(_CASED_LETTERS_PREFIX):
        return pretokenizers.CASED_LETTERS
    if pattern == r"\s+$":
        return pretokenizers.TRAILING_SPACES
    for published, ours in _RESPELLINGS.items():
        pattern = pattern.replace(published, ours)
    return pattern


def _byte_level_keys(steps: list[Metadata], whole_words: bool) -> dict[str, Any]:
    """Byte-level BPE. GGUF names its pre-tokenizer, so the steps must be those of a known one."""
    deepseek = PRE_TOKENIZERS["deepseek-llm"].splits
    splits: list[str] = []
    for step in steps:
        match step.values:
            case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
                if step.flag("use_regex", True):
                    splits.append(GPT2)
            case {"type": "Digits"}:
                splits.append(DIGIT if step.get("individual_digits") else DIGITS)
            case {"behavior": "MergedWithNext", "pattern": {"Regex": r"(?:\r?\n)+(?!\r?\n)"}}:
                splits.append(LINES)
            case {"type": "Split", "pattern": {"Regex": str(regex)}} if _keeps_matches_apart(step):
                splits.append(_respelled(regex))
            case _:
                raise _unknown(steps)
    if splits == [*deepseek[:-1], DIGIT]:
        splits[-1] = deepseek[-1]  # This is the same, since its vocabulary merges no digits.
    names = [name for name, known in PRE_TOKENIZERS.items() if known.splits == tuple(splits)]
    if not names:
        raise _unknown(steps)
    # llama.cpp goes by the name alone, which should not make it skip merges that the model needs.
    fitting = [name for name in names if whole_words or not PRE_TOKENIZERS[name].whole_words]
    name = (fitting or names)[0]
    return {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}


def _sentencepiece_keys(
    steps: list[Metadata], tokens: list[str], merges: list[str]
) -> dict[str, Any]:
    """SentencePiece. llama.cpp ranks merges by scores, so each token gets its first merge's."""
    adds_space = False
    replaces_spaces = False
    scheme = ""
    for step in steps:
        match step.values:
            case {"type": "Prepend", "prepend": content} if content == SPACE:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": to} if to == SPACE:
                replaces_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if replaces_spaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": to} if to == SPACE and not step.get("split"):
                scheme = step.text("prepend_scheme", "always")
                replaces_spaces = True
                adds_space = scheme != "never"
            case _:
                raise _unknown(steps)
    if not replaces_spaces:
        raise _unknown(steps)
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "tokenizer.ggml.add_space_prefix": adds_space,
        "stretto.tokenizer.metaspace": scheme,
    }


def _special_token_keys(
    checkpoint: Checkpoint, config: Metadata, pipeline: Metadata, ids: dict[str, int]
) -> dict[str, Any]:
    """The ids of the special tokens, and whether a text gets BOS and EOS."""
    settings = checkpoint.json("tokenizer_config.json")
    valid_ids = set(ids.values())

    def ids_in(source: Metadata, name: str) -> list[int]:
        value = source.get(f"{name}_token_id")
        values = value if isinstance(value, list) else [value]
        return [each for each in values if type(each) is int and each in valid_ids]

    # The first file that names a token decides, and config.json comes last.
    sources = (settings, checkpoint.json("special_tokens_map.json"), pipeline.mapping("model"))
    keys: dict[str, Any] = {}
    for name, gguf_name in _SPECIAL_TOKENS.items():
        texts = [_token_text(source.get(f"{name}_token")) for source in sources]
        found = [ids[text] for text in texts if text and text in ids] + ids_in(config, name)
        if found:
            keys[f"tokenizer.ggml.{gguf_name}_token_id"] = found[0]

    # The post-processor's template for one text: its special tokens, and None for the text.
    template = [
        part.mapping("SpecialToken").get("id")
        for step in _steps(pipeline, "post_processor")
        if step.get("type") == "TemplateProcessing"
        for part in step.mappings("single")
    ]
    if template and template[0] and str(template[0]) in ids:
        keys["tokenizer.ggml.bos_token_id"] = ids[str(template[0])]
        after_bos = map(str, takewhile(bool, template[1:]))
        keys["stretto.tokenizer.after_bos_token_ids"] = [ids[t] for t in after_bos if t in ids]
    adds_bos = bool(template[0]) if template else settings.flag("add_bos_token", False)
    stop_ids = ids_in(config, "eos") + ids_in(checkpoint.json("generation_config.json"), "eos")
    if len(template) > 1 and str(template[-1]) in ids:
        # Qwen3-Embedding ends a text with another token than its EOS, and pools just that token.
        eos_key = "tokenizer.ggml.eos_token_id"
        ending = ids[str(template[-1])]
        if keys.get(eos_key, ending) != ending:
            stop_ids.append(keys[eos_key])
        keys[eos_key] = ending
    return keys | {
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.ggml.add_eos_token": len(template) > 1 and bool(template[-1]),
        "stretto.tokenizer.stop_token_ids": sorted(set(stop_ids)),
    }


def framing_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The special tokens that an encoder's post-processor puts around a text, and in a pair."""
    pipeline = checkpoint.json("tokenizer.json", required=True)
    ids = {token.text("content"): token.get("id") for token in pipeline.mappings("added_tokens")}
    for step in _steps(pipeline, "post_processor"):
        if step.get("type") in ("BertProcessing", "RobertaProcessing"):
            first, last = (str(next(iter(step.get(key) or ""), "")) for key in ("cls", "sep"))
            doubles_separator = step.get("type") == "RobertaProcessing"
        elif step.get("type") == "TemplateProcessing":
            single, pair = (
                [part.mapping("SpecialToken").text("id", "") for part in step.mappings(key)]
                for key in ("single", "pair")
            )
            if len(single) != 3 or single[1]:
                continue
            first, _, last = single
            doubles_separator = pair[2:4] == [last, last]
        else:
            continue
        if first in ids and last in ids:
            return {
                "tokenizer.ggml.bos_token_id": ids[first],
                "tokenizer.ggml.eos_token_id": ids[last],
                "tokenizer.ggml.seperator_token_id": ids[last],  # GGUF spells it so.
                "tokenizer.ggml.add_bos_token": True,
                "tokenizer.ggml.add_eos_token": True,
                "tokenizer.ggml.add_sep_token": doubles_separator,
            }
    if piece_kind(pipeline.mapping("model")):
        raise pipeline.error("post_processor", "should put one token on each side of a text")
    return {}


def _token_text(token: object) -> str:
    """A special token is given as its text, or as an object with that text and some flags."""
    return str((token.get("content") if isinstance(token, dict) else token) or "")


def _tool_template_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """The separate template for conversations with tools, which few checkpoints have."""
    template = _chat_template(checkpoint, "tool_use")
    return {"tokenizer.chat_template.tool_use": template} if template else {}


def _chat_template(checkpoint: Checkpoint, wanted: str) -> str:
    """The checkpoint's chat template of this name, or "" if it has none."""
    is_default = wanted == "default"
    if is_default and (text := checkpoint.text("chat_template.jinja")):
        return text
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = checkpoint.json(name)
        if isinstance(source.get("chat_template"), list):
            entries = source.mappings("chat_template")
            named = {entry.text("name"): entry.text("template") for entry in entries}
            return named.get(wanted, "")
        if is_default and (text := source.text("chat_template", "")):
            return text
    return ""
