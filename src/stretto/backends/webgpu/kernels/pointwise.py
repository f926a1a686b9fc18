"""WGSL for the ops whose every value can be computed by itself, from its `row` and `col`.

Each template is the body of a function of those two. `Shader` fills in the functions of the inputs.
"""

# Each head of the result is `$x_size` values of x and then `$y_size` values of y.
CONCAT = """
    let head = col / ($x_size + $y_size);
    let i = col % ($x_size + $y_size);
    if i < $x_size { return $x(row, head * $x_size + i); }
    return $y(row, head * $y_size + i - $x_size);
"""

# y has only the logits rows, and replaces x in those.
OVERLAY = """
    let logits_index = row_field(row, ROW_LOGITS_INDEX);
    if logits_index >= 0 { return $y(logits_index, col); }
    return $x(row, col);
"""

# The two values of a rotated pair lie `$distance` apart. `side` is -1 for the first and 1 for the
# second. `$angles` has the cosines of the `$pairs` pairs, and then their sines.
ROPE = """
    let i = col % $head_size;
    if i >= 2 * $pairs { return $x(row, col); }
    let pair = i / (2 * $distance) * $distance + i % $distance;
    let side = 2 * (i / $distance % 2) - 1;
    let partner = f32(side) * $x(row, col - side * $distance);
    return $x(row, col) * $angles(row, pair) + partner * $angles(row, $pairs + pair);
"""

# An angle is counted in 2**-32 turns, so that whole turns wrap away before it becomes a float.
# `$whole` and `$fraction` are the two parts of each pair's frequency in that unit.
ROTATIONS = """
    let position = row_field(row, ROW_POSITION) / $group * $group;
    let pair = col % $pairs;
    let turns = u32(position) * $whole[pair] + u32(f32(position) * $fraction[pair]);
    let angle = f32(bitcast<i32>(turns)) * (6.283185307179586 / 4294967296.0);
    let growth = 1.0 + $growth * log(1.0 + f32((position + $growth_offset) / $period));
    return select(sin(angle), cos(angle), col < $pairs) * $magnitude * growth;
"""

# One value of a small matmul for each head: weights[result][part] @ x[part][column].
BLEND = """
    let result = col / $columns;
    let first_col = result / $results * $parts * $columns + col % $columns;
    var sum = 0.0;
    for (var part = 0; part < $parts; part++) {
        let weight_at = result * $parts + part;
        sum += $weight * $x(row, first_col + part * $columns);
    }
    return sum;
"""

# A softmax for each part, and then the rows and the columns are normalised in turn. The matrix is
# so small that each thread works out all of it.
SINKHORN = """
    var matrix: array<f32, $n * $n>;
    for (var part = 0; part < $n; part++) {
        var top = LOWEST;
        var sum = 0.0;
        for (var i = 0; i < $n; i++) { top = max(top, $logits(row, part * $n + i)); }
        for (var i = 0; i < $n; i++) { sum += exp($logits(row, part * $n + i) - top); }
        for (var i = 0; i < $n; i++) {
            matrix[i * $n + part] = exp($logits(row, part * $n + i) - top) / sum + $epsilon;
        }
    }
    for (var turn = 0; turn < 2 * $rounds - 1; turn++) {
        let strides = select(vec2i(1, $n), vec2i($n, 1), turn % 2 == 0);
        for (var line = 0; line < $n; line++) {
            var sum = $epsilon;
            for (var i = 0; i < $n; i++) { sum += matrix[line * strides.x + i * strides.y]; }
            for (var i = 0; i < $n; i++) { matrix[line * strides.x + i * strides.y] /= sum; }
        }
    }
    return matrix[col];
"""
