"""Networks that guess a model's next tokens, each checked against the model that it serves."""

from stretto.formats.model_file import ModelFile
from stretto.models import ASSISTANT, build_graph
from stretto.models.drafters import dflash, heads
from stretto.models.drafters.network import Kind, Network, check_vocabulary


def network_for(
    target: ModelFile, file: ModelFile, window: int = 0, *, wants_head: bool = False
) -> Network:
    """The drafter in `file`. `window` is `--draft-swa`."""
    name = file.metadata.text("general.architecture")
    check_vocabulary(target, file)
    if "dflash" in name:
        return dflash.network(target, file, window)
    if name == ASSISTANT:
        return heads.assistant(target, file)
    if wants_head or not any(tensor.startswith("blk.0.") for tensor in file.tensors):
        return heads.next_token(target, file)
    return Network(Kind.SIMPLE, file, lambda _, context: build_graph(file, context))
