"""Small pictures, the conversation about them, and the tiny models that can see."""

import base64
import io
import math

import numpy as np
from PIL import Image

from stretto import LLM
from tests.support.tiny import FIXTURES, SPECIAL, TOKENS

TOWERS = FIXTURES / "towers"
# The control tokens of those models, which no answer in the fixtures has.
BANNED = [*range(len(SPECIAL)), *range(len(TOKENS), len(TOKENS) + 15)]


def drawn(width, height, phase=0.0):
    """A picture that no flip, turn or swap of channels leaves as it is."""
    y, x = np.indices((height, width))
    waves = [
        np.sin(x * a + y * b + x * y / 97 + phase) for a, b in ((0.9, 0.2), (0.3, 1.1), (0.1, 0))
    ]
    return Image.fromarray((127 + 127 * np.stack(waves, axis=2)).astype(np.uint8))


def two_pictures():
    return [drawn(37, 23), drawn(18, 29, phase=1.0)]


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def in_base64(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else encoded(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{in_base64(picture)}"


def url_part(picture):
    return {"type": "image_url", "image_url": {"url": data_url(picture)}}


def text_part(text):
    return {"type": "text", "text": text}


def conversation(part=url_part):
    first, second = map(part, two_pictures())
    return [
        {"role": "user", "content": [first, text_part("What is it?")]},
        {"role": "assistant", "content": "Waves."},
        {"role": "user", "content": [text_part("And "), second, text_part("?")]},
    ]


def peer_keywords(name):
    """llama.cpp's files do not hold the fixtures' small limits on a picture's tokens."""
    if name.startswith("qwen"):
        return {"image_min_tokens": 4, "image_max_tokens": 48}
    return {"image_max_tokens": 70} if name.startswith("gemma4") else {}


def load(name, **keywords):
    """The files that llama.cpp's converter made of a fixture."""
    keywords = {"threads": 1, **peer_keywords(name), **keywords}
    return LLM(TOWERS / name / "peer" / "model.gguf", **keywords)


def ask(llm, messages=None, **options):
    """Six greedy tokens of plain text, with their log-probabilities."""
    options = {"max_tokens": 6, "logit_bias": dict.fromkeys(BANNED, -math.inf), **options}
    return llm.chat(messages or conversation(), temperature=0, logprobs=10, **options)


def check_answer(name, answer):
    """Compare an answer of `ask` with that of transformers."""
    expected = np.load(TOWERS / name / "expected.npz")
    assert answer.usage.prompt_tokens == len(expected["prompt"])
    for scores, row in zip(answer.logprobs, expected["logprobs"], strict=True):
        tokens, actual = zip(*scores.top, strict=True)
        # As for the families: the f16 cache rounds by up to 2**-11, and each layer passes that on.
        tolerance = 8 * 2.0**-11 * (row.max() - row.min()) / 2
        np.testing.assert_allclose(actual, row[list(tokens)], rtol=0, atol=tolerance)
    assert answer.tokens == expected["tokens"].tolist()
