"""How byte-level vocabularies cut text into words, by the names that GGUF files give them.

Where llama.cpp only approximates a model's own pattern, the pattern here is the model's. Each
must take linear time and little memory on a long run of one character. The `regex` module keeps
a backtracking entry for each repeat of a group, so long runs are matched by character classes.
"""

from dataclasses import dataclass

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or sign that may begin a word
_SIGN = r"[^\s\p{L}\p{N}]"
_SIGNS = rf" ?{_SIGN}+[\r\n]*"
_SIGNS_AND_SLASHES = rf" ?{_SIGN}+[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The same two classes without Han, written by what they leave out.
UPPER_NOT_HAN = r"[^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}]"
LOWER_NOT_HAN = r"[^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}]"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_UNTIL_PUNCTUATION = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# A word after one ASCII sign, or after a space, as DeepSeek-V3 has it.
_MARKED_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
)
_DEEPSEEK_V3 = rf"{_MARKED_WORDS}|{_SYMBOLS}[\r\n]*|{_SPACES}"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
DIGITS = r"\p{N}+"
THREE_DIGITS = r"\p{N}{1,3}"
LINES = r"(?<![\r\n])(?=\r?\n)|(?<=\r)(?=\r\n)"  # the place before each run of line breaks
TRAILING_SPACES = r"(?<!\s)\s+$"
CASED_LETTERS = r"\s?[^\P{LC}\u10d0-\u10ff\U0001d400-\U0001d7ff]+"


def _rest_in_threes(digit: str) -> str:
    """The rest of a number, if it is whole groups of three digits. Long strides save memory."""
    return f"(?:{digit}{{999}})*+(?:{digit}{{3}})*+(?!{digit})"


def _thousands(digit: str, end: str = "") -> str:
    """Groups of three digits, counted from the right, in a number that `end` follows.

    Only a number's first group looks ahead to its end. Each later one continues the last match.
    """
    first = f"(?<!{digit}){digit}{{1,3}}(?={_rest_in_threes(digit)}{end})"
    return rf"{first}|\G(?<={digit}){digit}{{3}}"


# A word boundary as Oniguruma has it, which is the engine that reads tokenizer.json.
_BOUNDARY = r"(?![\p{Alphabetic}\p{M}\p{Pc}\xb2\xb3\xb9\xbc-\xbe])"
THOUSANDS_BEFORE_BOUNDARY = _thousands(r"\d", end=_BOUNDARY)
# In a run of numerals, all that precedes the next group of three decimal digits.
_UP_TO_THOUSANDS = r"\G(?:(?<!^)\d{3}(?=\d)|\p{N}+?(?=\d{3}" + _rest_in_threes(r"\d") + "))"


def _by_letters(
    number: str, word: str = r"\p{L}+", signs: str = _SIGNS, spaces: str = _SPACES
) -> str:
    """GPT-4's pattern, in which a word is a run of letters and a contraction stands alone."""
    return f"{CONTRACTION}|{_LEAD}{word}|{number}|{signs}|{spaces}"


def _cased_words(ending: str = f"{CONTRACTION}?", upper: str = _UPPER, lower: str = _LOWER) -> str:
    """Words that end where a capital follows a small letter."""
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(number: str, ending: str = f"{CONTRACTION}?") -> str:
    """GPT-4o's pattern."""
    return f"{_cased_words(ending)}|{number}|{_SIGNS_AND_SLASHES}|{_SPACES}"


_LLAMA3 = _by_letters(THREE_DIGITS)
_QWEN2 = _by_letters(DIGIT)
_GPT4O = _by_case(THREE_DIGITS)
_TEKKEN = _by_case(DIGIT, ending="")
KIMI_K2 = "|".join(
    (
        r"[\p{Han}]+",
        _cased_words(upper=UPPER_NOT_HAN, lower=LOWER_NOT_HAN),
        THREE_DIGITS,
        _SIGNS,
        _SPACES,
    )
)
# Jais 2 cuts a run of spaces into powers of two. Only the first cut looks for a line break.
_POWERS_OF_SPACES = "|".join(
    (
        r"(?<![^\S\r\n])\s*[\r\n]+",
        *(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4)),
        r"\s{1,2}(?!\S)|\s",
    )
)
_PHRASE = r"\p{L}[\p{L}\p{M} ]*?(?![\p{L}\p{M}]| \p{L})"  # words with single spaces between them
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3040-\u30ff\u3400-\u4dbf\uf900-\ufaff\uff65-\uff9f\u2f00-\u2fdf]+",
    "[\u0e00-\u0e7f]+",  # Thai
    "[\u0e80-\u0eff]+",  # Lao
    "[\u1780-\u17ff]+",  # Khmer
    "[\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff]+",  # Myanmar
    "[\uac00-\ud7af\u1100-\u11ff]+",  # Hangul
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+",  # Hangul
    "[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+",
    "[\u3105-\u312f]+",  # Bopomofo
    _HAN_AND_KANA,
)


