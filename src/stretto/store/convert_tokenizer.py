"""A checkpoint's own tokenizer.json as GGUF metadata."""

import json
from typing import Any

from gguf import TokenType

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.store.checkpoint import Checkpoint
from stretto.text.pretokenizers import DIGIT, DIGITS, GPT2, LINES, PRE_TOKENIZERS
from stretto.text.vocabulary import BYTE_TOKEN, SPACE


def tokenizer_metadata(checkpoint: Checkpoint, config: Metadata, rows: int = 0) -> dict[str, Any]:
    """`rows` is the height of the embedding table, to which the vocabulary is padded or cut."""
    pipeline = checkpoint.json("tokenizer.json", required=True)
    model, added = pipeline.mapping("model"), pipeline.mappings("added_tokens")
    if model.text("type", "BPE") != "BPE" or any(map(model.get, _AFFIXES)):
        raise model.error("type", f"is {model.get('type')}: only plain BPE can be converted")
    vocabulary = model.mapping("vocab")
    ids = {token: vocabulary.integer(token, least=0) for token in vocabulary.values}
    ids |= {token.text("content"): token.integer("id", least=0) for token in added}
    rows = rows or min(max(ids.values(), default=0) + 1, 2 * len(ids))
    ids = {token: n for token, n in ids.items() if n < rows or token in vocabulary.values}
    if max(ids.values(), default=rows) >= rows:
        raise model.error("vocab", f"is empty, or has more tokens than the model's {rows} rows")

    steps = _steps(pipeline, "normalizer") + _steps(pipeline, "pre_tokenizer")
    nfc = any(step.get("type") == "NFC" for step in steps)
    steps = [step for step in steps if step.get("type") != "NFC"]
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    tokens, kinds = [f"[PAD{n}]" for n in range(rows)], [TokenType.UNUSED] * rows
    for token, n in ids.items():
        is_byte = not is_byte_level and BYTE_TOKEN.fullmatch(token)
        tokens[n], kinds[n] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    added = [token for token in added if token.integer("id", least=0) < rows]
    for entry in added:
        kinds[entry.get("id")] = (
            TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED
        )

    for entry in added:
        if not (is_byte_level or entry.get("special")) and not entry.get("content").strip(SPACE):
            # Gemma's runs of spaces. Found in raw text, they would never match; they merge instead.
            kinds[entry.get("id")] = TokenType.NORMAL

    listed: list[Any] = model.get("merges") or []
    merges = [" ".join(map(str, pair)) if isinstance(pair, list) else str(pair) for pair in listed]
    whole_words = model.flag("ignore_merges", False)
    kind = _byte_level(steps, whole_words) if is_byte_level else _pieces(steps, tokens, merges)
    return {
        **kind,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds],
        "tokenizer.ggml.merges": merges,
        "stretto.tokenizer.nfc": nfc,
        "stretto.tokenizer.whole_words": whole_words,
        "stretto.tokenizer.lstrip_token_ids": [t.get("id") for t in added if t.get("lstrip")],
        # Never empty, which GGUF cannot store: without it a model's name would decide.
        "stretto.tokenizer.rstrip_token_ids": [t.get("id") for t in added if t.get("rstrip")]
        or [-1],
        **_special_tokens(checkpoint, config, pipeline, ids),
        "tokenizer.chat_template": _chat_template(checkpoint),
    }


_AFFIXES = ("continuing_subword_prefix", "end_of_word_suffix")


def _steps(parent: Metadata, key: str) -> list[Metadata]:
    def flatten(step: Metadata) -> list[Metadata]:
        if step.get("type") != "Sequence":
            return [step] if step.values else []
        lists = ("normalizers", "pretokenizers", "processors")
        return [each for name in lists for child in step.mappings(name) for each in flatten(child)]

    return flatten(parent.mapping(key))


def _unknown(steps: list[Metadata]) -> ModelError:
    described = json.dumps([step.values for step in steps], ensure_ascii=False)
    return ModelError(f"tokenizer.json has an unknown pre-tokenizer: {described:.400}")


