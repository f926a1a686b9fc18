"""Keeps BERT's outlier channels out of the int8 activations, much as LLM.int8() does.

In a model with a LayerNorm after each residual sum, a few channels of the hidden state are up to a
hundred times as large as the rest. Each would cost its block of 32 activations most of their
precision. So a quantised matmul reads the norm's result without them, and adds their terms in f32.
The norms' weights give those channels away: they lie far from the median, layer after layer.
"""

from dataclasses import replace

import numpy as np

from stretto.formats.blocks import FloatFormat
from stretto.graph.encoding import ColumnLinear
from stretto.graph.ops import Linear, Norm, Op
from stretto.graph.program import Graph, rewritten

# For all-MiniLM-L6-v2 at Q8_0, the worst cosine with the float model is 0.9984 with none, 0.9985
# with two and 0.9994 with six. Each costs a quantised matmul about 1% more arithmetic.
_CHANNELS = 6


def with_outliers_in_f32(states: Op) -> Op:
    """The same function as `states`, whose norms must all be of whole rows."""
    norms = [op for op in Graph({"states": states}).ops if isinstance(op, Norm)]
    logs = np.log(np.abs([norm.weight for norm in norms]) + 1e-6)
    distances = np.abs(logs - np.median(logs, axis=1, keepdims=True)).sum(axis=0)
    channels = tuple(np.argsort(-distances, kind="stable")[:_CHANNELS].tolist())
    others = np.ones(states.width, np.float32)
    others[list(channels)] = 0
    without_outliers: dict[Op, Op] = {}

    def split(op: Op) -> Op:
        if not (isinstance(op, Linear) and isinstance(op.x, Norm)):
            return op
        if isinstance(op.weight.format, FloatFormat):
            return op
        norm = op.x
        if norm not in without_outliers:
            bias = None if norm.bias is None else norm.bias * others
            without_outliers[norm] = replace(norm, weight=norm.weight * others, bias=bias)
        return Linear(without_outliers[norm], op.weight) + ColumnLinear(norm, op.weight, channels)

    return rewritten(states, split)
