"""Tokenizers against the `tokenizers` library, chat templates, and streaming text."""

import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto import StrettoError, load_tokenizer
from stretto.formats.metadata import Metadata
from stretto.text import template
from stretto.text.messages import plain_messages
from stretto.text.pretokenizers import PRE_TOKENIZERS
from stretto.text.stream import TextStream
from stretto.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.system import llama_cpp_source

FRAGMENTS = [
    *" \n\r\t'.!/12aAéeht\u0301\u00a0\u2003中😀",
    "the",
    " the",
    "'LL",
    "ll",
    "<|im_end|>",
    "<|im_",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def byte_level(name, **changes):
    """Every pair of bytes that the fragments hold can merge, so a wrong cut always shows."""
    letters = sorted({tiny.LETTER_OF_BYTE[byte] for byte in "".join(FRAGMENTS).encode()})
    merges = [f"{a} {b}" for a in letters for b in letters]
    tokens = [*tiny.TOKENS[:259], *(merge.replace(" ", "") for merge in merges), "Ġthe"]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PRE_TOKENIZERS[name].splits
    ]
    return tiny.tokenizer_json(
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*splits, BYTES]},
        model=model | {"ignore_merges": PRE_TOKENIZERS[name].whole_words},
        **changes,
    )


def sentence_pieces(**changes):
    merges = ["h e", "▁ t", "▁t he", "▁ ▁", "l l", "t he", ". ▁"]
    tokens = [*tiny.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thela."]
    tokens += [merge.replace(" ", "") for merge in merges]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges}
    return tiny.tokenizer_json(
        **{"pre_tokenizer": None, **changes}, model=model | {"byte_fallback": True}
    )


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def laguna():
    pipeline, breaks = byte_level("qwen2"), {"Regex": r"(?:\r?\n)+(?!\r?\n)"}
    lines = {"type": "Split", "pattern": breaks, "behavior": "MergedWithNext", "invert": False}
    pipeline["pre_tokenizer"]["pretokenizers"].insert(0, lines)
    return pipeline


PREPENDING = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
STRIPPING = [
    tiny.added_token(n, t, rstrip=n == 2, lstrip=n == 2) for n, t in enumerate(tiny.SPECIAL)
]
PIPELINES = {
    **{n: byte_level(n) for n in ("gpt-2", "smollm", "llama-bpe", "qwen35", "tekken", "gpt-4o")},
    **{name: byte_level(name) for name in ("deepseek-coder", "deepseek-v3")},
    "qwen2": byte_level("qwen2", normalizer={"type": "NFC"}),
    "laguna": laguna(),
    "llama-2": sentence_pieces(normalizer=PREPENDING),
    "phi-3": sentence_pieces(normalizer=PREPENDING, added_tokens=STRIPPING),
    "gemma": sentence_pieces(normalizer=SPACES),
    "mistral": sentence_pieces(pre_tokenizer=metaspace("first")),
    "metaspace": sentence_pieces(pre_tokenizer=metaspace("always")),
}


def converted(folder, pipeline):
    size = len(pipeline["model"]["vocab"]) + 3
    return tiny.write_model(folder, pipeline=pipeline, vocab_size=size)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_converted_tokenizer_equals_its_json(name, tmp_path):
    ours = load_tokenizer(converted(tmp_path, PIPELINES[name]))
    oracle = tokenizers.Tokenizer.from_str(json.dumps(PIPELINES[name]))
    oracle = oracle.compile() if hasattr(oracle, "compile") else oracle

    @settings(max_examples=300)
    @given(texts)
    def check(text):
        ids = ours.encode(text)
        assert ids == list(oracle.encode(text, add_special_tokens=False).ids)
        if name not in ("qwen2", "phi-3", "mistral", "metaspace"):  # These normalise with loss.
            assert ours.decode(ids) == text

    check()


def test_gemmas_runs_of_spaces_decode_as_spaces_without_any_weights(tmp_path):
    pipeline = sentence_pieces(normalizer=SPACES)
    run = pipeline["model"]["vocab"]["▁▁"]
    pipeline["added_tokens"].append(tiny.added_token(run, "▁▁", special=False))
    tiny.write_tokenizer(tmp_path, pipeline)
    tokenizer = load_tokenizer(tmp_path)
    assert run in tokenizer.encode("a  l")
    assert tokenizer.decode([run]) == "  "


def test_an_unknown_pre_tokenizer_is_named(tmp_path):
    steps = {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, BYTES]}
    with pytest.raises(StrettoError, match=r"unknown pre-tokenizer.*Whitespace"):
        converted(tmp_path, tiny.tokenizer_json(pre_tokenizer=steps))


def scored(chat_template=""):
    tokens = ["<unk>", "<s>", "</s>", "<end_of_turn>", *"▁abc", "ab", "bc", "<0x21>"]
    values = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[1] * 7, 6]}
    values["scores"] = [*[0.0] * 8, -2.0, -1.0, 0.0]
    keys = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return Tokenizer(Metadata("test", keys | {"tokenizer.chat_template": chat_template}))


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    assert scored().encode("abc!?") == [4, 5, 9, 10, 0]


def test_exactly_one_bos_and_every_end_of_turn():
    assert scored().encode("a", add_special=True) == scored().encode_prompt("<s>a") == [1, 4, 5]
    assert scored().vocabulary.stops == {2, 3}


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "qwen2",
        "qwen35",
        "gemma-4",
        "phi-3",
        "gpt-2",
        "deepseek-llm",
        "deepseek-coder",
        "refact",
        "starcoder",
        "command-r",
        "mpt",
        "falcon",
    ],
)
def test_llama_cpps_vocabulary_files(name):
    path = f"{llama_cpp_source()}/models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    cases = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()
    ]
    assert list(map(load_tokenizer(path).encode, cases)) == expected


def render(source, messages=({"role": "user", "content": "é"},)):
    return template.ChatTemplate(scored(source).vocabulary).render(plain_messages(messages))


def test_what_templates_use():
    source = "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}"
    source += "{% endgeneration %}{% break %}{% endfor %}{{ strftime_now('%Y') | length }}"
    messages = [{"role": "developer", "content": [{"type": "text", "text": "é<"}]}] * 2
    assert render(source, messages) == '<s>{"role": "system", "content": "é<"}4'


@given(
    st.text("ab中😀", max_size=12),
    st.lists(st.text("ab中", min_size=1, max_size=3), max_size=3),
    st.data(),
)
def test_a_stream_is_the_text_up_to_its_first_stop_however_it_is_cut(text, stops, data):
    raw, stream, shown = text.encode(), TextStream(stops), ""
    while raw and not stream.stopped_by:
        size = data.draw(st.integers(1, 5))
        shown, raw = shown + stream.add(raw[:size]), raw[size:]
    shown += "" if stream.stopped_by else stream.add(b"", last=True)
    ends = (
        end - len(s)
        for end in range(len(text) + 1)
        for s in sorted(stops, key=len)[::-1]
        if text[:end].endswith(s)
    )
    assert shown == text[: next(ends, len(text))]
