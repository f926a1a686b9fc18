"""llama.cpp's collection of chat templates, each with a vocabulary that has its markers."""

import re
from functools import cache
from pathlib import Path

from stretto.formats.metadata import Metadata
from stretto.text.chat_format import ChatFormat
from stretto.text.template import ChatTemplate
from stretto.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.system import llama_cpp_source

# The end of a turn in those models whose files name it, since no other family spells it so.
_OWN_ENDS = [
    "<|content_model_end_sampling|>",
    "<|end_of_msg|>",
    "<|role_end|>",
    "<|assistant_end|>",
    "<seed:eos>",
    "<SPECIAL_12>",
    "<end_of_sentence>",
    "</assistant>",
    "[e~[",
    "<sep>",
    "<｜hy_eos:opensource｜>",
]


def template_paths():
    return sorted(Path(llama_cpp_source(), "models/templates").glob("*.jinja"))


@cache
def model_with(source, **more_templates):
    """The tokenizer and the chat format of a tiny model with this template."""
    ends = [each for each in _OWN_ENDS if each in source] or ["</s>"]
    markers = re.findall(r"<\|[\w:|]+?\|?>|<\w+\|>|<｜[\w▁:]+｜>|\[[A-Z_]{4,}\]", source)
    controls = list(dict.fromkeys([ends[0], "<s>", *markers]))
    plain = tiny.TOKENS[len(tiny.SPECIAL) :]
    values = {"model": "gpt2", "pre": "gpt-2", "merges": tiny.MERGES}
    values |= {"tokens": controls + plain, "token_type": [3] * len(controls) + [1] * len(plain)}
    values |= {"eos_token_id": 0, "bos_token_id": 1}
    keys = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    keys["tokenizer.chat_template"] = source
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in more_templates.items()}
    tokenizer = Tokenizer(Metadata("test", keys))
    return tokenizer, ChatFormat(ChatTemplate(tokenizer.vocabulary))
