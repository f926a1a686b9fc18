"""Heads on their way into attention: QK norm, RoPE, and writing keys and values to the KV cache.

A workgroup handles one head of one row at a time, in the workgroup array `head`. For a quantised
KV cache, the head is also rotated into the cache's basis (formats/caches.py).
"""

import numpy as np

from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.kernels.pages import Pages, pairs_in, words_in
from stretto.backends.webgpu.kernels.rows import norm_statistics
from stretto.backends.webgpu.kernels.templates import wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.formats.caches import Basis
from stretto.graph.attention import KeyValues, Rope
from stretto.graph.ops import Norm, Op

THREADS = 64

# The fast Walsh-Hadamard transform of each block of `head`, in place.
_HADAMARD = """
    for (var distance = 1; distance < $block; distance *= 2) {
        for (var pair = t; pair < $width / 2; pair += THREADS) {
            let low = pair / distance * 2 * distance + pair % distance;
            let a = head[low];
            let b = head[low + distance];
            head[low] = a + b;
            head[low + distance] = a - b;
        }
        workgroupBarrier();
    }
"""
# A basis may hold several copies of the head, each padded with zeros to `$padded_size`.
_LOAD_HEAD = """
fn load_$name(row: i32, head_index: i32) {
    workgroupBarrier();
    mean = 0.0;
    $norm_statistics
    for (var i = t; i < $padded_width; i += THREADS) {
        var x = 0.0;
        if i < $width && i % $padded_size < $size {
            x = $value(row, head_index * $size + i % $padded_size) $times_sign;
        }
        head[i] = x;
    }
    workgroupBarrier();
    $hadamard
}
"""


def declare_head(builder: Builder, size: int) -> str:
    """Declare `head`, with room to pad it to whole quads, and the reductions that a norm needs."""
    return f"var<workgroup> head: array<f32, {size + 4}>;" + reductions(builder.adapter, THREADS)


def hadamard(basis: Basis | None) -> str:
    """Statements that apply the basis's Hadamard transform to `head`, if there is a basis."""
    return wgsl(_HADAMARD, block=basis.block, width=basis.width) if basis else ""


def times_sign(shader: Shader, basis: Basis | None) -> str:
    """The end of a product that applies the basis's random sign, and its scale, to channel `i`."""
    if not basis:
        return ""
    signs = np.concatenate([basis.signs(sketch) for sketch in range(basis.sketches)])
    return f"* {shader.constant(signs * basis.norm)}[i]"


def define_head_loader(shader: Shader, name: str, op: Op, size: int, basis: Basis | None) -> None:
    """Define `load_NAME(row, head_index)`, which leaves that head of `op` in `head`.

    A RoPE of the head, and a norm of the head before it, are fused in.
    """
    has_one_reader = shader.builder.has_one_reader
    before_rope = op
    if isinstance(op, Rope) and op.head_size == size and has_one_reader(op):
        before_rope = op.x
    statistics = ""
    if (
        isinstance(before_rope, Norm)
        and len(before_rope.weight) == size
        and has_one_reader(before_rope)
    ):
        statistics = norm_statistics(shader, before_rope, f"head_index * {size}")
    width = basis.width if basis else size
    shader.add(
        _LOAD_HEAD,
        name=name,
        norm_statistics=statistics,
        width=width,
        padded_width=width + -width % 4,
        size=size,
        padded_size=basis.padded if basis else size,
        value=shader.value(op),
        times_sign=times_sign(shader, basis),
        hadamard=hadamard(basis),
    )


# What is not a number is stored as 0, because a weight of 0 must cancel whatever a page holds.
STORABLE = """
fn storable(x: f32) -> f32 { return select(0.0, clamp(x, -F16_MAX, F16_MAX), is_finite(x)); }
"""
_F16_PAIR = """
fn f16_pair(pair: i32) -> u32 {
    return pack2x16float(vec2f(storable(head[2 * pair]), storable(head[2 * pair + 1])));
}
"""
_STORE_KEY = """
    let span = row_field(group.y, ROW_SPAN);
    let index = word(span + SPAN_START) + row_field(group.y, ROW_INDEX);
    let head_at = f16_at(span, index / PAGE, group.x);
    load_key(group.y, group.x);
    for (var pair = t; pair < $pairs; pair += THREADS) {
        $cache[head_at + PAGE * pair + index % PAGE] = f16_pair(pair);
    }
"""
_STORE_VALUE = """
    load_value(group.y, group.x);
    for (var pair = t; pair < $pairs; pair += THREADS) {
        $cache[head_at + $values_offset + index % PAGE * $pairs + pair] = f16_pair(pair);
    }
"""


def store(builder: Builder, op: KeyValues, pages: Pages) -> Job:
    """Write each row's keys and values to its f16 page. The grid is (KV head, row)."""
    shader = Shader(builder)
    layout = pages.layout
    key_basis, value_basis = op.bases
    cache = pages.bind(shader, "f16", writes=True)
    define_head_loader(shader, "key", op.keys, op.key_size, key_basis)
    body = wgsl(_STORE_KEY, pairs=pairs_in(layout.keys), cache=cache)
    if isinstance(op.values, Op):
        define_head_loader(shader, "value", op.values, op.value_size, value_basis)
        body += wgsl(
            _STORE_VALUE,
            pairs=pairs_in(layout.values),
            cache=cache,
            values_offset=words_in(layout.keys),
        )
    helpers = declare_head(builder, max(op.stored_sizes)) + STORABLE + _F16_PAIR
    main = helpers + entry(builder.adapter, THREADS, body)
    return shader.job(main, lambda shape: (op.heads, shape.rows, 1))


# A copy is (span, old index, new index). One copy may overwrite the source of an earlier one, but
# each thread has the same words of every position, so the copies keep their order.
_COPY_KEPT = """
    for (var copy = 0; copy < word(HEADER_COPIES); copy++) {
        let copy_at = word(HEADER_COPIES_AT) + 3 * copy;
        let old_index = word(copy_at + 1);
        let new_index = word(copy_at + 2);
        let old_at = f16_at(word(copy_at), old_index / PAGE, group.x);
        let new_at = f16_at(word(copy_at), new_index / PAGE, group.x);
        for (var i = t; i < $key_pairs; i += THREADS) {
            $cache[new_at + PAGE * i + new_index % PAGE] =
                $cache[old_at + PAGE * i + old_index % PAGE];
        }
        for (var i = PAGE * $key_pairs + t; i < PAGE * $key_pairs + $value_pairs; i += THREADS) {
            $cache[new_at + new_index % PAGE * $value_pairs + i] =
                $cache[old_at + old_index % PAGE * $value_pairs + i];
        }
    }
"""


def copy_kept(builder: Builder, pages: Pages) -> Job:
    """Move the accepted rows of draft trees to consecutive positions. A workgroup has one head."""
    shader = Shader(builder)
    layout = pages.layout
    body = wgsl(
        _COPY_KEPT,
        cache=pages.bind(shader, "f16", writes=True),
        key_pairs=pairs_in(layout.keys),
        value_pairs=0 if layout.is_latent else pairs_in(layout.values),
    )
    main = entry(builder.adapter, THREADS, body)
    return shader.job(main, lambda shape: (layout.heads, min(shape.copies, 1), 1))
