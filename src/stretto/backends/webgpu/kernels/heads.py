"""Heads on their way into attention: normalised, rotated, and for keys and values, stored."""

import numpy as np

from stretto.backends.webgpu.kernels.functions import entry, reductions
from stretto.backends.webgpu.kernels.pages import Pages, pairs_in, words_in
from stretto.backends.webgpu.kernels.rows import find_factor
from stretto.backends.webgpu.shader import Builder, Job, Shader, wgsl
from stretto.formats.caches import Basis
from stretto.graph.attention import KeyValues, Rope
from stretto.graph.ops import Norm, Op

THREADS = 64

_HADAMARD = """
    for (var half = 1; half < $block; half *= 2) {
        for (var pair = t; pair < $width / 2; pair += 64) {
            let low = pair / half * 2 * half + pair % half;
            let a = head[low]; let b = head[low + half];
            head[low] = a + b; head[low + half] = a - b;
        }
        workgroupBarrier();
    }
"""
_LOAD = """
fn load_$name(row: i32, number: i32) {
    workgroupBarrier();
    $norm
    for (var i = t; i < $room; i += 64) {
        var x = 0.0;
        if i < $width && i % $padded < $size {
            x = $value(row, number * $size + i % $padded) $signed;
        }
        head[i] = x;
    }
    workgroupBarrier();
    $turn
}
"""


def shared_head(builder: Builder, size: int) -> str:
    return f"var<workgroup> head: array<f32, {size + 4}>;" + reductions(builder.adapter, THREADS)


def hadamard(basis: Basis) -> str:
    return wgsl(_HADAMARD, block=basis.block, width=basis.width)


def signs(shader: Shader, basis: Basis) -> str:
    return shader.constant(
        np.concatenate(list(map(basis.signs, range(basis.sketches)))) * basis.norm
    )


def load_head(shader: Shader, name: str, op: Op, size: int, basis: Basis | None) -> None:
    """Defines `load_name(row, number)`, which leaves that head in shared memory."""
    inner, norm, is_private = op, "", shader.builder.is_private
    if isinstance(op, Rope) and op.head_size == size and is_private(op):
        inner = op.x
    if isinstance(inner, Norm) and len(inner.weight) == size and is_private(inner):
        norm = find_factor(shader, inner, THREADS, f"number * {size}")
    width = basis.width if basis else size
    shader.add(
        _LOAD,
        name=name,
        norm="mean = 0.0;" + norm,
        room=width + -width % 4,
        width=width,
        padded=basis.padded if basis else size,
        size=size,
        value=shader.value(op),
        signed=f"* {signs(shader, basis)}[i]" if basis else "",
        turn=hadamard(basis) if basis else "",
    )


# What is not a number is stored as 0: a weight of 0 must cancel whatever a page holds.
STORED = """
fn stored(x: f32) -> f32 { return select(0.0, clamp(x, -65504.0, 65504.0), is_finite(x)); }
"""
_PAIR = """
fn pair(n: i32) -> u32 {
    return pack2x16float(vec2f(stored(head[2 * n]), stored(head[2 * n + 1])));
}
"""
_STORE = """
    let span = of_row(group.y, ROW_SPAN);
    let index = word(span + OF_START) + of_row(group.y, ROW_INDEX);
    let at = exact_at(span, index / 32, group.x);
    load_key(group.y, group.x);
    for (var n = t; n < $pairs; n += 64) { $cache[at + 32 * n + index % 32] = pair(n); }
"""
_STORE_VALUE = """
    load_value(group.y, group.x);
    for (var n = t; n < $pairs; n += 64) {
        $cache[at + $first + index % 32 * $pairs + n] = pair(n);
    }
"""


def store(builder: Builder, op: KeyValues, pages: Pages) -> Job:
    shader, layout = Shader(builder), pages.layout
    cache = pages.bind(shader, "exact", writes=True)
    load_head(shader, "key", op.keys, op.key_size, op.bases[0])
    body = wgsl(_STORE, pairs=pairs_in(layout.keys), cache=cache)
    if isinstance(op.values, Op):
        load_head(shader, "value", op.values, op.value_size, op.bases[1])
        body += wgsl(
            _STORE_VALUE, pairs=pairs_in(layout.values), cache=cache, first=words_in(layout.keys)
        )
    main = (
        shared_head(builder, max(op.stored_sizes))
        + STORED
        + _PAIR
        + entry(builder.adapter, THREADS, body)
    )
    return shader.job(main, lambda shape: (op.heads, shape.rows, 1))


# A thread has the same words of every position, so the copies keep their order.
_COPY = """
    for (var n = 0; n < word(HEADER_COPIES); n++) {
        let copy = word(HEADER_COPIES_AT) + 3 * n;
        let old = word(copy + 1); let fresh = word(copy + 2);
        let source = exact_at(word(copy), old / 32, group.x);
        let to = exact_at(word(copy), fresh / 32, group.x);
        for (var i = t; i < $keys; i += 64) {
            $cache[to + 32 * i + fresh % 32] = $cache[source + 32 * i + old % 32];
        }
        for (var i = 32 * $keys + t; i < 32 * $keys + $values; i += 64) {
            $cache[to + fresh % 32 * $values + i] = $cache[source + old % 32 * $values + i];
        }
    }
"""


def copy_kept(builder: Builder, pages: Pages) -> Job:
    shader, layout = Shader(builder), pages.layout
    values = 0 if layout.is_latent else pairs_in(layout.values)
    body = wgsl(
        _COPY,
        cache=pages.bind(shader, "exact", writes=True),
        keys=pairs_in(layout.keys),
        values=values,
    )
    return shader.job(
        entry(builder.adapter, THREADS, body), lambda shape: (layout.heads, min(shape.copies, 1), 1)
    )
