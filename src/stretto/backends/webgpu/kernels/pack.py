"""Quantising full f16 pages of the KV cache, as `formats.caches.packed` defines it.

One workgroup of 32 threads quantises one head of one page, in runs of 32 channels. Each thread
encodes one lane of the panel: a position of the keys, or a channel of the values. For finding
scales, a thread is always a position.
"""

from collections.abc import Sequence
from itertools import pairwise

from stretto.backends.layout.pages import KVPanel
from stretto.backends.webgpu.kernels.functions import entry
from stretto.backends.webgpu.kernels.pages import Pages, means_offset, scales_offset, words_in
from stretto.backends.webgpu.kernels.templates import wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.formats.caches import RUN, CacheFormat, subset

_THREADS = RUN


def _nearest(levels: Sequence[int]) -> str:
    """An expression for the level nearest to `y`, as vec2f(its code, the level)."""
    if not levels:
        return "vec2f(round(clamp(y, -128.0, 127.0)))"
    steps = (
        f"f32(y > {(low + high) / 2}) * vec2f(1, {high - low})" for low, high in pairwise(levels)
    )
    return " + ".join([f"vec2f(0, {levels[0]})", *steps])


# Both encoders turn the lane's `scaled` values into `codes`, and note the levels that they chose.
_ENCODE_NEAREST = """
        for (var row = 0; row < 32; row++) {
            let y = scaled[row];
            let chosen = $nearest;
            codes[row] = bitcast<u32>(i32(chosen.x));
            levels[row * 33 + t] = chosen.y;
        }
"""
# The Viterbi search over a trellis of four states. Each state carries the branches that led to it,
# with the newest in the lowest bit.
_ENCODE_TRELLIS = """
        var costs = vec4f(0.0, 1e30, 1e30, 1e30);
        var paths = vec4u();
        for (var step = 0; step < 32; step++) {
            let y = scaled[4 * (step % 8) + step / 8];
            let errors = vec4f($subset_levels) - y;
            let low = costs.xxyy + (errors * errors).$low_subsets;
            let high = costs.zzww + (errors * errors).$high_subsets;
            paths = 2u * select(paths.xxyy, paths.zzww, high < low) + vec4u(0u, 1u, 0u, 1u);
            costs = min(low, high);
        }
        var end = 0;
        for (var state = 1; state < 4; state++) { if costs[state] < costs[end] { end = state; } }
        for (var step = 0; step < 32; step++) {
            let row = 4 * (step % 8) + step / 8;
            let y = scaled[row];
            let branches = paths[end] >> u32(31 - step);
            var nearest_by_subset = array($nearest_by_subset);
            let subset = 2u * ((branches ^ (branches >> 2u)) & 1u) + ((branches >> 1u) & 1u);
            let chosen = nearest_by_subset[subset];
            codes[row] = 2u * u32(chosen.x) + (branches & 1u);
            levels[row * 33 + t] = chosen.y;
        }
"""


def _encoder(format: CacheFormat) -> str:
    if not format.is_trellis:
        return wgsl(_ENCODE_NEAREST, nearest=_nearest(format.levels))
    nearest_by_subset = [f"({_nearest(format.levels[first::4])})" for first in range(4)]
    # Each state is reached in two ways. A swizzle gives the subset of levels on each of them.
    swizzle = "".join("xyzw"[subset(branches)] for branches in range(8))
    return wgsl(
        _ENCODE_TRELLIS,
        subset_levels=", ".join(f"{nearest}.y" for nearest in nearest_by_subset),
        low_subsets=swizzle[:4],
        high_subsets=swizzle[4:],
        nearest_by_subset=", ".join(nearest_by_subset),
    )


