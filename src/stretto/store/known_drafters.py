"""Drafters that are published for well-known models. `stretto pull` names them."""

import re
from typing import NamedTuple


class KnownDrafter(NamedTuple):
    name: str  # as `stretto pull` and `-md` take it
    is_sibling: bool  # a small model of its own, which drafts without `-md`


# By a pattern in the model's name. The first that matches counts.
_SIBLINGS = {
    r"smollm2-1\.7b": "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_0",
    r"qwen2\.5-coder-(7|14|32)b": "Qwen/Qwen2.5-Coder-0.5B-Instruct:Q4_0",
    r"qwen2\.5-(7|14|32|72)b": "Qwen/Qwen2.5-0.5B-Instruct:Q4_0",
    r"qwen3-(8b|14b|32b|235b)": "Qwen/Qwen3-0.6B:Q4_0",
    r"llama-3\.[13]-(8|70)b": "unsloth/Llama-3.2-1B-Instruct:Q4_0",
}
_HEADS = {
    r"gpt-oss-20b": "RedHatAI/gpt-oss-20b-speculator.eagle3",
    r"qwen3-30b-a3b-instruct-2507": "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3",
    **{
        rf"gemma-4-{size}-it": f"google/gemma-4-{size}-it-assistant"
        for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")
    },
}


def known_drafter(model: str) -> KnownDrafter | None:
    """The drafter for a model's name, which may be that of any conversion of the model."""
    for table in (_SIBLINGS, _HEADS):
        for pattern, name in table.items():
            if re.search(pattern, model, re.IGNORECASE):
                return KnownDrafter(name, is_sibling=table is _SIBLINGS)
    return None
