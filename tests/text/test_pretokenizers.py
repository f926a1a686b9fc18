"""Pre-tokenizers against the patterns that their models publish, and each family's stop tokens."""

import base64
import json
import random
import tracemalloc
from itertools import islice

import pytest
import tokenizers

from stretto import StrettoError, load_tokenizer
from stretto.formats.metadata import Metadata
from stretto.text.encoder import split_words
from stretto.text.pretokenizers import PRE_TOKENIZERS
from stretto.text.tokenizer import Tokenizer
from stretto.text.vocabulary import Vocabulary
from tests.support import tiny

FRAGMENTS = [
    *" \n\r\t'.!/_1207aAéÉh\u0301\u00a0\u200c中々あ한ไ。²\u0663😀",
    *("the", " the", "'LL", "'s", "  ", "1234", "\r\n", " " * 9),
]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(FRAGMENTS, k=_random.randint(1, 12))) for _ in range(400)]

ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def cased(ending, condition=""):
    upper, lower = f"[{UPPER}{condition}]", f"[{LOWER}{condition}]"
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


LLAMA3 = rf"{ENDINGS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
GPT4O = cased(f"{ENDINGS}?") + rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"
KIMI = r"[\p{Han}]+|" + cased(f"{ENDINGS}?", r"&&[^\p{Han}]")
KIMI += rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
BAILING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
BAILING += r"|\s*[\r\n]|\s+(?!\S)|\s+"
CONVERTIBLE = {
    "dbrx": [LLAMA3],
    "gpt-4o": [GPT4O],
    "kimi-k2": [KIMI],
    "qwen2": [BAILING],
    "tiny_aya": [r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O],
}
POWERS = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
PUBLISHED = CONVERTIBLE | {
    "jais-2": [LLAMA3.removesuffix(r"\s+(?!\S)|\s+") + POWERS],
    "superbpe": [r"\p{N}+", r"(?=(\d{3})+(?!\d))"],
    "tekken-num3": [
        cased("")
        + r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|"
        + rf"{SIGNS}[\r\n/]*|{SPACES}"
    ],
    "exaone-moe": [
        rf"{ENDINGS}|{LEAD}"
        + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}|"
        + rf"{SIGNS}[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
    ],
}


def pipeline_of(patterns):
    """A tokenizer.json in which any two of the fragments' bytes merge, so a wrong cut shows."""
    letters = sorted({tiny.LETTER_OF_BYTE[byte] for byte in "".join(FRAGMENTS).encode()})
    merges = [f"{a} {b}" for a in letters for b in letters]
    tokens = [*tiny.TOKENS[:259], *(merge.replace(" ", "") for merge in merges)]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    steps.append(tiny.tokenizer_json()["pre_tokenizer"] | {"use_regex": False})
    return tiny.tokenizer_json(
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        model={"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
    )


def metadata_of(tokens, **values):
    values |= {"model": "gpt2", "tokens": list(tokens)}
    return Metadata("test", {f"tokenizer.ggml.{key}": value for key, value in values.items()})


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_rewritten_pattern_cuts_as_the_published_one(name):
    pipeline = pipeline_of(PUBLISHED[name])
    model = pipeline["model"]
    ours = Tokenizer(metadata_of(model["vocab"], pre=name, merges=model["merges"]))
    oracle = tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    oracle = oracle.compile() if hasattr(oracle, "compile") else oracle
    for text in [*TEXTS, "1" * 2000, "1" * 2000 + "a", " " * 700 + "a", " " * 700 + "\n a"]:
        assert ours.encode(text) == list(oracle.encode(text, add_special_tokens=False).ids), text


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_conversion_names_a_published_pattern(name, tmp_path):
    tiny.write_tokenizer(tmp_path, pipeline_of(CONVERTIBLE[name]))
    assert load_tokenizer(tmp_path).vocabulary.meta.text("pre") == name


def test_kimis_tiktoken_file_converts(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"abc", b"cA", b"xyz"]
    lines = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    added = {"261": {"content": "<|im_middle|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("abcd<|im_middle|>xyz cA") == [258, ord("d"), 261, 260, *b" cA"]
    (tmp_path / "tiktoken.model").write_text("? 1")
    with pytest.raises(StrettoError, match="is not a token and its rank"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(StrettoError, match="is not Kimi's"):
        load_tokenizer(tmp_path)


def test_a_text_gets_both_of_glms_opening_tokens_once(tmp_path):
    single = [*({"SpecialToken": {"id": token}} for token in tiny.SPECIAL[:2]), {"Sequence": {}}]
    pipeline = tiny.tokenizer_json(post_processor={"type": "TemplateProcessing", "single": single})
    tokenizer = load_tokenizer(tiny.write_model(tmp_path, pipeline=pipeline))
    expected = [0, 1, *tokenizer.encode("a")]
    assert tokenizer.encode("a", add_special=True) == expected
    assert tokenizer.encode_prompt("".join(tiny.SPECIAL[:2]) + "a") == expected


@pytest.mark.parametrize("unit", ["a", "A", "a ", "1", " ", "\n", ".", "中"])
def test_a_long_run_is_cut_in_little_memory(unit):
    text = unit * 50_000
    for splits in {rules.splits for rules in PRE_TOKENIZERS.values()}:
        list(split_words(splits, unit))  # compiles the patterns
        tracemalloc.start()
        list(islice(split_words(splits, text), 2))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 5 * len(text), splits


def test_nemotron_drops_a_non_joiner_after_a_bracket():
    tokenizer = Tokenizer(metadata_of(tiny.TOKENS, pre="nemotron-3.5-embed", merges=tiny.MERGES))
    assert tokenizer.decode(tokenizer.encode("[\u200ca\u200c<\u200c")) == "[a\u200c<"


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        ("<|user|> <|observation|> <|endoftext|>", "[gMASK] <|assistant|>"),  # GLM
        ("<|end|>", "<|user|> <|assistant|>"),  # Phi-3
        ("<|im_end|> [EOS] [EOT]", "<|im_middle|>"),  # Kimi
        ("<|im_end|>", "[EOS] [EOT]"),
        ("<|eot|> <|eom|>", "<|header_start|>"),  # Llama 4
        ("<|eot|>", "<|eom|> <|start|>"),  # Muse
        ("<|flush|> <|calls|>", "<|end|>"),  # Solar Open
        ("<|END_OF_TURN_TOKEN|> <EOS_TOKEN>", "<|START_OF_TURN_TOKEN|> <|END_RESPONSE|>"),
        ("[e~[", "]~b]"),  # MiniMax
        ("<|end_of_text|>", "<|end_of_role|>"),  # Granite
    ],
)
def test_a_token_ends_a_turn_only_in_its_family(stops, others):
    vocabulary = Vocabulary(metadata_of(f"{stops} {others}".split()))
    assert {vocabulary.tokens[token] for token in vocabulary.stops} == set(stops.split())
