"""Sparse attention: storing entries, the top-k indexer, and attending to the chosen entries.

The ops are defined in graph/sparse.py. An entry is one f16 row for each group of `period`
positions. An array of entries lies as [page][slot][pair of values]. Behind its pages is a place for
each row of the step's draft trees, whose entries move into the pages when they are committed.
"""

from dataclasses import dataclass

from stretto.backends.gpu.arrays import Scratch, Stored, padded
from stretto.backends.webgpu.kernels.functions import entry, reduction
from stretto.backends.webgpu.kernels.heads import STORABLE
from stretto.backends.webgpu.kernels.templates import ceil_div, wgsl
from stretto.backends.webgpu.shader import Builder, Job, Shader
from stretto.base.errors import DeviceError
from stretto.graph.sparse import Entries, SparseAttention, TopKIndexer

_THREADS = 64
_SELECT_THREADS = 256
_SCORING_GROUPS_PER_SPLIT = 4  # workgroups that score one row's groups, for each split of a step
_MAX_HEAD_SIZE = 768  # Four queries of this size fit the 16 KiB of workgroup memory of any device.

_ADDRESSES = """
fn ${name}_in_page(span: i32, position: i32) -> i32 {
    let page = max(word(word(span + SPAN_SIZE + $kind) + position / PAGE), 0);
    return (page * $slots + position % PAGE / $period) * $pairs;
}
fn ${name}_in_tree(tree_row: i32) -> i32 { return $trees_offset + tree_row * $pairs; }
// The entry of a position, as a row sees it. Within a tree, that is the entry of an ancestor.
fn ${name}_at(row: i32, position: i32) -> i32 {
    let span = row_field(row, ROW_SPAN);
    let path = row_field(row, ROW_PATH);
    var depth = position - word(span + SPAN_START);
    if path < 0 || depth < 0 { return ${name}_in_page(span, position); }
    // The path has one bit for each ancestor. Skip `depth` of them: whole words, and then bits.
    var n = 0;
    for (; depth >= countOneBits(word(path + n)); n++) { depth -= countOneBits(word(path + n)); }
    var bits = word(path + n);
    for (; depth > 0; depth--) { bits &= bits - 1; }
    return ${name}_in_tree(word(span + SPAN_FIRST_TREE_ROW) + 32 * n + firstTrailingBit(bits));
}
fn ${name}_value(at: i32, i: i32) -> f32 { return unpack2x16float($array[at + i / 2])[i % 2]; }
"""


@dataclass(frozen=True)
class Store:
    """The array that holds the entries of one op."""

    op: Entries
    array: Stored

    @staticmethod
    def entry_bytes(op: Entries) -> int:
        return 4 * ceil_div(op.width, 2)

    def bind(self, shader: Shader, name: str, *, writes: bool = False) -> str:
        """Define `NAME_at(row, position)` and `NAME_value(at, i)`, and return the array's name."""
        op = self.op
        pairs = ceil_div(op.width, 2)
        array = shader.bind(self.array, "u32", writes=writes)
        shader.add(
            _ADDRESSES,
            name=name,
            array=array,
            kind=shader.builder.table_kinds.index(op.kind),
            slots=op.slots,
            period=op.period,
            pairs=pairs,
            trees_offset=shader.builder.limits.pages[op.kind] * op.slots * pairs,
        )
        return array


# Only the last row of a group has an entry.
_STORE = """
    let row = group.y;
    let pair = THREADS * group.x + t;
    let position = row_field(row, ROW_POSITION);
    if 2 * pair >= $width || (position + 1) % $period != 0 { return; }
    let values = vec2f(
        storable($x(row, 2 * pair)), storable($x(row, min(2 * pair + 1, $width - 1)))
    );
    $array[entry_at(row, position) + pair] = pack2x16float(values);
"""
# A kept row is (span, index among the rows of trees, position).
_COMMIT = """
    let kept_at = word(HEADER_ACCEPTED_AT) + 3 * group.y;
    let pair = THREADS * group.x + t;
    let position = word(kept_at + 2);
    if 2 * pair >= $width || (position + 1) % $period != 0 { return; }
    $array[entry_in_page(word(kept_at), position) + pair] =
        $array[entry_in_tree(word(kept_at + 1)) + pair];
"""


def store(builder: Builder, entries: Store) -> Job:
    """Store each row's entry. The job that commits draft trees is added to the builder."""
    op = entries.op
    sizes = {"width": op.width, "period": op.period}
    grid_x = ceil_div(op.width, 2 * _THREADS)

    committer = Shader(builder)
    body = wgsl(_COMMIT, array=entries.bind(committer, "entry", writes=True), **sizes)
    main = entry(builder.adapter, _THREADS, body)
    builder.commit_jobs.append(committer.job(main, lambda shape: (grid_x, shape.accepted_rows, 1)))

    shader = Shader(builder)
    array = entries.bind(shader, "entry", writes=True)
    body = wgsl(_STORE, array=array, x=shader.value(op.x), **sizes)
    main = STORABLE + entry(builder.adapter, _THREADS, body)
    return shader.job(main, lambda shape: (grid_x, shape.rows, 1))


