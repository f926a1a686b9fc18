"""Networks that draft a model's next tokens, each checked against the model that it serves."""

from stretto.formats.model_file import ModelFile
from stretto.models import ASSISTANT, EAGLE3, build_graph
from stretto.models.drafters import assistant, dflash, eagle3, heads
from stretto.models.drafters.network import Kind, Network, check_vocabulary


def network_for(
    target: ModelFile, file: ModelFile, window: int = 0, *, wants_head: bool = False
) -> Network:
    """The drafter in `file`. `window` is `--draft-swa`."""
    architecture = file.metadata.text("general.architecture")
    check_vocabulary(target, file)
    if "dflash" in architecture:
        return dflash.network(target, file, window)
    if architecture == ASSISTANT:
        return assistant.network(target, file)
    if architecture == EAGLE3:
        return eagle3.network(target, file)
    has_layers = any(name.startswith("blk.0.") for name in file.tensors)
    if wants_head or not has_layers:
        return heads.next_token(target, file)
    return Network(Kind.SIMPLE, file, lambda target_graph, context: build_graph(file, context))
