"""A mixture of experts in place of a layer's MLP: its router, its experts and any shared expert."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from stretto.formats.model_file import Stack
from stretto.graph.experts import MAX_EXPERTS, MAX_USED, Experts, Projection, Route, Routing
from stretto.graph.functions import UNGATED
from stretto.graph.ops import Elementwise, Linear, Op, Slice
from stretto.models.layers import feed_forward, linear, softcap
from stretto.models.module import Module


class Gating(IntEnum):
    """The function of a router's logits, numbered as in GGUF's `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2
    ROOT_SOFTPLUS = 4


def has_experts(layer: Module) -> bool:
    return "ffn_gate_inp.weight" in layer.weights


def route(
    layer: Module, x: Op, *, gating: Gating = Gating.SOFTMAX, normalises: bool = True
) -> Route:
    """The experts that each row uses, with their weights. The keywords are defaults."""
    metadata = layer.metadata
    weights = layer.weights
    stated_count = metadata.integer("expert_count", most=MAX_EXPERTS)
    count = min(weights.tensor("ffn_gate_inp.weight", None, x.width).rows, stated_count)
    groups = metadata.integer("expert_group_count", 1, least=0) or 1
    function = metadata.integer("expert_gating_func", 0, least=0) or gating
    if function not in list(Gating):
        raise metadata.error("expert_gating_func", f"is {function}, which Stretto does not know")
    routing = Routing(
        experts=count,
        used=metadata.integer("expert_used_count", most=MAX_USED),
        scoring=Gating(function).name.lower(),
        normalises=metadata.flag("expert_weights_norm", normalises),
        scale=metadata.number("expert_weights_scale", 0, least=0) or 1.0,
        groups=groups,
        groups_used=metadata.integer("expert_group_used_count", 0, least=0) or groups,
        pruning=layer.config.pruning,
    )
    if not routing.is_valid:
        problem = f"does not suit {count} experts in {groups} groups"
        raise metadata.error("expert_used_count", problem)
    bias = weights.vector("exp_probs_b.bias", count, otherwise=0.0)
    factors = weights.vector("ffn_down_exps.scale", count, otherwise=1.0)
    logits = softcap(layer, linear(layer, "ffn_gate_inp", x, count), "router_logit_softcapping")
    return Route(logits, routing, bias, factors)


def _projections(
    layer: Module, name: str, count: int, columns: int, *heights: int
) -> list[Projection]:
    """The projections in a tensor that stacks, for each expert, matrices of these heights."""
    weights = layer.weights
    tensor = weights.tensor(f"{name}.weight", count, sum(heights), columns)
    bias = None
    if f"{name}.bias" in weights:
        bias = weights.tensor(f"{name}.bias", count, sum(heights)).values()
    projections = []
    first = 0
    for height in heights:
        own_bias = None if bias is None else bias[:, first : first + height]
        projections.append(Projection(Stack(tensor, count, first, height), own_bias))
        first += height
    return projections


def experts(
    layer: Module, x: Op, chosen: Route, activation: str = "swiglu", limit: float | None = None
) -> Op:
    """The weighted sum of the chosen experts' MLPs."""
    count = chosen.routing.experts
    size = layer.weights.tensor("ffn_down_exps.weight", count, x.width, None).columns
    if activation in UNGATED:
        ups = _projections(layer, "ffn_up_exps", count, x.width, size)
    elif "ffn_gate_up_exps.weight" in layer.weights:
        ups = _projections(layer, "ffn_gate_up_exps", count, x.width, size, size)
    else:
        ups = _projections(layer, "ffn_gate_exps", count, x.width, size)
        ups += _projections(layer, "ffn_up_exps", count, x.width, size)
    (down,) = _projections(layer, "ffn_down_exps", count, size, x.width)
    return Experts(x, chosen, activation, tuple(ups), down, limit)


def expert_of_weighted_input(layer: Module, x: Op) -> Op:
    """One expert for each row. The sigmoid of its logit weighs its input instead of its result."""
    plain = route(layer, x, gating=Gating.SIGMOID, normalises=False)
    routing = plain.routing
    if routing.used != 1 or routing.groups != 1 or plain.bias.any():
        problem = "does not suit this family, which runs one expert without groups or a bias"
        raise layer.metadata.error("expert_used_count", problem)
    weight = Slice(replace(plain, factors=np.ones_like(plain.factors)), first=1, size=1)
    # A softmax tells the largest logit where sigmoids round to 1. Normalised, its weight is 1.
    unweighted = replace(routing, scoring="softmax", normalises=True, scale=1.0)
    return experts(layer, x * weight, replace(plain, routing=unweighted))


def dense_or_experts(
    layer: Module,
    x: Op,
    activation: str = "swiglu",
    *,
    gating: Gating = Gating.SOFTMAX,
    normalises: bool = True,
) -> Op:
    """Whichever the layer's tensors show: a dense MLP, or experts with any shared expert."""
    if not has_experts(layer):
        return feed_forward(layer, x, activation)
    y = experts(layer, x, route(layer, x, gating=gating, normalises=normalises), activation)
    if "ffn_down_shexp.weight" not in layer.weights:
        return y
    shared = feed_forward(layer, x, activation, suffix="_shexp")
    if "ffn_gate_inp_shexp.weight" in layer.weights:
        gate = Linear(x, layer.weights.row("ffn_gate_inp_shexp.weight", x.width))
        shared *= Elementwise("sigmoid", gate)
    return y + shared
