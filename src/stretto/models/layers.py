"""The sizes and layers that families share."""

from dataclasses import dataclass, replace

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Attention, Embed, KeyValues, Linear, Map, Norm, Op, Rope, Rotations
from stretto.graph.program import wanted
from stretto.graph.step import Window
from stretto.models.rope import scaled_rotations
from stretto.models.weights import Weights

_SIZES = ("head_count", "head_count_kv", "feed_forward_length")
MAX_VOCABULARY = 1 << 24  # an f32 holds every id


@dataclass(frozen=True)
class Config:
    meta: Metadata  # under the architecture's name, for what only one family has
    context: int  # that the user asked for
    layers: int
    width: int
    hidden: int  # of the feed-forward network
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rotated: int  # values of a head that RoPE turns
    epsilon: float

    @staticmethod
    def read(meta: Metadata, context: int) -> "Config":
        # Some files list for each layer what is the same in all.
        alike = {
            k: v[0]
            for k, v in meta.values.items()
            if k.endswith(_SIZES) and isinstance(v, list) and len(set(v)) == 1
        }
        meta = replace(meta, values={**meta.values, **alike})
        width, attention = meta.integer("embedding_length"), meta.under("attention")
        heads = attention.integer("head_count", most=1024)
        kv_heads = attention.integer("head_count_kv", heads)
        key_size = attention.integer("key_length", width // heads, most=4096)
        rotated = meta.integer("rope.dimension_count", key_size)
        if heads % kv_heads:
            raise attention.error("head_count_kv", f"does not divide the {heads} heads")
        if rotated % 2 or not 0 < rotated <= key_size <= 4096:
            raise meta.error("rope.dimension_count", f"is {rotated}, for heads of {key_size}")
        if not attention.flag("causal", True):
            raise attention.error("causal", "is false: this model does not generate text")
        return Config(
            meta=meta,
            context=context,
            layers=meta.integer("block_count", most=1024),
            width=width,
            hidden=meta.integer("feed_forward_length"),
            heads=heads,
            kv_heads=kv_heads,
            key_size=key_size,
            value_size=attention.integer("value_length", width // heads, most=4096),
            rotated=rotated,
            epsilon=attention.number("layer_norm_rms_epsilon", least=0),
        )

    def windows(self, period: int = 0) -> list[Window]:
        """Each layer's window. Unless the file says otherwise, each `period`-th layer has none."""
        attention, key = self.meta.under("attention"), "sliding_window_pattern"
        window = attention.integer("sliding_window", 0, least=0) or None
        if isinstance(attention.get(key), list):
            pattern = attention.get(key)
            if len(pattern) != self.layers:
                raise attention.error(key, f"does not cover the {self.layers} layers")
        else:
            period = attention.integer(key, period, least=0)
            pattern = [not period or (layer + 1) % period for layer in range(self.layers)]
        return [window if windowed else None for windowed in pattern]


def embed(c: Config, w: Weights) -> Op:
    table = w.tensor("token_embd.weight", None, c.width)
    if table.rows > MAX_VOCABULARY:
        raise c.meta.error("vocab_size", f"is over {MAX_VOCABULARY}")
    return Embed(table)


def rotations(c: Config, w: Weights) -> Rotations:
    return scaled_rotations(c.meta, w, c.rotated, c.context)


def norm(c: Config, w: Weights, name: str, x: Op, size: int | None = None) -> Op:
    return Norm(x, w.vector(f"{name}.weight", size or x.width), c.epsilon)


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


def attention(
    c: Config,
    w: Weights,
    x: Op,
    angles: Rotations,
    *,
    adjacent: bool = False,
    head_norms: bool = False,
    window: Window = None,
    scale: float | None = None,
    query_angles: Rotations | None = None,
) -> Op:
    widths = (c.heads * c.key_size, c.kv_heads * c.key_size, c.kv_heads * c.value_size)
    if "attn_qkv.weight" in w:
        q, k, v = linear(w, "attn_qkv", x, *widths)
    else:
        q, k, v = (
            linear(w, f"attn_{n}", x, size)[0] for n, size in zip("qkv", widths, strict=True)
        )
    if head_norms:
        q, k = norm(c, w, "attn_q_norm", q, c.key_size), norm(c, w, "attn_k_norm", k, c.key_size)
    q = Rope(q, query_angles or angles, c.key_size, adjacent)
    k = Rope(k, angles, c.key_size, adjacent)
    cache = KeyValues(k, v, c.kv_heads, window if window and window < c.context else None)
    return linear(w, "attn_output", Attention(q, cache, scale or c.key_size**-0.5), c.width)[0]


def feed_forward(c: Config, w: Weights, x: Op, activation: str = "silu") -> Op:
    if "ffn_gate.weight" in w:
        gate, up = linear(w, "ffn_gate", x, c.hidden) + linear(w, "ffn_up", x, c.hidden)
    else:
        gate, up = linear(w, "ffn_up", x, c.hidden, c.hidden)
    return linear(w, "ffn_down", Map(activation, gate) * up, c.width)[0]


def logits(c: Config, w: Weights, x: Op) -> Op:
    vocabulary = w.tensor("token_embd.weight", None, c.width).rows
    head = "output" if "output.weight" in w else "token_embd"
    return linear(w, head, norm(c, w, "output_norm", wanted(x)), vocabulary)[0]
