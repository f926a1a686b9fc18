"""What the families' blocks for multi-token prediction share."""

from stretto.graph.ops import Concat, Op
from stretto.models.layers import linear, norm
from stretto.models.module import Layer


def mtp_input(block: Layer, embedding: Op, features: Op) -> Op:
    """The block's residual stream: a projection of the next token's embedding and the features."""
    both = Concat(norm(block, "nextn.enorm", embedding), norm(block, "nextn.hnorm", features))
    x = linear(block, "nextn.eh_proj", both, block.config.hidden_size)
    block.mark_input(x)
    return x
