"""Fill-in-the-middle prompts, for models that were trained with the markers."""

from collections.abc import Sequence

from stretto.base.errors import InputError
from stretto.text.tokenizer import Tokenizer

_SPELLINGS = {
    "pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "rep": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "sep": ("<|file_sep|>", "<file_sep>"),
}


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, files: Sequence[tuple[str, str]]
) -> list[int]:
    """Other files come first, since they change least and so stay cached."""
    vocabulary = tokenizer.vocabulary

    def marker(name: str) -> list[int]:
        spelled = next((vocabulary.ids[s] for s in _SPELLINGS[name] if s in vocabulary.ids), None)
        token = vocabulary.special_id(f"fim_{name}", spelled)
        return [] if token is None else [token]

    def plain(text: str) -> list[int]:
        return tokenizer.encode_continuation(text, controls=False)

    if not all(map(marker, ("pre", "suf", "mid"))):
        raise InputError("this model has no fill-in-the-middle tokens", "input_suffix")
    ids = tokenizer.encode_prompt("") + (marker("rep") and marker("rep") + plain("project\n"))
    for name, text in files:
        ids += marker("sep") + plain(f"{name}\n{text}" if marker("sep") else f"{text}\n\n")
    ids += marker("sep") and marker("sep") + plain("current\n")
    return [*ids, *marker("pre"), *plain(prefix), *marker("suf"), *plain(suffix), *marker("mid")]
