"""A feed-forward layer of experts."""

from itertools import accumulate

from stretto.formats.model_file import Stack
from stretto.graph.experts import MAX_EXPERTS, MAX_USED, Experts, Projection, Route, Routing
from stretto.graph.ops import Elementwise, Linear, Op
from stretto.models.config import Config
from stretto.models.layers import capped, feed_forward, linear
from stretto.models.weights import Weights

SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # as `expert_gating_func` names them
_SCORINGS = {SOFTMAX: "softmax", SIGMOID: "sigmoid", ROOT_SOFTPLUS: "root_softplus"}


def has_experts(w: Weights) -> bool:
    return "ffn_gate_inp.weight" in w


def route(c: Config, w: Weights, x: Op, *, gating: int = SOFTMAX, normalises: bool = True) -> Route:
    """The keywords hold where the file is silent."""
    meta, most = c.meta, c.meta.integer("expert_count", most=MAX_EXPERTS)
    count = min(w.tensor("ffn_gate_inp.weight", None, x.width).rows, most)
    groups = meta.integer("expert_group_count", 1, least=0) or 1
    gating = meta.integer("expert_gating_func", 0, least=0) or gating
    if gating not in _SCORINGS:
        raise meta.error("expert_gating_func", f"is {gating}, which Stretto does not know")
    routing = Routing(
        experts=count,
        used=meta.integer("expert_used_count", most=MAX_USED),
        scoring=_SCORINGS[gating],
        normalises=meta.flag("expert_weights_norm", normalises),
        scale=meta.number("expert_weights_scale", 0, least=0) or 1.0,
        groups=groups,
        groups_used=meta.integer("expert_group_used_count", 0, least=0) or groups,
        pruning=c.pruning,
    )
    if not routing.is_sound:
        raise meta.error("expert_used_count", f"does not suit {count} experts in {groups} groups")
    bias = w.vector("exp_probs_b.bias", count, otherwise=0.0)
    factors = w.vector("ffn_down_exps.scale", count, otherwise=1.0)
    return Route(
        capped(c, linear(w, "ffn_gate_inp", x, count)[0], "router"), routing, bias, factors
    )


def _projections(
    w: Weights, name: str, count: int, columns: int, *heights: int
) -> list[Projection]:
    """Of a tensor that stacks matrices of these heights for each expert."""
    tensor, total = w.tensor(f"{name}.weight", count, sum(heights), columns), sum(heights)
    bias = w.tensor(f"{name}.bias", count, total).values() if f"{name}.bias" in w else None
    return [
        Projection(
            Stack(tensor, count, first, height),
            None if bias is None else bias[:, first : first + height],
        )
        for first, height in zip(accumulate(heights, initial=0), heights, strict=False)
    ]


def experts(
    w: Weights, x: Op, chosen: Route, function: str = "swiglu", limit: float | None = None
) -> Op:
    count = chosen.routing.experts
    hidden = w.tensor("ffn_down_exps.weight", count, x.width, None).columns
    if "ffn_gate_up_exps.weight" in w and function != "relu2":
        ups = _projections(w, "ffn_gate_up_exps", count, x.width, hidden, hidden)
    else:
        names = ["ffn_up_exps"] if function == "relu2" else ["ffn_gate_exps", "ffn_up_exps"]
        ups = [_projections(w, name, count, x.width, hidden)[0] for name in names]
    (down,) = _projections(w, "ffn_down_exps", count, hidden, x.width)
    return Experts(x, chosen, function, tuple(ups), down, limit)


def dense_or_experts(
    c: Config, w: Weights, x: Op, *, gating: int = SOFTMAX, normalises: bool = True
) -> Op:
    """Gated by SiLU, with any expert that all rows share."""
    if not has_experts(w):
        return feed_forward(c, w, x)
    y = experts(w, x, route(c, w, x, gating=gating, normalises=normalises))
    if "ffn_down_shexp.weight" not in w:
        return y
    shared = feed_forward(c, w, x, suffix="_shexp")
    if "ffn_gate_inp_shexp.weight" in w:
        shared *= Elementwise("sigmoid", Linear(x, w.row("ffn_gate_inp_shexp.weight", x.width)))
    return y + shared
