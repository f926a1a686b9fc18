"""Reading a step's table, whose layout `gpu/tables.py` defines. It is every kernel's array 0."""

from stretto.backends.gpu.tables import Header, Row, SpanField
from stretto.jit.flow import while_
from stretto.jit.maths import maximum
from stretto.jit.nvptx import Parameter
from stretto.jit.values import Index, Value, Var, i32, select

TABLE = Parameter(0)


def word(at: Index) -> Value:
    return TABLE.pointer(i32)[at]


def row_count(only_logits_rows: bool) -> Value:
    """The number of rows that an op has in this step."""
    return word(Header.LOGITS_ROWS if only_logits_rows else Header.ROWS)


def row_field(row: Value, field: Row) -> Value:
    return word(word(Header.ROWS_AT) + row * len(Row) + field)


def logits_row(index: Value) -> Value:
    """The row of the step that yields the logits with this index."""
    return word(word(Header.LOGITS_ROWS_AT) + index)


def token_of(row: Value, sampled_tokens: Parameter) -> Value:
    """A row's token. In a burst, that is what the step before it sampled, or 0 if that failed."""
    token = row_field(row, Row.TOKEN)
    sampled = sampled_tokens.pointer(i32)[maximum(~token, 0)]
    return select(token < 0, maximum(sampled, 0), token)


def page_of(span: Value, kind: int, entry: Value) -> Value:
    """An entry of a span's page table. `kind` is that table's number in the span's record."""
    return word(word(span + len(SpanField) + kind) + entry)


def ancestor(path: Value, depth: Value) -> Value:
    """The index in its span of a tree row's ancestor at `depth`. `path` is the row's `Row.PATH`."""
    node = Var(depth * 0 - 1)
    missing = Var(depth + 1)
    with while_(lambda: missing > 0):
        node += 1
        missing.set(missing - (word(path + node // 32) >> node % 32 & 1))
    return node.get()
