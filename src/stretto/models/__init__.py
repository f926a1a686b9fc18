"""Model families. Each `forward` runs once, at load, and records the model's ops."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Concat, Linear, Norm, Op, Sample
from stretto.graph.program import Graph, wanted
from stretto.models import (
    deepseek2,
    deepseek4,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    laguna,
    llama,
    nemotron_h,
    qwen4exp,
    qwen35,
)
from stretto.models.config import Config
from stretto.models.lossy import LOSSLESS, Lossy
from stretto.models.weights import Weights

_QWEN3 = partial(llama.forward, interleaved=False, head_norms=True)
FAMILIES: Mapping[str, Callable[[Config, Weights], Op]] = {
    "deepseek2": deepseek2.forward,
    "deepseek4": deepseek4.forward,
    "gemma3": gemma3.forward,
    "gemma4": gemma4.forward,
    "gpt-oss": gpt_oss.forward,
    "granite": granite.forward,
    "granitemoe": granite.forward,
    "laguna": laguna.forward,
    "llama": llama.forward,
    "mistral3": llama.forward,
    "nemotron_h": nemotron_h.forward,
    "nemotron_h_moe": nemotron_h.forward,
    "phi3": partial(llama.forward, interleaved=False),
    "qwen2": partial(llama.forward, interleaved=False),
    "qwen3": _QWEN3,
    "qwen35": qwen35.forward,
    "qwen35moe": qwen35.forward,
    "qwen3moe": _QWEN3,
    "qwen4exp": qwen4exp.forward,
}
ASSISTANT = "gemma4-assistant"
DIVISIBLE = ("gemma3", "granite", "llama", "mistral3", "phi3", "qwen2", "qwen3")  # by tensors
_LONGEST_ANSWERS = {"qwen": 32_768, "laguna": 32_768, "gemma4": 16_384}


def architecture(file: ModelFile) -> str:
    name = file.metadata.text("general.architecture")
    if name == ASSISTANT or "dflash" in name:
        raise ModelError(f"{file.path} is a drafter; name it with -md, beside the model it serves")
    if name not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise ModelError(
            f"{file.path} has the unknown architecture {name[:40]!r}; Stretto runs {known}"
        )
    return name


def longest_answer(family: str) -> int:
    """In tokens, reasoning included, as its makers advise."""
    return next((n for name, n in _LONGEST_ANSWERS.items() if family.startswith(name)), 16_000)


def _settings(file: ModelFile) -> Metadata:
    return file.metadata.under(architecture(file))


def trained_context(file: ModelFile) -> int:
    return _settings(file).integer("context_length")


def short_rope_context(file: ModelFile) -> int:
    """The context beyond which LongRoPE changes its factors; 0 for any other model."""
    has_two = "rope_factors_short.weight" in file.tensors
    return _settings(file).integer("rope.scaling.original_context_length", 0) if has_two else 0


def read_config(file: ModelFile, context: int, lossy: Lossy = LOSSLESS) -> Config:
    c = Config.read(_settings(file), context, lossy.pruning)
    last = f"blk.{c.layers}."
    if f"{last}attn_norm.weight" in file.tensors and not any(
        name.startswith(f"{last}nextn.") for name in file.tensors
    ):  # Some files count a drafter that they have left out, so that block is the model's own.
        return c.with_keys({"nextn_predict_layers": 0})
    return c


def describe(file: ModelFile) -> str:
    """Such as "llama 1.7B Q4_0"."""
    count = file.parameters
    size = f"{count / 1e9:.1f}B" if count >= 999.5e6 else f"{count / 1e6:.3g}M"
    return f"{architecture(file)} {size} {file.quantisation}"


def build_graph(
    file: ModelFile, context: int, lossy: Lossy = LOSSLESS, taps: Sequence[int] = ()
) -> Graph:
    """The whole model. Its outputs are `hidden`, which the last layer reads, `logits`, `sample`.

    With `taps`, `features` has for every row what enters those layers, side by side. The layer
    after the last is the closing norm, and the one after that is the output layer.
    """
    c, weights = read_config(file, context, lossy), Weights(file)
    logits = lossy.applied(FAMILIES[architecture(file)](c, weights))
    weights.skip(
        *(f"blk.{n}." for n in range(c.layers, c.meta.integer("block_count")))
    )  # a drafter
    weights.check_all_used()
    norms = {op.name: op for op in Graph({"logits": logits}).ops if isinstance(op, Norm)}
    closing = norms["output_norm"]
    entering = [*(norms[f"blk.{n}.attn_norm"].x for n in range(c.layers)), closing.x, closing]
    features = {"features": reduce(Concat, (entering[n] for n in taps))} if taps else {}
    logits = wanted(logits, *features.values())
    head = next(op for op in reversed(Graph({"logits": logits}).ops) if isinstance(op, Linear))
    return Graph({"hidden": head.x, "logits": logits, "sample": Sample(logits), **features})
