"""What the families' blocks for multi-token prediction share."""

from stretto.graph.ops import Concat, Op
from stretto.graph.program import gather_logits_rows
from stretto.models.layers import linear, norm
from stretto.models.module import Layer, Model


def mtp_input(block: Layer, embedding: Op, features: Op) -> Op:
    """The block's residual stream: a projection of the next token's embedding and the features."""
    both = Concat(norm(block, "nextn.enorm", embedding), norm(block, "nextn.hnorm", features))
    x = linear(block, "nextn.eh_proj", both, block.config.hidden_size)
    block.mark_input(x)
    return x


def mtp_output(block: Layer, model: Model, x: Op) -> tuple[Op, Op]:
    """The block's normalised result, as both the next features and the output layer's input."""
    if "nextn.shared_head_norm.weight" in block.weights:
        x = gather_logits_rows(norm(block, "nextn.shared_head_norm", x))
    else:
        x = gather_logits_rows(norm(model, "output_norm", x))
    return x, x
