"""The layers that stand in for attention in hybrid models.

Mamba-2 and the gated delta net are written as linear attention, with queries, keys and values.
Mamba calls them C, B and x. LFM2's layer is only a short convolution.
"""

from dataclasses import dataclass

import numpy as np

from stretto.graph.ops import Elementwise, Norm, Op, Slice
from stretto.graph.recurrent import Convolution, Recurrence
from stretto.models.config import MAX_HEAD_SIZE
from stretto.models.layers import fused_linear, linear, norm, unweighted_norm
from stretto.models.module import Module

MAX_CONV_KERNEL = 16
_MAX_HEADS = 4096
_L2_NORM_EPSILON = 1e-6  # fixed in the delta net's reference code


@dataclass(frozen=True)
class _Sizes:
    heads: int
    groups: int  # of heads that share a query and a key
    key_size: int
    value_width: int  # of all heads together
    conv_kernel: int

    @property
    def key_width(self) -> int:
        return self.groups * self.key_size

    @property
    def value_size(self) -> int:
        return self.value_width // self.heads

    @staticmethod
    def read(layer: Module) -> "_Sizes":
        ssm = layer.metadata.under("ssm")
        sizes = _Sizes(
            heads=ssm.integer("time_step_rank", most=_MAX_HEADS),
            groups=ssm.integer("group_count"),
            key_size=ssm.integer("state_size", most=MAX_HEAD_SIZE),
            value_width=ssm.integer("inner_size"),
            conv_kernel=ssm.integer("conv_kernel", least=2, most=MAX_CONV_KERNEL),
        )
        if sizes.heads % sizes.groups or sizes.value_width % sizes.heads:
            raise ssm.error("time_step_rank", "does not suit the groups or the inner size")
        return sizes


def is_recurrent(layer: Module) -> bool:
    return "ssm_out.weight" in layer.weights or "shortconv.out_proj.weight" in layer.weights


def _convolve(layer: Module, kernel_size: int, *parts: Op) -> list[Op]:
    """The causal convolution of each part. The file has one kernel for all their channels."""
    channels = sum(part.width for part in parts)
    taps = layer.weights.tensor("ssm_conv1d.weight", channels, kernel_size).values().T
    bias = layer.weights.vector("ssm_conv1d.bias", channels, otherwise=0.0)
    results: list[Op] = []
    first = 0
    for part in parts:
        own = slice(first, first + part.width)
        results.append(Convolution(part, taps[:, own], bias[own]))
        first = own.stop
    return results


def _step_and_decay(layer: Module, x: Op) -> tuple[Op, Op]:
    """For each head, its time step and the factor by which its state decays over that step."""
    step = Elementwise("softplus", x + layer.weights.vector("ssm_dt.bias", x.width))
    return step, Elementwise("exp", step * layer.weights.vector("ssm_a", x.width))


def mamba2(layer: Module, x: Op) -> Op:
    sizes = _Sizes.read(layer)
    widths = (sizes.value_width, sizes.value_width, sizes.key_width, sizes.key_width, sizes.heads)
    gate, v, k, q, step = fused_linear(layer, "ssm_in", x, *widths)
    step, decay = _step_and_decay(layer, step)
    v, k, q = _convolve(layer, sizes.conv_kernel, v, k, q)
    y: Op = Recurrence(q, k, v, decay, step, sizes.groups, is_delta=False, is_tiled=False)
    y += v * np.repeat(layer.weights.vector("ssm_d", sizes.heads), sizes.value_size)
    group_width = sizes.value_width // sizes.groups
    weight = layer.weights.tensor("ssm_norm.weight", sizes.groups, group_width).values()
    y = unweighted_norm(layer, Elementwise("swiglu", gate, y), group_width) * weight.reshape(-1)
    return linear(layer, "ssm_out", y, layer.config.hidden_size)


def _l2_norm(x: Op, head_size: int, length: float) -> Op:
    """Each head scaled to a Euclidean `length`, written as an RMSNorm."""
    weight = np.full(head_size, length / np.sqrt(head_size), np.float32)
    return Norm(x, weight, _L2_NORM_EPSILON / head_size)


def _split_groups(x: Op, groups: int, *widths: int) -> list[Op]:
    """The parts of these widths, from a row in which each group has its share of all in turn."""
    parts: list[Op] = []
    first = 0
    for width in widths:
        parts.append(Slice(x, first, width // groups, groups))
        first += width // groups
    return parts


def _project_qkv_and_gate(layer: Module, x: Op, sizes: _Sizes, is_tiled: bool) -> list[Op]:
    widths = (sizes.key_width, sizes.key_width, sizes.value_width, sizes.value_width)
    if "ssm_in.weight" in layer.weights and not is_tiled:  # Qwen3-Next's older files
        return _split_groups(linear(layer, "ssm_in", x, sum(widths)), sizes.groups, *widths)
    if "attn_qkv_gate.weight" in layer.weights:
        return fused_linear(layer, "attn_qkv_gate", x, *widths)
    qkv = fused_linear(layer, "attn_qkv", x, *widths[:3])
    return [*qkv, linear(layer, "attn_gate", x, sizes.value_width)]


def _project_beta_and_alpha(layer: Module, x: Op, sizes: _Sizes, is_tiled: bool) -> list[Op]:
    heads = sizes.heads
    if "ssm_ba.weight" in layer.weights and not is_tiled:
        return _split_groups(linear(layer, "ssm_ba", x, 2 * heads), sizes.groups, heads, heads)
    if "ssm_beta_alpha.weight" in layer.weights:
        return fused_linear(layer, "ssm_beta_alpha", x, heads, heads)
    return [linear(layer, name, x, heads) for name in ("ssm_beta", "ssm_alpha")]


def gated_delta_net(
    layer: Module, x: Op, output_gate: str = "silu", *, is_tiled: bool = True
) -> Op:
    """With `is_tiled`, value heads take the key heads in turn. Otherwise they come by group."""
    sizes = _Sizes.read(layer)
    q, k, v, gate = _project_qkv_and_gate(layer, x, sizes, is_tiled)
    beta, alpha = _project_beta_and_alpha(layer, x, sizes, is_tiled)
    _, decay = _step_and_decay(layer, alpha)
    strength = Elementwise("sigmoid", beta)
    q, k, v = _convolve(layer, sizes.conv_kernel, q, k, v)
    q = _l2_norm(q, sizes.key_size, length=sizes.key_size**-0.5)
    k = _l2_norm(k, sizes.key_size, length=1)
    y = Recurrence(q, k, v, decay, strength, sizes.groups, is_delta=True, is_tiled=is_tiled)
    gated = Elementwise(output_gate, gate) * norm(layer, "ssm_norm", y, sizes.value_size)
    return linear(layer, "ssm_out", gated, layer.config.hidden_size)


def short_convolution(layer: Module, x: Op) -> Op:
    """LFM2's convolution over a few rows, with a gate before it and a gate after it."""
    width = layer.config.hidden_size
    kernel_size = layer.metadata.integer("shortconv.l_cache", least=2, most=MAX_CONV_KERNEL)
    taps = layer.weights.tensor("shortconv.conv.weight", width, kernel_size).values().T
    bias = layer.weights.vector("shortconv.conv.bias", width, otherwise=0.0)
    input_gate, output_gate, y = fused_linear(layer, "shortconv.in_proj", x, width, width, width)
    y = Convolution(input_gate * y, taps, bias, has_silu=False)
    return linear(layer, "shortconv.out_proj", output_gate * y, width)