# A thread scores one group at a time, for four heads at a time. A score is stored as an unsigned
# integer that sorts in the same order.
_SCORE_GROUPS = """
    let row = group.y;
    let count = (row_field(row, ROW_POSITION) + 1) / $period;
    if count <= $budget { return; }
    for (var n = THREADS * group.x + t; n < count; n += THREADS * $spread * word(HEADER_SPLITS)) {
        let key_at = keys_at(row, (n + 1) * $period - 1);
        var score = 0.0;
        for (var first_head = 0; first_head < $heads; first_head += 4) {
            let heads = min(first_head + vec4i(0, 1, 2, 3), vec4i($heads - 1));
            let queries_at = row * $query_stride + heads * $size;
            var dots = vec4f();
            for (var i = 0; i < $size; i++) {
                let key = keys_value(key_at, i);
                each(4) dots[@] += $queries[queries_at[@] + i] * key;
            }
            each(4) score += select(0.0, max(dots[@], 0.0) * $weight, first_head + @ < $heads);
        }
        let bits = select(bitcast<u32>(score), 0u, score == 0.0);  // -0 sorts as 0 does.
        $scores[row * $max_groups + n] = select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
    }
"""
# One workgroup selects a row's top k groups, in ascending order.
_SELECT_TOP_K = """
    let row = group.x;
    let count = (row_field(row, ROW_POSITION) + 1) / $period;
    if count <= $budget {
        for (var col = t; col < $budget; col += THREADS) {
            $out = select(0.0, f32(col), col < count);
        }
        return;
    }

    // Find the k-th highest score, bit by bit.
    var threshold = 0u;
    for (var bit = 0x80000000u; bit > 0u; bit >>= 1u) {
        var reaching = 0;
        for (var n = t; n < count; n += THREADS) {
            reaching += i32($scores[row * $max_groups + n] >= (threshold | bit));
        }
        threshold |= select(0u, bit, tally(reaching) >= $budget);
    }

    // Each thread lists the chosen groups of its own stretch, behind those of earlier threads.
    let stretch = (count + 255) / THREADS;
    let end = min((t + 1) * stretch, count);
    var own = vec2i();  // how many of its scores lie above the threshold, and how many on it
    for (var n = t * stretch; n < end; n++) {
        let score = $scores[row * $max_groups + n];
        own += vec2i(i32(score > threshold), i32(score == threshold));
    }
    counts[t] = own;
    let room_for_ties = $budget - tally(own.x);
    var earlier = vec2i();
    for (var other = 0; other < t; other++) { earlier += counts[other]; }
    for (var n = t * stretch; n < end; n++) {
        let score = $scores[row * $max_groups + n];
        let col = earlier.x + min(earlier.y, room_for_ties);
        if score > threshold || (score == threshold && earlier.y < room_for_ties) { $out = f32(n); }
        earlier += vec2i(i32(score > threshold), i32(score == threshold));
    }
"""


def choose(builder: Builder, op: TopKIndexer, keys: Store) -> list[Job]:
    """The job that scores each row's complete groups, and the job that selects the best."""
    adapter = builder.adapter
    max_groups = builder.limits.context // op.keys.period + 1
    scores = Scratch(4 * max_groups, builder.limits.rows)
    sizes = {"period": op.keys.period, "budget": op.top_k, "max_groups": max_groups}

    scorer = Shader(builder)
    keys.bind(scorer, "keys")
    body = wgsl(
        _SCORE_GROUPS,
        queries=scorer.bind(builder.result(op.queries)),
        query_stride=padded(op.queries.width),
        heads=op.heads,
        size=op.keys.width,
        weight=f"{scorer.value(op.weights)}(row, heads[@])" if op.weights else "1.0",
        scores=scorer.bind(scores, "u32", writes=True),
        spread=_SCORING_GROUPS_PER_SPLIT,
        **sizes,
    )
    scoring = scorer.job(
        entry(adapter, _THREADS, body),
        lambda shape: (_SCORING_GROUPS_PER_SPLIT * shape.splits, shape.rows, 1),
    )

    selector = Shader(builder)
    body = wgsl(_SELECT_TOP_K, scores=selector.bind(scores, "u32"), out=selector.out(op), **sizes)
    main = (
        "var<workgroup> counts: array<vec2i, THREADS>;"
        + reduction(adapter, _SELECT_THREADS, "tally", "a + b", type="i32")
        + entry(adapter, _SELECT_THREADS, body)
    )
    return [scoring, selector.job(main, lambda shape: (shape.rows, 1, 1))]


