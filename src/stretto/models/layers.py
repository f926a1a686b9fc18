"""The layers that families share."""

import numpy as np

from stretto.graph.attention import Attention, KeyValues, Rope, Rotations
from stretto.graph.functions import LIMITS
from stretto.graph.ops import Elementwise, Embed, Linear, Norm, Op
from stretto.graph.step import Window
from stretto.models.config import Config
from stretto.models.rope import plain_frequencies, scaled_rotations
from stretto.models.weights import Weights

MAX_VOCABULARY = 1 << 24  # an f32 holds every id


def embed(c: Config, w: Weights) -> Op:
    table = w.tensor("token_embd.weight", None, c.hidden_size)
    if table.rows > MAX_VOCABULARY:
        raise c.meta.error("vocab_size", f"is over {MAX_VOCABULARY}")
    return Embed(table)


def rotations(c: Config, w: Weights) -> Rotations:
    if c.rotated % 2 or c.rotated > c.key_size:
        raise c.meta.error("rope.dimension_count", f"is {c.rotated}, for heads of {c.key_size}")
    return scaled_rotations(c.meta, w, c.rotated, c.context)


def window_rotations(c: Config, size: int) -> Rotations:
    """Those of windowed layers with heads of this size, which are never stretched."""
    turned = c.meta.integer("rope.dimension_count_swa", size, least=2, most=size) // 2 * 2
    return Rotations(plain_frequencies(c.meta.number("rope.freq_base_swa", 1e4, least=1), turned))


def norm(c: Config, w: Weights, name: str, x: Op, size: int | None = None) -> Op:
    return Norm(x, w.vector(f"{name}.weight", size or x.width), c.epsilon, w.prefix + name)


def plain_norm(c: Config, x: Op, size: int) -> Op:
    return Norm(x, np.ones(size, np.float32), c.epsilon)


def linear(w: Weights, name: str, x: Op, *widths: int) -> list[Op]:
    """The products of `x` with a matrix that stacks outputs of these widths, with any bias."""
    matrix, total = w.tensor(f"{name}.weight", sum(widths), x.width), sum(widths)
    bias = w.vector(f"{name}.bias", total) if f"{name}.bias" in w else None
    results, first = [], 0
    for width in widths:
        y: Op = Linear(x, matrix.slice(first, width))
        results.append(y if bias is None else y + bias[first : first + width])
        first += width
    return results


def project_heads(c: Config, w: Weights, x: Op, query_size: int = 0) -> list[Op]:
    """Queries, keys and values."""
    queries = c.heads * (query_size or c.key_size)
    widths = (queries, c.kv_heads * c.key_size, c.kv_heads * c.value_size)
    if "attn_qkv.weight" in w:
        return linear(w, "attn_qkv", x, *widths)
    return [linear(w, f"attn_{n}", x, size)[0] for n, size in zip("qkv", widths, strict=True)]


def cached(c: Config, keys: Op, values: Op, window: Window = None) -> KeyValues:
    return KeyValues(keys, values, c.kv_heads, window if window and window < c.context else None)


def attention(
    c: Config,
    w: Weights,
    x: Op,
    angles: Rotations | None,
    *,
    interleaved: bool = False,
    head_norms: bool = False,
    has_sinks: bool = False,
    window: Window = None,
    scale: float | None = None,
    query_angles: Rotations | None = None,
) -> Op:
    q, k, v = project_heads(c, w, x)
    if head_norms:
        q, k = norm(c, w, "attn_q_norm", q, c.key_size), norm(c, w, "attn_k_norm", k, c.key_size)
    if angles:
        q = Rope(q, query_angles or angles, c.key_size, interleaved)
        k = Rope(k, angles, c.key_size, interleaved)
    sinks = w.vector("attn_sinks.weight", c.heads) if has_sinks else None
    heads = Attention(q, cached(c, k, v, window), scale or c.key_size**-0.5, sinks)
    return linear(w, "attn_output", heads, c.hidden_size)[0]


def feed_forward(
    c: Config,
    w: Weights,
    x: Op,
    function: str = "swiglu",
    suffix: str = "",
    limit: float | None = None,
) -> Op:
    """down(function(gate(x), up(x))); relu2 has no gate. A shared expert has a suffix."""
    gate, up, down = (f"ffn_{name}{suffix}" for name in ("gate", "up", "down"))
    hidden = w.tensor(
        f"{down}.weight", c.hidden_size, None if suffix else c.intermediate_size or None
    ).columns
    if function == "relu2":
        arguments = linear(w, up, x, hidden)
    elif f"{gate}.weight" in w:
        arguments = linear(w, gate, x, hidden) + linear(w, up, x, hidden)
    else:
        arguments = linear(w, up, x, hidden, hidden)
    if limit:
        arguments = [
            Elementwise(name, y, limit) for name, y in zip(LIMITS, arguments, strict=False)
        ]
    return linear(w, down, Elementwise(function, *arguments), c.hidden_size)[0]


def output_layer(c: Config, w: Weights, x: Op) -> Op:
    vocabulary = w.tensor("token_embd.weight", None, c.hidden_size).rows
    return linear(w, "output" if "output.weight" in w else "token_embd", x, vocabulary)[0]


def logits(c: Config, w: Weights, x: Op) -> Op:
    return output_layer(c, w, norm(c, w, "output_norm", x))


def capped(c: Config, y: Op, kind: str = "final") -> Op:
    cap = c.meta.number(f"{kind}_logit_softcapping", 0, least=0)
    return Elementwise("tanh", y * (1 / cap)) * cap if cap else y