_HELPERS = """
var<workgroup> means: array<f32, $key_size>;
var<workgroup> by_position: array<f32, PAGE>;
var<workgroup> levels: array<f32, 32 * 33>;  // [row][lane], with a gap against bank conflicts
fn round_to_f16(x: f32) -> f32 {
    return unpack2x16float(pack2x16float(vec2f(clamp(x, -F16_MAX, F16_MAX)))).x;
}
fn ratio(x: f32, y: f32) -> f32 { return select(x / y, 0.0, y == 0.0); }
// All threads call it together, each with its position's scale.
fn store_scales(at: i32, scale: f32) {
    workgroupBarrier();
    by_position[t] = scale;
    workgroupBarrier();
    if t < 16 { $out[at + t] = pack2x16float(vec2f(by_position[2 * t], by_position[2 * t + 1])); }
    workgroupBarrier();
}
"""
# Each channel's mean over the page is stored as a signed byte, behind one f16 scale. Afterwards the
# mean of channel i is `means[i] * factor`.
_STORE_MEANS = """
    for (var i = t; i < $size; i += THREADS) {
        var sum = 0.0;
        for (var position = 0; position < PAGE; position++) {
            sum += f16_key(source_at, position, i / 4)[i % 4];
        }
        means[i] = sum / 32.0;
    }
    workgroupBarrier();
    var peak = 0.0;
    for (var i = 0; i < $size; i++) { peak = max(peak, abs(means[i])); }
    let mean_scale = round_to_f16(peak * (128.0 / 127.0)) / 128.0;
    workgroupBarrier();
    for (var i = t; i < $size; i += THREADS) {
        means[i] = round(clamp(ratio(means[i], mean_scale), -127.0, 127.0));
    }
    workgroupBarrier();
    for (var n = t; n <= $size / 4; n += THREADS) {
        var bits = select(0u, pack2x16float(vec2f(128.0 * mean_scale, 0.0)), n == 0);
        for (var i = max(4 * n - 2, 0); i < min(4 * n + 2, $size); i++) {
            bits |= (bitcast<u32>(i32(means[i])) & 255u) << u32(8 * ((i + 2) % 4));
        }
        $out[panel_at + $means_offset + n] = bits;
    }
    factor = mean_scale;
"""
# A format with a spread has one scale for each position, which preserves the head's length. Any
# other has one for each run of a position, which puts the run's peak at the lowest level.
_QUANTISE_PANEL = """
fn ${name}_element(source_at: i32, position: i32, i: i32) -> f32 { return $element; }
fn quantise_$name(source_at: i32, panel_at: i32) {
    $store_means
    var squares = 0.0;
    for (var i = 0; i < $size; i++) {
        let x = ${name}_element(source_at, t, i);
        squares += x * x;
    }
    let deviation = sqrt(squares / $size);
    squares = 0.0;  // From here on, it sums the squares of the chosen levels.
    for (var run = 0; run < $size / 32; run++) {
        var inverse_scale = ratio($spread, deviation);
        if $spread == 0.0 {
            var peak = 0.0;
            for (var i = 0; i < 32; i++) {
                let x = ${name}_element(source_at, t, 32 * run + i);
                peak = select(peak, x, abs(x) > abs(peak));
            }
            store_scales(panel_at + $scales_offset + 16 * run, round_to_f16(-peak));
            inverse_scale = ratio(128.0, round_to_f16(-peak));
        }
        by_position[t] = inverse_scale;
        workgroupBarrier();
        var scaled: array<f32, 32>;
        var codes: array<u32, 32>;
        for (var row = 0; row < 32; row++) {
            scaled[row] =
                ${name}_element(source_at, $position, 32 * run + $channel) * by_position[$position];
        }
        $encode
        $store_codes
        workgroupBarrier();
        for (var i = 0; i < 32; i++) { squares += levels[$level_at] * levels[$level_at]; }
        workgroupBarrier();
    }
    if $spread > 0.0 {
        let scale = deviation / sqrt(squares / $size) * 128.0 * $gain;
        store_scales(panel_at + $scales_offset, round_to_f16(scale));
    }
}
"""
# One field of the lane's 32 codes takes `$width` words. Rows of a quad lie a byte apart.
_STORE_FIELD = """
        for (var n = 0; n < $width; n++) {
            var bits = 0u;
            for (var row = n * 32 / $width; row < (n + 1) * 32 / $width; row++) {
                let shift = u32(8 * (row % 4) + row / 4 * $width % 8);
                bits |= ((codes[row] >> ${lower_bits}u) & ${mask}u) << shift;
            }
            $out[panel_at + (run * $code_bits + $higher_bits + n) * PAGE + t] = bits;
        }
"""
# Where only the keys or only the values are quantised, the others are copied.
_COPY_PANEL = """
fn quantise_$name(source_at: i32, panel_at: i32) {
    for (var i = t; i < $words; i += THREADS) {
        $out[panel_at + i] = $source[source_at + $source_offset + i];
    }
}
"""


