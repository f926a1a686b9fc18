"""How byte-level vocabularies cut text into words, by the names that GGUF files give them."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, DIGITS, THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
LINES = r"(?:\r?\n)+(?:[^\r\n]|\r(?!\n))*"  # each with the line breaks before it


def _by_letters(number: str, letter: str = r"\p{L}", other: str = r"[^\s\p{L}\p{N}]") -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{other}+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    """The patterns that cut text into words, and the defaults that come with their name."""

    splits: tuple[str, ...]  # each pattern cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, without merging
    adds_bos: bool = False  # unless the file says otherwise


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat": PreTokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_by_letters(THREE_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_by_letters(THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer((_by_letters(DIGIT),)),
    "laguna": PreTokenizer((LINES, _by_letters(DIGIT))),
    "qwen35": PreTokenizer((_by_letters(DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]"),)),
    "tekken pixtral": PreTokenizer((_by_case(DIGIT),), True, True),
    "gpt-4o llama4": PreTokenizer((_by_case(THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, "[0-9][0-9][0-9]")),
    "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            "[\r\n]",
            r"\s?(?:(?![\u10d0-\u10ff\U0001d400-\U0001d7ff])[\p{Lu}\p{Ll}\p{Lt}])+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"(?<!\s)\s+$",
            _IDEOGRAPHS,
            DIGITS,
        )
    ),
    "deepseek-v3 joyai-llm": PreTokenizer(
        (
            THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
            "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
            "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        )
    ),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