_ATTEND_MEMORY = """
// Each component of a vec4f belongs to one of the workgroup's four query heads.
var<workgroup> queries: array<vec4f, $size>;
var<workgroup> weights: array<vec4f, THREADS>;
var<workgroup> addresses: array<i32, THREADS>;
// The address of a summary is complemented, which makes it negative.
fn read_entry(at: i32, i: i32) -> f32 {
    if at < 0 { return summary_value(~at, i); }
    return cache_value(at, i);
}
"""
# The grid is (four query heads of a KV head, row, KV head). A row attends to the entries of its
# chosen groups and then to its recent positions, in tiles and with an online softmax. A thread
# scores one entry of a tile, and then sums its own channels of all the tile's entries.
_ATTEND = """
    let row = group.y;
    let end = row_field(row, ROW_POSITION) + 1;
    let heads = group.z * $heads_per_kv_head
        + min(4 * group.x + vec4i(0, 1, 2, 3), vec4i($heads_per_kv_head - 1));
    for (var i = t; i < $size; i += THREADS) {
        each(4) queries[i][@] = $query(row, heads[@] * $size + i) * $scale;
    }
    let chosen_count = min(end / $period, $max_groups) * $entries_per_group;
    let first_recent = $first_recent;
    let count = chosen_count + end - first_recent;
    let key_col = group.z * $head_width;
    var top = $sinks;
    var weight_sum = select(vec4f(), vec4f(1.0), top > vec4f(LOWEST));
    var sums: array<vec4f, $channels>;
    for (var tile = 0; tile < count; tile += THREADS) {
        workgroupBarrier();
        let n = min(tile + t, count - 1);
        var at = cache_at(row, min(first_recent + max(n - chosen_count, 0), end - 1));
        if n < chosen_count {
            let chosen = $chosen_group;
            at = $chosen_at;
        }
        var score = vec4f();
        for (var i = 0; i < $size; i++) { score += queries[i] * read_entry(at, key_col + i); }
        let new_top = max(top, max_of_four(score));
        let rescale = exp(max(top - new_top, vec4f(MIN_EXPONENT)));
        top = new_top;
        addresses[t] = at;
        weights[t] = select(vec4f(), exp(score - top), tile + t < count);
        weight_sum = weight_sum * rescale + sum_of_four(weights[t]);
        for (var c = 0; c < $channels; c++) {
            let value_col = key_col + $head_width - $size + min(THREADS * c + t, $size - 1);
            var sum = sums[c] * rescale;
            for (var i = 0; i < min(count - tile, THREADS); i++) {
                sum += weights[i] * read_entry(addresses[i], value_col);
            }
            sums[c] = sum;
        }
    }
    for (var c = 0; c < $channels && THREADS * c + t < $size; c++) {
        each(4) { let col = heads[@] * $size + THREADS * c + t; $out = sums[c][@] / weight_sum[@]; }
    }
"""


def attend(builder: Builder, op: SparseAttention, cache: Store, summaries: Store | None) -> Job:
    """Attend to the chosen groups, as summaries or position by position, and to recent rows."""
    if op.size > _MAX_HEAD_SIZE:
        raise DeviceError(f"heads of {op.size} are too large for the GPU; use --device cpu")
    shader = Shader(builder)
    context = builder.limits.context
    heads_per_kv_head = op.heads // op.cache_heads
    cache.bind(shader, "cache")
    (summaries or cache).bind(shader, "summary")
    period = op.period or context + 1  # Without groups, none is ever complete.
    if op.expands_groups:
        entries_per_group = period
        first_recent = f"end / {period} * {period}"
        chosen_at = f"cache_at(row, chosen * {period} + n % {period})"
    else:
        entries_per_group = 1
        first_recent = f"max(end - {op.cache.window or context}, 0)"
        chosen_at = f"~summary_at(row, (chosen + 1) * {period} - 1)"
    sinks = "vec4f(LOWEST)"
    if op.sinks is not None:
        table = shader.constant(op.sinks)
        sinks = f"vec4f({', '.join(f'{table}[heads[{n}]]' for n in range(4))})"
    query = shader.value(op.queries)
    chosen_group = "n"
    if op.indexer:
        chosen_group = f"i32({shader.value(op.indexer)}(row, n / {entries_per_group}))"
    body = wgsl(
        _ATTEND,
        query=query,
        heads_per_kv_head=heads_per_kv_head,
        size=op.size,
        scale=float(op.scale),
        head_width=op.cache.width // op.cache_heads,
        channels=ceil_div(op.size, _THREADS),
        period=period,
        max_groups=op.indexer.top_k if op.indexer else context,
        entries_per_group=entries_per_group,
        first_recent=first_recent,
        chosen_group=chosen_group,
        chosen_at=chosen_at,
        sinks=sinks,
        out=shader.out(op),
    )
    main = (
        wgsl(_ATTEND_MEMORY, size=op.size)
        + reduction(builder.adapter, _THREADS, "max_of_four", "max(a, b)", type="vec4f")
        + reduction(builder.adapter, _THREADS, "sum_of_four", "a + b", type="vec4f")
        + entry(builder.adapter, _THREADS, body)
    )
    grid_x = ceil_div(heads_per_kv_head, 4)
    return shader.job(main, lambda shape: (grid_x, shape.rows, op.cache_heads))
