"""What each family's config.json and tensors become in GGUF, as llama.cpp names them."""

from collections.abc import Callable, Mapping

from stretto.formats.metadata import Metadata
from stretto.store.recipes import deepseek4, dense, drafters, hybrid, sparse
from stretto.store.recipes.recipe import Recipe

RECIPES: Mapping[str, Callable[[Metadata], Recipe]] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "ministral3": dense.ministral3,
    "granite": dense.granite,
    "qwen2": lambda config: dense.qwen(config, "qwen2"),
    "qwen3": lambda config: dense.qwen(config, "qwen3"),
    "phi3": dense.phi3,
    "gemma3_text": dense.gemma3,
    "granitemoe": sparse.granite,
    "granitemoeshared": sparse.granite,
    "qwen3_moe": sparse.qwen3,
    "gemma4_text": sparse.gemma4,
    "gemma4_unified_text": sparse.gemma4,
    "gpt_oss": sparse.gpt_oss,
    "deepseek_v2": sparse.deepseek2,
    "deepseek_v4": deepseek4.deepseek4,
    "laguna": sparse.laguna,
    "qwen3_5_text": lambda config: hybrid.qwen35(config, "qwen35"),
    "qwen3_5_moe_text": lambda config: hybrid.qwen35(config, "qwen35moe"),
    "qwen4_exp_text": hybrid.qwen4exp,
    "nemotron_h": hybrid.nemotron_h,
    "gemma4_assistant": drafters.assistant,
    "gemma4_unified_assistant": drafters.assistant,
    "dflash": drafters.dflash,
}
