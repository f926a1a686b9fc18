"""Fill-in-the-middle prompts, for models that were trained with the markers."""

from collections.abc import Sequence

from stretto.base.errors import InputError
from stretto.base.pacing import Pause, never_pause
from stretto.text.tokenizer import NO_LIMIT, Tokenizer

_SPELLINGS = {
    "pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "rep": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "sep": ("<|file_sep|>", "<file_sep>"),
}


def infill_prompt(
    tokenizer: Tokenizer,
    prefix: str,
    suffix: str,
    files: Sequence[tuple[str, str]],
    limit: int = NO_LIMIT,
    pause: Pause = never_pause,
) -> list[int]:
    """The prompt for the code between `prefix` and `suffix`, cut short once it exceeds `limit`.

    Other files, each a name and a text, come first, since they change least and so stay cached.
    """
    vocabulary = tokenizer.vocabulary
    markers: dict[str, int] = {}
    for name, spellings in _SPELLINGS.items():
        spelled = next((vocabulary.ids[each] for each in spellings if each in vocabulary.ids), None)
        token = vocabulary.special_id(f"fim_{name}", spelled)
        if token is not None:
            markers[name] = token
    if not {"pre", "suf", "mid"} <= markers.keys():
        raise InputError("this model has no fill-in-the-middle tokens", "input_suffix")
    ids = tokenizer.encode_prompt("")

    def add(marker: str, text: str) -> None:
        if marker in markers:
            ids.append(markers[marker])
        room = limit - len(ids)
        ids.extend(tokenizer.encode_continuation(text, controls=False, limit=room, pause=pause))

    if "rep" in markers:
        add("rep", "project\n")
    for name, text in files:
        add("sep", f"{name}\n{text}" if "sep" in markers else f"{text}\n\n")
    if "sep" in markers:
        add("sep", "current\n")
    add("pre", prefix)
    add("suf", suffix)
    add("mid", "")
    return ids