def _store_codes(format: CacheFormat, out: str) -> str:
    return "".join(
        wgsl(
            _STORE_FIELD,
            width=width,
            higher_bits=sum(format.fields[:index]),
            lower_bits=sum(format.fields[index + 1 :]),
            mask=2**width - 1,
            code_bits=format.bits,
            out=out,
        )
        for index, width in enumerate(format.fields)
    )


def _panel_quantiser(panel: KVPanel, source: str, source_offset: int, out: str) -> str:
    """Define `quantise_keys` or `quantise_values`, from a head's f16 page to its panel in `out`."""
    format = panel.format
    name = "keys" if panel.is_keys else "values"
    if format.is_float:
        return wgsl(
            _COPY_PANEL,
            name=name,
            words=words_in(panel),
            out=out,
            source=source,
            source_offset=source_offset,
        )
    if panel.is_keys:
        element = "f16_key(source_at, position, i / 4)[i % 4]"
    else:
        element = "f16_value(source_at, position / 4, i)[position % 4]"
    store_means = ""
    if panel.has_means:
        element += " - means[i] * factor"
        store_means = wgsl(_STORE_MEANS, size=panel.size, out=out, means_offset=means_offset(panel))
    return wgsl(
        _QUANTISE_PANEL,
        name=name,
        element=element,
        store_means=store_means,
        size=panel.size,
        spread=float(format.spread),
        gain=format.gain,
        scales_offset=scales_offset(panel),
        position="t" if panel.is_keys else "row",
        channel="row" if panel.is_keys else "t",
        level_at="i * 33 + t" if panel.is_keys else "t * 33 + i",
        encode=_encoder(format),
        store_codes=_store_codes(format, out),
    )


# The grid is (KV head, page that has become full).
_QUANTISE_KEYS = """
    let span = word(word(HEADER_FILLED_PAGES_AT) + 2 * group.y + 0);
    let entry = word(word(HEADER_FILLED_PAGES_AT) + 2 * group.y + 1);
    let source_at = f16_at(span, entry, group.x);
    let head_at = quantised_at(span, entry, group.x);
    quantise_keys(source_at, head_at);
"""


def quantise_pages(builder: Builder, f16_pages: Pages, quantised_pages: Pages) -> Job:
    """Quantise each page that the step fills, from the f16 tail into the layer's own pages."""
    shader = Shader(builder)
    layout = quantised_pages.layout
    f16_pages.define_readers(shader, "f16")
    source = shader.bind(f16_pages.array, "u32")
    out = quantised_pages.bind(shader, "quantised", writes=True)
    functions = wgsl(_HELPERS, key_size=layout.keys.size, out=out)
    functions += _panel_quantiser(layout.keys, source, 0, out)
    body = _QUANTISE_KEYS
    if not layout.is_latent:
        functions += _panel_quantiser(layout.values, source, words_in(f16_pages.layout.keys), out)
        body += f"quantise_values(source_at, head_at + {words_in(layout.keys)});"
    main = functions + entry(builder.adapter, _THREADS, body)
    return shader.job(main, lambda shape: (layout.heads, shape.filled_pages, 1))
