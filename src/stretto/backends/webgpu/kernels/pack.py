"""Packing full f16 pages, as `formats.caches.packed` defines it. A thread is a lane of a panel."""

from collections.abc import Sequence
from itertools import pairwise

from stretto.backends.layout.pages import KVPanel
from stretto.backends.webgpu.kernels.functions import entry
from stretto.backends.webgpu.kernels.pages import Pages, code_words, words_in
from stretto.backends.webgpu.shader import Builder, Job, Shader, each, wgsl
from stretto.formats.caches import CacheFormat, subset


def _nearest(levels: Sequence[int]) -> str:
    """An expression of `y`: the number of the nearest level, and that level."""
    if not levels:
        return "vec2f(round(clamp(y, -128.0, 127.0)))"
    steps = (
        f"f32(y > {(low + high) / 2}) * vec2f(1, {high - low})" for low, high in pairwise(levels)
    )
    return " + ".join([f"vec2f(0, {levels[0]})", *steps])


# Viterbi's search. Each state carries the branches that led to it, the newest lowest.
_WALK = """
        var costs = vec4f(0.0, 1e30, 1e30, 1e30);
        var walks = vec4u();
        for (var step = 0; step < 32; step++) {
            let y = ys[4 * (step % 8) + step / 8];
            let errors = vec4f($levels) - y;
            let low = costs.xxyy + (errors * errors).$low;
            let high = costs.zzww + (errors * errors).$high;
            walks = 2u * select(walks.xxyy, walks.zzww, high < low) + vec4u(0u, 1u, 0u, 1u);
            costs = min(low, high);
        }
        var end = 0;
        for (var state = 1; state < 4; state++) { if costs[state] < costs[end] { end = state; } }
        for (var step = 0; step < 32; step++) {
            let row = 4 * (step % 8) + step / 8;
            let y = ys[row];
            let branches = walks[end] >> u32(31 - step);
            var options = array($options);
            let subset = 2u * ((branches ^ (branches >> 2u)) & 1u) + ((branches >> 1u) & 1u);
            let chosen = options[subset];
            codes[row] = 2u * u32(chosen.x) + (branches & 1u);
            levels[row * 33 + t] = chosen.y;
        }
"""
_ROUND = """
        for (var row = 0; row < 32; row++) {
            let y = ys[row];
            let chosen = $nearest;
            codes[row] = bitcast<u32>(i32(chosen.x));
            levels[row * 33 + t] = chosen.y;
        }
"""


def _encoding(format: CacheFormat) -> str:
    if not format.is_trellis:
        return wgsl(_ROUND, nearest=_nearest(format.levels))
    options = [f"({_nearest(format.levels[first::4])})" for first in range(4)]
    low, high = ("".join("xyzw"[subset(first + n)] for n in range(4)) for first in (0, 4))
    levels = ", ".join(f"{option}.y" for option in options)
    return wgsl(_WALK, levels=levels, low=low, high=high, options=", ".join(options))


