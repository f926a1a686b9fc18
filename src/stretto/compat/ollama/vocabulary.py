"""What differs in the vocabularies of Ollama's files."""

import re
from typing import Any

from stretto.compat.ollama.edits import Edits
from stretto.formats.constants import TokenType
from stretto.text.vocabulary import BYTE_TOKEN, SPACE

_PREFIX = "tokenizer.ggml."
_PADDING = re.compile(r"\[PAD\d+\]")
# Ollama's converter knows few pre-tokenizers. It calls each of the others "default", and its engine
# chose by the architecture.
_PRE_OF_ARCHITECTURE = {
    "command-r": "command-r",
    "gpt-oss": "gpt-4o",
    "laguna": "laguna",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "llama4": "llama4",
    "mistral3": "tekken",
    "olmo2": "dbrx",
    "qwen2": "qwen2",
    "qwen2vl": "qwen2",
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "qwen3next": "qwen2",
    "qwen3vl": "qwen2",
    "qwen3vlmoe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}
# Several vocabularies share an architecture such as "llama". These tokens tell them apart.
_PRE_OF_MARKERS = {
    ("<|start_header_id|>", "<|eot_id|>"): "llama-bpe",
    ("[INST]", "[/INST]"): "tekken",
    ("<|start|>", "<|channel|>", "<|return|>"): "gpt-4o",
    ("[gMASK]", "<|observation|>"): "glm4",
}
# For these the converter writes the name of a relative, whose words or BOS differ.
_MISNAMED = {("qwen3next", "qwen35"), ("olmo2", "llama-bpe"), ("lfm2", "llama-bpe")}
_FORM_OF_ARCHITECTURE = {
    "gemma4": "gemma4",
    "glm4moelite": "glm-4.7",
    "gptoss": "gpt-oss",
    "nemotron_h_moe": "nemotron-3",
    "nemotron_h_omni": "nemotron-3",
    "qwen35": "qwen3.5",
    "qwen35moe": "qwen3.5",
}


def translate(edits: Edits) -> None:
    values = edits.values
    is_own_conversion = any(key.startswith("stretto.tokenizer.") for key in values)
    if f"{_PREFIX}tokens" not in values:
        return
    if edits.architecture.startswith("gemma") and not is_own_conversion:
        _gemma(edits)
    if values.get(f"{_PREFIX}model") == "gpt2" and not is_own_conversion:
        _name_pre_tokenizer(edits)
    if not edits.is_ollamas:
        return
    stops = edits.metadata.items(f"{_PREFIX}eos_token_ids", int, [])
    values.setdefault("stretto.tokenizer.stop_token_ids", stops)
    _mark_padding(edits)
    _name_chat_form(edits)
    _drop_tokens_without_embeddings(edits)


def _tokens(edits: Edits) -> list[str]:
    return edits.metadata.items(f"{_PREFIX}tokens", str)


def _name_pre_tokenizer(edits: Edits) -> None:
    stated = edits.metadata.text(f"{_PREFIX}pre", "")
    is_misnamed = edits.is_ollamas and (edits.architecture, stated) in _MISNAMED
    if stated not in ("", "default") and not is_misnamed:
        return
    tokens = set(_tokens(edits))
    shown = (name for markers, name in _PRE_OF_MARKERS.items() if tokens.issuperset(markers))
    name = _PRE_OF_ARCHITECTURE.get(edits.architecture) or next(shown, "default")
    edits.values[f"{_PREFIX}pre"] = name
    if edits.architecture.startswith("nemotron"):  # It has Tekken's words, but not its BOS.
        edits.values.setdefault(f"{_PREFIX}add_bos_token", False)


def _gemma(edits: Edits) -> None:
    """Gemma's vocabulary is SentencePiece's, whatever the file calls it, and adds no space."""
    values = edits.values
    model = values.get(f"{_PREFIX}model")
    has_merges = bool(values.get(f"{_PREFIX}merges"))
    if model == "llama":
        values.setdefault(f"{_PREFIX}add_space_prefix", False)
        # Read from tokenizer.json, its scores are only the ids, so the merges must decide.
        if has_merges and (edits.is_ollamas or edits.architecture == "gemma4"):
            values[f"{_PREFIX}model"] = "gemma4"
    elif model == "gpt2" and {SPACE, "<0x0A>"} <= set(_tokens(edits)):
        values[f"{_PREFIX}model"] = "gemma4" if has_merges else "llama"
        values.setdefault(f"{_PREFIX}add_space_prefix", False)
    if values.get(f"{_PREFIX}model") != model:
        tokens = _tokens(edits)
        kinds = _kinds(edits)
        for number, token in enumerate(tokens[: len(kinds)]):
            if BYTE_TOKEN.fullmatch(token):
                kinds[number] = int(TokenType.BYTE)


def _name_chat_form(edits: Edits) -> None:
    """For a file without a chat template, name the built-in one that its architecture implies."""
    stated_architecture = edits.file.metadata.text("general.architecture")
    form = _FORM_OF_ARCHITECTURE.get(stated_architecture)
    if stated_architecture == "gemma4" and "per_layer_token_embd.weight" not in edits.tensors:
        form = "gemma4-large"
    if form and not edits.values.get("tokenizer.chat_template"):
        edits.values["tokenizer.chat_template"] = form


def _kinds(edits: Edits) -> list[int]:
    """The tokens' kinds, as a list that may be changed."""
    key = f"{_PREFIX}token_type"
    if key not in edits.values:
        return []
    kinds = list(edits.metadata.items(key, int))
    edits.values[key] = kinds
    return kinds


def _mark_padding(edits: Edits) -> None:
    """The converter fills a vocabulary up with tokens that would be recognised in text."""
    tokens = _tokens(edits)
    kinds = _kinds(edits)
    for number in reversed(range(min(len(tokens), len(kinds)))):
        if not _PADDING.fullmatch(tokens[number]):
            break
        kinds[number] = int(TokenType.UNUSED)


def _drop_tokens_without_embeddings(edits: Edits) -> None:
    """Such tokens stand for an image or a sound, whose embeddings come from an encoder."""
    table = edits.tensors.get("token_embd.weight")
    if table is None:
        return
    for name in ("tokens", "scores", "token_type"):
        listed: Any = edits.values.get(_PREFIX + name)
        if isinstance(listed, list):
            edits.values[_PREFIX + name] = listed[: table.rows]
