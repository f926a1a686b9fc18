"""The layers that stand in for attention in hybrid models: Mamba-2, and the gated delta net."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from stretto.graph.ops import Elementwise, Norm, Op
from stretto.graph.recurrent import Convolution, Recurrence
from stretto.models.config import Config
from stretto.models.layers import linear, norm, plain_norm
from stretto.models.weights import Weights


@dataclass(frozen=True)
class _Sizes:
    heads: int
    groups: int
    key_size: int
    values: int  # of all heads
    taps: int

    @property
    def keys(self) -> int:
        return self.groups * self.key_size

    @staticmethod
    def read(c: Config) -> "_Sizes":
        meta = c.meta.under("ssm")
        sizes = _Sizes(
            heads=meta.integer("time_step_rank", most=4096),
            groups=meta.integer("group_count"),
            key_size=meta.integer("state_size", most=4096),
            values=meta.integer("inner_size"),
            taps=meta.integer("conv_kernel", least=2, most=16),
        )
        if sizes.heads % sizes.groups or sizes.values % sizes.heads:
            raise meta.error("time_step_rank", "does not suit the groups or the inner size")
        return sizes


def _convolved(w: Weights, count: int, *parts: Op) -> list[Op]:
    edges = [0, *accumulate(part.width for part in parts)]
    taps = w.tensor("ssm_conv1d.weight", edges[-1], count).values().T
    bias = w.vector("ssm_conv1d.bias", edges[-1], otherwise=0.0)
    columns = map(slice, edges, edges[1:])
    return [Convolution(x, taps[:, own], bias[own]) for x, own in zip(parts, columns, strict=True)]


def mamba2(c: Config, w: Weights, x: Op) -> Op:
    n = _Sizes.read(c)
    gate, v, k, q, step = linear(w, "ssm_in", x, n.values, n.values, n.keys, n.keys, n.heads)
    step = Elementwise("softplus", step + w.vector("ssm_dt.bias", n.heads))
    decay = Elementwise("exp", step * w.vector("ssm_a", n.heads))
    v, k, q = _convolved(w, n.taps, v, k, q)
    y: Op = Recurrence(q, k, v, decay, step, n.groups, is_delta=False, is_tiled=False)
    y += v * np.repeat(w.vector("ssm_d", n.heads), n.values // n.heads)
    weight = w.tensor("ssm_norm.weight", n.groups, n.values // n.groups).values().reshape(-1)
    y = plain_norm(c, Elementwise("swiglu", gate, y), n.values // n.groups) * weight
    return linear(w, "ssm_out", y, c.hidden_size)[0]


def gated_delta_net(c: Config, w: Weights, x: Op, gating: str = "silu") -> Op:
    n = _Sizes.read(c)
    if "attn_qkv_gate.weight" in w:
        q, k, v, gate = linear(w, "attn_qkv_gate", x, n.keys, n.keys, n.values, n.values)
    else:
        q, k, v = linear(w, "attn_qkv", x, n.keys, n.keys, n.values)
        (gate,) = linear(w, "attn_gate", x, n.values)
    if "ssm_beta_alpha.weight" in w:
        beta, alpha = linear(w, "ssm_beta_alpha", x, n.heads, n.heads)
    else:
        beta, alpha = linear(w, "ssm_beta", x, n.heads) + linear(w, "ssm_alpha", x, n.heads)
    step = Elementwise("softplus", alpha + w.vector("ssm_dt.bias", n.heads))
    decay, strength = (
        Elementwise("exp", step * w.vector("ssm_a", n.heads)),
        Elementwise("sigmoid", beta),
    )
    q, k, v = _convolved(w, n.taps, q, k, v)

    def of_length(length: float, y: Op) -> Op:
        weight = np.full(n.key_size, length / np.sqrt(n.key_size), np.float32)
        return Norm(y, weight, 1e-6 / n.key_size)

    q, k = of_length(n.key_size**-0.5, q), of_length(1, k)
    y = Recurrence(q, k, v, decay, strength, n.groups, is_delta=True, is_tiled=True)
    gated = Elementwise(gating, gate) * norm(c, w, "ssm_norm", y, n.values // n.heads)
    return linear(w, "ssm_out", gated, c.hidden_size)[0]