_SHARED = """
var<workgroup> means: array<f32, $size>;
var<workgroup> factors: array<f32, 32>;
var<workgroup> levels: array<f32, 32 * 33>;
fn as_half(x: f32) -> f32 {
    return unpack2x16float(pack2x16float(vec2f(clamp(x, -65504.0, 65504.0)))).x;
}
fn ratio(x: f32, y: f32) -> f32 { return select(x / y, 0.0, y == 0.0); }
fn store_scales(at: i32, own: f32) {
    workgroupBarrier();
    factors[t] = own;
    workgroupBarrier();
    if t < 16 { $out[at + t] = pack2x16float(vec2f(factors[2 * t], factors[2 * t + 1])); }
    workgroupBarrier();
}
"""
_CENTRE = """
    for (var i = t; i < $size; i += 32) {
        var sum = 0.0;
        for (var position = 0; position < 32; position++) {
            sum += exact_key(at, position, i / 4)[i % 4];
        }
        means[i] = sum / 32.0;
    }
    workgroupBarrier();
    var peak = 0.0;
    for (var i = 0; i < $size; i++) { peak = max(peak, abs(means[i])); }
    let step = as_half(peak * (128.0 / 127.0)) / 128.0;
    workgroupBarrier();
    for (var i = t; i < $size; i += 32) {
        means[i] = round(clamp(ratio(means[i], step), -127.0, 127.0));
    }
    workgroupBarrier();
    for (var n = t; n <= $size / 4; n += 32) {
        var packed = select(0u, pack2x16float(vec2f(128.0 * step, 0.0)), n == 0);
        for (var i = max(4 * n - 2, 0); i < min(4 * n + 2, $size); i++) {
            packed |= (bitcast<u32>(i32(means[i])) & 255u) << u32(8 * ((i + 2) % 4));
        }
        $out[first + $means_at + n] = packed;
    }
    factor = step;
"""
_PANEL = """
fn ${name}_of(at: i32, position: i32, i: i32) -> f32 { return $element; }
fn pack_$name(at: i32, first: i32) {
    $centre
    var squares = 0.0;
    for (var i = 0; i < $size; i++) { let x = ${name}_of(at, t, i); squares += x * x; }
    let deviation = sqrt(squares / $size);
    squares = 0.0;
    for (var run = 0; run < $size / 32; run++) {
        var own = ratio($spread, deviation);
        if $spread == 0.0 {
            var peak = 0.0;
            for (var i = 0; i < 32; i++) {
                let x = ${name}_of(at, t, 32 * run + i);
                peak = select(peak, x, abs(x) > abs(peak));
            }
            store_scales(first + $scales_at + 16 * run, as_half(-peak));
            own = ratio(128.0, as_half(-peak));
        }
        factors[t] = own;
        workgroupBarrier();
        var ys: array<f32, 32>;
        var codes: array<u32, 32>;
        for (var row = 0; row < 32; row++) {
            ys[row] = ${name}_of(at, $position, 32 * run + $channel) * factors[$position];
        }
        $encoding
        $store
        workgroupBarrier();
        for (var i = 0; i < 32; i++) { squares += levels[$level_at] * levels[$level_at]; }
        workgroupBarrier();
    }
    if $spread > 0.0 {
        let scale = deviation / sqrt(squares / $size) * 128.0 * $gain;
        store_scales(first + $scales_at, as_half(scale));
    }
}
"""
_COPY = """
fn pack_$name(at: i32, first: i32) {
    for (var i = t; i < $words; i += 32) { $out[first + i] = $exact[at + $offset + i]; }
}
"""
_STORE = """
        for (var n = 0; n < $width; n++) {
            var packed = 0u;
            for (var row = n * 32 / $width; row < (n + 1) * 32 / $width; row++) {
                let shift = u32(8 * (row % 4) + row / 4 * $width % 8);
                packed |= ((codes[row] >> ${below}u) & ${mask}u) << shift;
            }
            $out[first + (run * $bits + $before + n) * 32 + t] = packed;
        }
"""


def _panel(panel: KVPanel, name: str, exact: str, exact_from: int, out: str) -> str:
    format, size = panel.format, panel.size
    if format.is_float:
        return wgsl(
            _COPY, name=name, words=words_in(panel), out=out, exact=exact, offset=exact_from
        )
    element = (
        "exact_key(at, position, i / 4)[i % 4]"
        if panel.is_keys
        else "exact_value(at, position / 4, i)[position % 4]"
    )
    stores = (
        wgsl(
            _STORE,
            width=width,
            below=sum(format.fields[n + 1 :]),
            mask=2**width - 1,
            out=out,
            bits=format.bits,
            before=sum(format.fields[:n]),
        )
        for n, width in enumerate(format.fields)
    )
    return wgsl(
        _PANEL,
        name=name,
        element=element + " - means[i] * factor" * panel.has_means,
        centre=wgsl(_CENTRE, size=size, out=out, means_at=code_words(panel) + 16 * panel.groups)
        * panel.has_means,
        size=size,
        spread=float(format.spread),
        gain=format.gain,
        scales_at=code_words(panel),
        position="t" if panel.is_keys else "row",
        channel="row" if panel.is_keys else "t",
        level_at="i * 33 + t" if panel.is_keys else "t * 33 + i",
        encoding=_encoding(format),
        store="".join(stores),
    )


def pack(builder: Builder, exact: Pages, packed: Pages) -> Job:
    shader, layout = Shader(builder), packed.layout
    exact.read(shader, "exact")
    source, out = shader.bind(exact.array, "u32"), packed.bind(shader, "packed", writes=True)
    text = wgsl(_SHARED, size=layout.keys.size, out=out) + _panel(
        layout.keys, "keys", source, 0, out
    )
    body = each("let of_@ = word(word(HEADER_FULL_AT) + 2 * group.y + @);", 2)
    body += "let at = exact_at(of_0, of_1, group.x); let first = packed_at(of_0, of_1, group.x);"
    body += "pack_keys(at, first);"
    if not layout.is_latent:
        text += _panel(layout.values, "values", source, words_in(exact.layout.keys), out)
        body += f"pack_values(at, first + {words_in(layout.keys)});"
    return shader.job(
        text + entry(builder.adapter, 32, body), lambda shape: (layout.heads, shape.full, 1)
    )
