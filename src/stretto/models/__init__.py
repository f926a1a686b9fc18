"""From a GGUF file to the graph of its model. Each family is a record in `families/`."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile
from stretto.graph.ops import Concat, Linear, Op, Sample
from stretto.graph.program import Graph, gather_logits_rows
from stretto.graph.split import layer_inputs
from stretto.models.adapters import adapted
from stretto.models.config import Config
from stretto.models.encoders import ENCODERS
from stretto.models.family import DEFAULT_LONGEST_ANSWER, Family, families, find_family
from stretto.models.known_keys import GGUF_KEYS, check_gguf_keys
from stretto.models.lossy import LOSSLESS, Lossy
from stretto.models.module import Model
from stretto.models.weights import Weights

if TYPE_CHECKING:
    from stretto.models.towers.tower import Tower

ASSISTANT = "gemma4-assistant"  # the architecture of Gemma 4's drafter
EAGLE3 = "eagle3"


def divisible_architectures() -> list[str]:
    """The architectures whose dense models can run tensor parallel."""
    return [name for name, family in families().items() if family.tensor_parallel]


def is_drafter_architecture(name: str) -> bool:
    """Whether files of this architecture run only beside the model that they draft for."""
    return name in (ASSISTANT, EAGLE3) or "dflash" in name


def architecture(file: ModelFile) -> str:
    """The file's architecture, which must be that of a family of decoders or encoders."""
    name = file.metadata.text("general.architecture")
    if file.metadata.get("general.type") == "adapter":
        raise ModelError(f"{file.path} is an adapter; name it with --lora, beside its model")
    if is_drafter_architecture(name):
        raise ModelError(f"{file.path} is a drafter; name it with -md, beside the model it serves")
    if name not in ENCODERS and find_family(name) is None:
        known = ", ".join([*families(), *ENCODERS])
        raise ModelError(
            f"{file.path} has the unknown architecture {name[:40]!r}; Stretto runs {known}"
        )
    return name


def family_of(file: ModelFile) -> Family:
    name = architecture(file)
    family = None if name in ENCODERS else find_family(name)
    if family is None:
        raise ModelError(f"{file.path} is an encoder: it embeds or reranks, and generates no text")
    return family


def longest_answer(architecture: str) -> int:
    """The tokens that an answer may need, reasoning included, as the family's makers advise."""
    family = find_family(architecture)
    return family.longest_answer if family else DEFAULT_LONGEST_ANSWER


def model_metadata(file: ModelFile) -> Metadata:
    """The keys under the architecture's name, in their usual spellings."""
    family = family_of(file)
    return (GGUF_KEYS | family.keys).respelled(file.metadata.under(family.architecture))


def trained_context(file: ModelFile) -> int:
    return model_metadata(file).integer("context_length")


def short_rope_context(file: ModelFile) -> int:
    """The context beyond which LongRoPE changes its factors, or 0 for any other model."""
    if "rope_factors_short.weight" not in file.tensors:
        return 0
    return model_metadata(file).integer("rope.scaling.original_context_length", 0)


def read_config(file: ModelFile, context: int, lossy: Lossy = LOSSLESS) -> Config:
    config = Config.read(model_metadata(file), context, lossy.pruning)
    prefix = f"blk.{config.layers}."
    next_block = [name.removeprefix(prefix) for name in file.tensors if name.startswith(prefix)]
    if next_block and not any(name.startswith("nextn.") for name in next_block):
        # Some files count an MTP block that they have left out, so this one is the model's own.
        return config.with_keys({"nextn_predict_layers": 0})
    return config


def check_keys(file: ModelFile, config: Config) -> None:
    """Refuse a file with a key that may matter and that was not read through `config`."""
    check_gguf_keys(config.metadata, GGUF_KEYS | family_of(file).keys)


def parameter_size(file: ModelFile) -> str:
    """The number of parameters in short, such as "1.7B"."""
    count = file.parameters
    return f"{count / 1e9:.1f}B" if count >= 999.5e6 else f"{count / 1e6:.3g}M"


def describe(file: ModelFile) -> str:
    """A short description, such as "llama 1.7B Q4_0"."""
    return f"{architecture(file)} {parameter_size(file)} {file.quantisation}"


def build_graph(
    file: ModelFile,
    context: int,
    lossy: Lossy = LOSSLESS,
    taps: Sequence[int] = (),
    tower: "Tower | None" = None,
    *,
    for_gpu: bool = False,
) -> Graph:
    """The whole model, with the outputs `hidden` (the output layer's input), `logits`, `sample`.

    With `taps`, the output `features` has the inputs of those layers side by side, for every row.
    The final norm counts as the layer after the last, and the output layer as the one after that.
    With a `tower`, its embeddings can take the place of tokens.
    The file's adapters are applied, and `for_gpu` with ops that GPUs have.
    """
    config = read_config(file, context, lossy)
    weights = Weights(file)
    logits = lossy.applied(family_of(file).forward(Model(config, weights)))
    if tower:
        from stretto.models.towers.decoder import with_pictures

        logits = with_pictures(logits, config, tower)
    mtp_blocks = range(config.layers, config.metadata.integer("block_count"))
    weights.skip(*(f"blk.{block}." for block in mtp_blocks))
    weights.check_all_used()
    check_keys(file, config)
    logits = adapted(logits, file, as_matmuls=for_gpu)

    features = {}
    if taps:
        inputs = [*layer_inputs(Graph({"logits": logits})), output_layer_of(logits).x]
        features["features"] = reduce(Concat, (inputs[layer] for layer in taps))
    logits = gather_logits_rows(logits, *features.values())
    hidden = output_layer_of(logits).x
    return Graph({"hidden": hidden, "logits": logits, "sample": Sample(logits), **features})


def output_layer_of(logits: Op) -> Linear:
    return next(op for op in reversed(Graph({"logits": logits}).ops) if isinstance(op, Linear))
