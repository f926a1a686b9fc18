"""Model families. Each `forward` runs once, at load, and records the model's ops."""

from collections.abc import Callable, Mapping
from functools import partial

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Linear, Op, Sample
from stretto.graph.program import Graph
from stretto.models import gemma3, granite, llama, mistral3
from stretto.models.layers import Config
from stretto.models.weights import Weights

FAMILIES: Mapping[str, Callable[[Config, Weights], Op]] = {
    "gemma3": gemma3.forward,
    "granite": granite.forward,
    "llama": llama.forward,
    "mistral3": mistral3.forward,
    "phi3": partial(llama.forward, adjacent=False),
    "qwen2": partial(llama.forward, adjacent=False),
    "qwen3": partial(llama.forward, adjacent=False, head_norms=True),
}


def architecture(file: ModelFile) -> str:
    name = file.metadata.text("general.architecture")
    if name not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise ModelError(
            f"{file.path} has the unknown architecture {name[:40]!r}; Stretto runs {known}"
        )
    return name


def _settings(file: ModelFile) -> Metadata:
    return file.metadata.under(architecture(file))


def trained_context(file: ModelFile) -> int:
    return _settings(file).integer("context_length")


def short_rope_context(file: ModelFile) -> int:
    """The context beyond which LongRoPE changes its factors; 0 for any other model."""
    has_two = "rope_factors_short.weight" in file.tensors
    return _settings(file).integer("rope.scaling.original_context_length", 0) if has_two else 0


def config(file: ModelFile, context: int) -> Config:
    return Config.read(_settings(file), context)


def describe(file: ModelFile) -> str:
    """Such as "llama 1.7B Q4_0"."""
    count = file.parameters
    size = f"{count / 1e9:.1f}B" if count >= 999.5e6 else f"{count / 1e6:.3g}M"
    return f"{architecture(file)} {size} {file.quantisation}"


def build_graph(file: ModelFile, context: int) -> Graph:
    """The whole model. Its outputs are `hidden`, which the last layer reads, `logits`, `sample`."""
    meta, weights = _settings(file), Weights(file)
    if meta.integer("expert_count", 0, least=0):
        raise meta.error("expert_count", "is set: Stretto does not run mixtures of experts")
    logits = FAMILIES[architecture(file)](config(file, context), weights)
    weights.check_all_used()
    head = next(op for op in reversed(Graph({"logits": logits}).ops) if isinstance(op, Linear))
    return Graph({"hidden": head.x, "logits": logits, "sample": Sample(logits)})