@dataclass(frozen=True)
class PreTokenizer:
    """The patterns that cut text into words, and the defaults that come with their name."""

    splits: tuple[str, ...]  # each pattern cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, without merging
    adds_bos: bool = False  # unless the file says otherwise
    removes: str = ""  # a pattern whose matches are deleted first


def _cuts(
    *splits: str, whole_words: bool = False, adds_bos: bool = False, removes: str = ""
) -> PreTokenizer:
    return PreTokenizer(splits, whole_words, adds_bos, removes)


# Conversion writes the first name that fits, so the names that are most widely known come first.
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat a.x-4.0 mellum trillion granite-docling "
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        _cuts(GPT2)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": _cuts(DIGIT, GPT2),
    "default": _cuts(r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, "[0-9][0-9][0-9]"),
    "falcon": _cuts(r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"),
    "chameleon": _cuts(
        "<sentinel:[0-9]+>",
        "IMGIMG[A-I]{1,4}Z",
        r"[\t\n]| {4}| {2}",
        DIGIT,
        r"[\p{P}!-/:-@\[-`{-~]",
        GPT2,
        adds_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": _cuts(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": _cuts(_LLAMA3),
    "glm4 glm5": _cuts(_LLAMA3, whole_words=True),
    "jais-2": _cuts(_by_letters(THREE_DIGITS, spaces=_POWERS_OF_SPACES)),
    "k2-horizon": _cuts(_by_letters(THREE_DIGITS, word="[\\p{L}\\p{M}\u200c\u200d]+")),
    "minicpm5": _cuts(THREE_DIGITS, _by_letters(DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": _cuts(_QWEN2),
    "laguna": _cuts(LINES, _QWEN2),
    "qwen35": _cuts(
        _by_letters(DIGIT, word=r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
    ),
    "seed-coder": _cuts(_by_letters(DIGIT, signs=r" ?[^\s\p{L}\p{N}\r\n]+")),
    "exaone-moe": _cuts(_by_letters(DIGIT, word=_PHRASE, signs=rf" ?{_SIGN}+[\r\n/]?")),
    "ufakzeka": _cuts(rf"{_LEAD}\p{{L}}+|{DIGIT}|{_SIGNS}|{_SPACES}"),
    "tekken pixtral": _cuts(_TEKKEN, whole_words=True, adds_bos=True),
    "tekken-num3": _cuts(
        _by_case(DIGITS, ending=""), _thousands(DIGIT), whole_words=True, adds_bos=True
    ),
    "nemotron-3.5-embed": _cuts(
        _TEKKEN, whole_words=True, adds_bos=True, removes="(?<=[\\[<])\u200c"
    ),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": _cuts(_GPT4O),
    "inkling2 granite-embed-multi-97m": _cuts(_GPT4O, whole_words=True),
    "tiny_aya cohere2moe": _cuts(THOUSANDS_BEFORE_BOUNDARY, _GPT4O),
    "kimi-k2": _cuts(KIMI_K2, whole_words=True),
    "youtu": _cuts("|".join(_YOUTU_SCRIPTS), _by_case(DIGIT), whole_words=True),
    "flint": _cuts(THREE_DIGITS, _HAN_AND_KANA, rf"{_cased_words()}|{_SYMBOLS}[\r\n]*|{_SPACES}"),
    "deepseek-coder": _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, DIGIT),
    "deepseek-llm": _cuts(
        r"[\r\n]",
        CASED_LETTERS,
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        TRAILING_SPACES,
        _IDEOGRAPHS,
        DIGITS,
    ),
    "deepseek-v3 joyai-llm hunyuan-dense hy_v4": _cuts(THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_V3),
    "spark2_5": _cuts(
        THREE_DIGITS, _HAN_AND_KANA, rf"{_MARKED_WORDS}|{_SYMBOLS}|[\r\n]|\s+(?!\S)|\s+", DIGIT
    ),
    "afmoe": _cuts(_thousands(r"\d"), "|".join(_AFMOE_SCRIPTS), _DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": _cuts(_UNTIL_PUNCTUATION),
    "viking": _cuts(_UNTIL_PUNCTUATION, DIGIT),
    # In these two, a token may span several words.
    "superbpe": _cuts(DIGITS, _UP_TO_THOUSANDS),
    "zonos3": _cuts(rf"{THREE_DIGITS}| ?{_SIGN}{{2,}}[\r\n/]*| +(?!\S)"),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