def _byte_level(steps: list[Metadata], whole_words: bool) -> dict[str, Any]:
    splits: list[str | None] = []
    for step in steps:
        match step.values:
            case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
                splits += [GPT2] * step.flag("use_regex", True)
            case {"type": "Digits"}:
                splits.append(DIGIT if step.get("individual_digits") else DIGITS)
            case {"behavior": "MergedWithNext", "pattern": {"Regex": r"(?:\r?\n)+(?!\r?\n)"}}:
                splits.append(LINES)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
                step.get("behavior"),
                bool(step.get("invert")),
            ) in (("Isolated", False), ("Removed", True)):
                is_cased = pattern.startswith("\\s?[A-Za-z\u00b5\u00c0-")
                splits.append(PRE_TOKENIZERS["deepseek-llm"].splits[1] if is_cased else pattern)
            case _:
                raise _unknown(steps)
    if (deepseek := PRE_TOKENIZERS["deepseek-llm"].splits)[:-1] == tuple(splits[:-1]):
        splits[-1] = deepseek[-1] if splits[-1] == DIGIT else splits[-1]  # It merges no digits.
    names = [name for name, known in PRE_TOKENIZERS.items() if known.splits == tuple(splits)]
    if not names:
        raise _unknown(steps)
    name = max(names, key=lambda name: PRE_TOKENIZERS[name].whole_words == whole_words)
    return {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}


def _pieces(steps: list[Metadata], tokens: list[str], merges: list[str]) -> dict[str, Any]:
    """SentencePiece. llama.cpp ranks merges by scores, so each token gets its first merge's."""
    adds_space, replaces, scheme = False, False, ""
    for step in steps:
        match step.values:
            case {"type": "Prepend", "prepend": content} if content == SPACE:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": to} if to == SPACE:
                replaces = True
            case {"type": "Split", "pattern": {"String": " "}} if replaces:
                pass  # No space is left to split at.
            case {"type": "Metaspace", "replacement": to} if to == SPACE and not step.get("split"):
                scheme, replaces = step.text("prepend_scheme", "always"), True
                adds_space = scheme != "never"
            case _:
                raise _unknown(steps)
    if not replaces:
        raise _unknown(steps)
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "tokenizer.ggml.add_space_prefix": adds_space,
        "stretto.tokenizer.metaspace": scheme,
    }


def _special_tokens(
    checkpoint: Checkpoint, config: Metadata, pipeline: Metadata, ids: dict[str, int]
) -> dict[str, Any]:
    settings, valid = checkpoint.json("tokenizer_config.json"), set(ids.values())

    def listed(source: Metadata, name: str) -> list[int]:
        value = source.get(f"{name}_token_id")
        values = value if isinstance(value, list) else [value]
        return [each for each in values if type(each) is int and each in valid]

    found: dict[str, Any] = {}
    for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        for source in (
            settings,
            checkpoint.json("special_tokens_map.json"),
            pipeline.mapping("model"),
        ):
            token = source.get(f"{name}_token")
            if (
                text := str(token.get("content") if isinstance(token, dict) else token)
            ) in ids and token:
                found.setdefault(f"tokenizer.ggml.{key}_token_id", ids[text])
        for token in listed(config, name):
            found.setdefault(f"tokenizer.ggml.{key}_token_id", token)
    templates = [
        s for s in _steps(pipeline, "post_processor") if s.get("type") == "TemplateProcessing"
    ]
    parts = [
        part.mapping("SpecialToken").get("id") for s in templates for part in s.mappings("single")
    ]
    if parts and str(parts[0]) in ids and parts[0]:
        found["tokenizer.ggml.bos_token_id"] = ids[parts[0]]
    adds_bos = bool(parts[0]) if parts else settings.flag("add_bos_token", False)
    stops = listed(config, "eos") + listed(checkpoint.json("generation_config.json"), "eos")
    return found | {
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.ggml.add_eos_token": len(parts) > 1 and bool(parts[-1]),
        "stretto.tokenizer.stop_token_ids": sorted(set(stops)),
    }


def _chat_template(checkpoint: Checkpoint) -> str:
    if text := checkpoint.text("chat_template.jinja"):
        return text
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = checkpoint.json(name)
        if isinstance(source.get("chat_template"), list):
            named = {t.text("name"): t.text("template") for t in source.mappings("chat_template")}
            return named.get("default", "")
        if text := source.text("chat_template", ""):
            return text
    return ""
